"""Plain text, subtitles and pipes, through the one reader."""

import gzip
import json
import os
import threading

import pytest

from tfasr.cli.text_arguments import read_phrases
from tfasr.corpora import Manifest
from tfasr.corpora.formats import open_text
from tfasr.corpora.transcript_files import read_sentences, read_transcripts, spoken_lines
from tfasr.errors import TfasrError
from tfasr.language_models import load_lm, train_ngram

WORDS = [f"wörd{number}" for number in range(20_000)]
SRT = """1
00:00:05,000 --> 00:00:07,000 X1:40
{\\an8}<i>Tom & Jerry</i> are
<font color="red">3 < 4</font>

2
00:00:08,000 --> 00:00:09,500

3
00:00:10,000 --> 00:00:11,000
1984
4
00:00:12,000 --> 00:00:13,000
NOTE this
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

intro
00:05.000 --> 00:07.000 align:start
<v Ann Lee>Tom &amp; <00:06.000>Jerry are</v>
3 &lt; 4

NOTE two lines
of comment

00:10.000 --> 00:11.000
1984

00:00:12.000 --> 00:00:13.000
NOTE this
"""


@pytest.fixture
def piped():
    """Gives the path of a pipe that delivers some bytes once."""
    readers = []

    def feed(descriptor, data):
        with open(descriptor, "wb") as pipe:
            pipe.write(data)

    def piped(data):
        reader, writer = os.pipe()
        readers.append(reader)
        threading.Thread(target=feed, args=(writer, data), daemon=True).start()
        return f"/dev/fd/{reader}"

    yield piped
    for reader in readers:
        os.close(reader)


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode("utf-16"))], ids=["plain", "gzip"])
def test_a_pipe_loses_nothing(piped, pack):
    def pipe(form, words=WORDS):
        return piped(pack("".join(form.replace("@", word) + "\n" for word in words)))

    assert read_sentences(pipe("@")) == spoken_lines(open_text(pipe("@"))) == list(read_phrases(pipe("@"))) == WORDS
    few = WORDS[:3000]
    assert [row["text"] for _, row in read_transcripts(pipe("@ @", few))] == few
    for form in ('{"audio_filepath": "/@.wav", "text": "@"}', "/@.wav,@"):
        assert Manifest.read(pipe(form, few)).texts == read_sentences(pipe(form, few)) == few
        assert [row["text"] for _, row in read_transcripts(pipe(form, few))] == few


def test_a_language_model_comes_through_a_pipe(piped, tmp_path):
    train_ngram(WORDS[:5000], tmp_path / "lm.arpa", order=2)
    assert load_lm(piped((tmp_path / "lm.arpa").read_bytes())).ids == load_lm(tmp_path / "lm.arpa").ids


@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.VTT", VTT), ("a.txt", SRT), ("a", VTT)], ids=range(4))
def test_subtitles_give_only_their_words(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    expected = ["Tom & Jerry are", "3 < 4", "1984", "NOTE this"]
    assert spoken_lines(open_text(tmp_path / name)) == read_sentences(tmp_path / name) == expected


@pytest.mark.parametrize("name", ["a.sbv", "a.ass", "ass.txt"])
def test_sbv_and_ass_subtitles_give_only_their_words(tmp_path, name):
    sbv = "0:00:00.000,0:00:03.000\nYes, 1984\nit was\n\n0:00:04.000,0:00:07.000\nBye now\n"
    ass = """[Script Info]
Title: A talk

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:00.00,0:00:03.00,Default,Anna,0,0,0,,Yes, {\\i1}1984{\\i0}\\Nit was
Comment: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,check this
Dialogue: 0,0:00:04.00,0:00:07.00,Default,,0,0,0,,Bye\\hnow
"""
    (tmp_path / name).write_text(ass if "ass" in name else sbv, "utf-8-sig", newline="\r\n")
    assert spoken_lines(open_text(tmp_path / name)) == ["Yes, 1984", "it was", "Bye now"]


def test_rolling_captions_say_each_line_once(tmp_path):
    cues = [" \none<00:00:01.000><c> two</c>", "one two\n ", "one two\nthree<00:00:03.000><c> four</c>"]
    (tmp_path / "a.vtt").write_text("WEBVTT\n" + "".join(f"\n00:00.000 --> 00:01.000\n{cue}\n" for cue in cues))
    assert spoken_lines(open_text(tmp_path / "a.vtt")) == ["one two", "three four"]


@pytest.mark.parametrize(
    "lines",
    [
        ["please play track.mp3 now", "hello there"],
        ["ok, play track.mp3"],
        ["Open report.wav, then stop", "yes, notes.flac", "bye"],
        ["the audio_filepath is wrong"],
        ["H I | Y O U |", "N O | G O |"],
    ],
)
def test_speech_that_mentions_a_file_is_still_speech(tmp_path, lines):
    (tmp_path / "text.txt").write_text("\n".join(lines))
    assert read_sentences(tmp_path / "text.txt") == lines
    assert [row["text"] for _, row in read_transcripts(tmp_path / "text.txt", by_line=True)] == lines


@pytest.mark.parametrize("kind", ["json", "table", "kaldi", "librispeech"])
def test_a_file_name_that_is_not_utf_8_is_read(tmp_path, kind):
    folder, stem = tmp_path / os.fsdecode(b"d\xe9j\xe0"), os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / f"{stem}.wav").touch()
    files = {
        "json": {"m.jsonl": json.dumps({"audio_filepath": f"{stem}.wav", "text": "yes"})},
        "table": {"m.csv": f"path,text\n{stem}.wav,yes"},
        "kaldi": {"wav.scp": f"{stem} {stem}.wav", "text": f"{stem} yes"},
        "librispeech": {"1-2.trans.txt": f"{stem} yes"},
    }[kind]
    for name, text in files.items():
        (folder / name).write_bytes(os.fsencode(text))
    [row] = manifest = Manifest.read(folder)
    assert (row.id, row.text, os.path.exists(row.audio_filepath)) == ("caf\\xe9", "yes", True)
    manifest.write(tmp_path / "copy.jsonl")
    assert list(Manifest.read(tmp_path / "copy.jsonl")) == [row]


@pytest.mark.parametrize("content", [b"path,text\na.wav,caf\xe9 b.wav\n", b"first\ncaf\xe9 b.wav\n"])
def test_words_beside_a_file_name_must_still_be_text(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(TfasrError, match=r"line 2.*not UTF-8"):
        read_sentences(tmp_path / "file")


def test_the_hard_samples(test_data):
    hard = test_data / "samples/hard"
    assert Manifest.read(hard / "two-line-cell.csv").texts == ["open file\nb.wav now", "x"]
    assert Manifest.read(hard / "quotes.tsv").texts == ["Well, no", 'say "yes" now']
    assert len(read_sentences(hard / "lm-text.txt")) == 2
    assert read_phrases(str(hard / "phrases-titled.csv")) == ("new york",)
    assert len(" ".join(spoken_lines(open_text(hard / "two-sentences.srt"))).split()) == 8
