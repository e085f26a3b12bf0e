import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr.corpora import Manifest
from tfasr.corpora.transcript_files import read_transcripts
from tfasr.errors import TfasrError
from tfasr.scoring.transcripts import Transcripts

TEXTS = {"u1": 'well, "yes" costs $5', "007": "NA", "u3": ""}
ROWS = [{"id": name, "text": text} for name, text in TEXTS.items()]
FORMS = {
    "kaldi": 'u1 well, "yes" costs $5\n\n007  NA\nu3\n',
    "tsv": 'u1\twell, "yes" costs $5\n007\tNA\t\nu3\n',
    "tabs and spaces": 'u1\twell, "yes" costs $5\n007 NA\nu3\t\n',
    "spreadsheet tsv": 'Results\t\n\t\nTranscript\tUtt ID\n"well, ""yes"" costs $5"\tu1\nNA\t007\n\tu3\n',
    "joined csv": 'id,text\nu1,"well, ""yes"" costs $5"\nid,text\n007,NA\nu3,\n',
    "headless csv": 'u1;"well, ""yes"" costs $5"\n007;NA\nu3;\n',
    "by file": 'path\tsentence\nclips/u1.mp3\twell, "yes" costs $5\nclips\\007.mp3\tNA\nu3.mp3\t\n',
    "label": 'audio_file,label\nu1.wav,"well, ""yes"" costs $5"\n007.wav,NA\nu3.wav,\n',
    "unknown header": 'datei\tsatz\nu1.wav\twell, "yes" costs $5\n007.wav\tNA\nu3.wav\t\n',
    "three columns": 'u1.wav\t1.5\twell, "yes" costs $5\n007.wav\t2.5\tNA\nu3.wav\t0.5\t\n',
    "lj speech": 'u1|$5|well, "yes" costs $5\n007|NA|NA\nu3||\n',
    "hugging face": "\n".join(json.dumps({"audio": {"path": f"{k}.wav"}, "sentence": v}) for k, v in TEXTS.items()),
    "timed words": "\n".join(json.dumps({"utt": k, "text": v, "words": [{"end": 1}]}) for k, v in TEXTS.items()),
    "code fence": '```text\nu1 well, "yes" costs $5\n007 NA\nu3\n```\n',
    "json lines": "\n\n".join(map(json.dumps, ROWS)),
    "json list": json.dumps(ROWS, indent=2),
}


def transcripts_in(path, **options):
    return Transcripts(read_transcripts(path, **options), source=str(path), **options)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / "file").write_text(content)
        return transcripts_in(tmp_path / "file", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_texts(read, form):
    assert read(FORMS[form]).texts == TEXTS


def test_quotes_between_tabs_are_text(read):
    assert read('a\t"Stop\nb\tnow"\nc\t"Go"\n').texts == {"a": '"Stop', "b": 'now"', "c": '"Go"'}


def test_one_file_can_hold_both_sides(read):
    rows = [{"id": 1, "text": "said", "pred_text": ""}]
    assert (read(rows).texts, read(rows, recognized=True).texts) == ({"1": "said"}, {"1": ""})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "holds no transcripts"),
        ("a x\nb y\na z\n", "1 duplicated ids: 'a' at line 1 and line 3"),
        ("a\t1.5\tx y\n", "line 1 has 3 cells"),
        ('id,text\na,"open\nb,x"\n', "line 2: a quoted cell runs past"),
        ("id\ttext\ttext\na\tx\ty", "two columns named 'text'"),
        ('{"id": "a", "text": "x"}\n{"id": "b", "te', "line 2 is not valid JSON"),
        ('{"a": ' + "[" * 100_000, "line 1: lists and objects are nested"),
        ([{"id": "a", "text": None}], "line 1: 'text' must be text"),
        ([{"text": "x"}], "line 1 has no 'id'"),
        ([{"id": "a", "pred_text": "x"}, {"id": "b", "text": "leaked"}], "line 2 has no 'pred_text'"),
        ("id,text,errors\na,x,1\nTotal,,1\n", "line 3 is a row of totals"),
        ("path,text\na.wav,x\nTotal,1\n", "line 3 names no audio"),
        ([{"audio_filepath": "a.wav", "pred_text": "x"}, {"audio_filepath": "b.wav", "text": "y"}], "no 'pred_text'"),
    ],
    ids=range(13),
)
def test_bad_files_are_refused_by_line(read, content, message):
    with pytest.raises(TfasrError, match=message):
        read(content, recognized=True)


def test_unmatched_ids_are_reported(read, caplog):
    matched = read("a one\nb two\n").match(read("c three\na won\n"))
    assert [(pair.id, pair.hypothesis) for pair in matched.pairs] == [("a", "won"), ("b", "")]
    assert (matched.missing_ids, matched.extra_ids) == (["b"], ["c"])
    assert "scored as empty: b" in caplog.text and "not scored: c" in caplog.text
    with pytest.raises(TfasrError, match="No id is in both files"):
        read("a one").match(read("b one"))


def test_rows_without_ids_are_named_as_a_manifest_names_them(read, tmp_path):
    places = [("a/1.wav", None), ("b/1.wav", None), ("a/2.wav", 0), ("a/2.wav", 1.5)]
    transcripts = read([{"audio_filepath": path, "offset": offset, "text": "x"} for path, offset in places])
    assert list(transcripts.texts) == [utterance.id for utterance in Manifest.read(tmp_path / "file")]


def test_transcribed_files_match_a_manifest_with_other_ids(read):
    references = read([{"id": "first", "audio_filepath": "wav/a.wav", "text": "said"}])
    [pair] = references.match(read([{"audio_filepath": "/data/wav/a.wav", "text": "heard"}])).pairs
    assert (pair.id, pair.hypothesis) == ("first", "heard")


@pytest.mark.parametrize("first", ["id", "path"])
def test_protective_quotes_go_and_a_file_name_in_a_text_stays(read, first):
    assert read(f'{first}\ttext\na\t"Yes, sir."\n').texts == {"a": "Yes, sir."}
    assert read("a\tplay song.mp3\nb\tno\nc\tyes\n").texts["a"] == "play song.mp3"


@pytest.mark.parametrize("content", ["path,hyp\na.wav,heard\n", "wav,ref,Prediction\na.wav,said,heard\n"])
def test_a_systems_output_is_a_hypothesis_but_no_transcript(read, tmp_path, content):
    assert read(content, recognized=True).texts == {"a": "heard"}
    if "said" in content:
        assert read(content).texts == {"a": "said"}
    else:
        with pytest.raises(TfasrError, match="there is no 'text'"):
            Manifest.read(tmp_path / "file")


def test_segments_of_one_file_are_distinct(read):
    assert read("file,start,end,text\na.wav,0,1,x\na.wav,1,2,y\n").texts == {"a": "x", "a@1.000": "y"}


@pytest.mark.parametrize("name", ["speechbrain/ASR_dev.json", "speechbrain/ASR_train.csv", "lhotse/libri/cuts.json"])
def test_a_corpus_reads_as_it_does_elsewhere(test_data, name):
    path = test_data / "samples/manifests" / name
    assert transcripts_in(path).texts == {each.id: each.text for each in Manifest.read(path)}


def test_files_of_one_name_match_by_the_longest_ending_of_their_paths(read):
    def rows(*paths):
        return read([{"audio_filepath": f"{path}.wav", "text": path} for path in paths])

    matched = rows("s1/a", "s2/a", "s2/b", "s3/a").match(rows("data/s2/a", "data/s1/a", "data/s2/b", "data/s4/a"))
    assert [pair.hypothesis for pair in matched.pairs] == ["data/s1/a", "data/s2/a", "data/s2/b", ""]
    assert (matched.missing_ids, matched.extra_ids) == (["s3/a"], ["data/s4/a"])
    assert rows("s1/a").match(read("a.wav heard\n")).pairs[0].hypothesis == "heard"


@given(
    form=st.sampled_from(list(FORMS.values())), at=st.integers(0, 80), junk=st.text('\t\n\x0b ,;|"{}[]#:a', max_size=6)
)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, form, at, junk):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_text(form[:at] + junk + form[at + len(junk) :])
    try:
        assert all(transcripts_in(path).texts)
    except TfasrError as error:
        assert str(path) in str(error)
