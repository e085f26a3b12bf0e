"""`tfasr data label` and `cut`, with the model that reads tones."""

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import tfasr
from tests.inference.conftest import RATE
from tests.support import write_manifest
from tfasr.cli import app
from tfasr.preparing.agreement import compare


@pytest.fixture
def run(tone_model, monkeypatch):
    monkeypatch.setattr("tfasr.loading.load_any", lambda *_, **__: tone_model)  # its encoder cannot be saved
    return lambda command, *arguments: CliRunner().invoke(app, ["data", command, "tones", *map(str, arguments)])


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join("".join(random.choice(list("abc"), 6)) for _ in range(4)) for _ in range(count)]


def test_labels_are_the_text_of_exactly_their_clips(run, tone_model, say, tmp_path):
    said = sentences(6)
    (folder := tmp_path / "raw/day").mkdir(parents=True)
    soundfile.write(folder / "long.wav", say("..".join(said[:5])), RATE)
    soundfile.write(folder / "short.wav", say(said[5]) * 0.5, RATE)
    soundfile.write(folder / "silent.wav", say("."), RATE)
    (folder / "broken.wav").write_text("no audio")
    result = run("label", tmp_path / "raw", "--output", output := tmp_path / "out.jsonl", "--max-seconds", 8)
    clips = tfasr.Manifest.read(output)
    assert result.exit_code == 1 and clips.texts == said
    assert [clip.text for clip in tfasr.Recognizer(tone_model).transcribe(clips)] == said
    assert clips[1].id == "day/long-0001" and clips[1].extra["recording"] == "day/long"
    assert clips[5].extra["confidence"] < min(clip.extra["confidence"] for clip in clips[:5])

    limit = clips[5].extra["confidence"] + 1e-3
    inputs = [folder / "long.wav", folder / "short.wav", "--output", output, "--max-seconds", 8, "--min-confidence"]
    assert "Below the confidence" in run("label", *inputs, limit).output
    assert tfasr.Manifest.read(output).texts == said[:5]
    assert "Lower --min-confidence" in str(run("label", *inputs, 1).exception)


def test_segments_and_channels_keep_their_place_and_speaker(run, tone_model, say, tmp_path):
    left, right = sentences(2)
    soundfile.write(tmp_path / "call.wav", np.stack([say(f"..{left}"), say(f"..{right}")], 1), RATE)
    row = {"audio_filepath": "call.wav", "offset": 1.5, "speaker": "ann"}
    run("label", write_manifest(tmp_path / "in.jsonl", [row]), "--channel", "each", "--output", tmp_path / "out.jsonl")
    clips = tfasr.Manifest.read(tmp_path / "out.jsonl")
    assert [(clip.text, clip.channel, clip.speaker) for clip in clips] == [(left, 0, "ann"), (right, 1, "ann")]
    assert [clip.text for clip in tfasr.Recognizer(tone_model).transcribe(clips)] == [left, right]


@pytest.mark.parametrize("subtitles", [False, True])
def test_cut_drops_missing_and_wrong_lines_and_keeps_the_rest_as_written(run, tone_model, say, tmp_path, subtitles):
    said = sentences(12)
    soundfile.write(tmp_path / "talk.wav", say(" .".join(said)), RATE)
    lines = [f"{line.capitalize()}!" for line in said]
    wrong = "Nobody ever said this line."
    written = [*lines[:2], *lines[3:5], wrong, *lines[5:8], wrong, f"[Music] {lines[9]}", *lines[10:]]
    cues = [f"{at}\n00:00:0{at % 9},000 --> 00:00:09,000\n{line}\n" for at, line in enumerate(written, 1)]
    (text := tmp_path / "talk.txt").write_text("\n".join(cues if subtitles else written))
    result = run("cut", tmp_path / "talk.wav", text, "--output", tmp_path / "out.jsonl")
    clips = tfasr.Manifest.read(tmp_path / "out.jsonl")
    assert " ".join(clips.texts) == " ".join([*lines[:2], *lines[3:8], *lines[9:]])
    heard = [clip.text for clip in tfasr.Recognizer(tone_model).transcribe(clips)]
    assert heard == [text.lower().replace("!", "") for text in clips.texts]
    assert "Dropped: 3 clips" in result.output


def test_cut_leaves_speakers_times_and_notes_out_of_the_text(run, say, tmp_path):
    said = sentences(6)
    soundfile.write(tmp_path / "talk.wav", say(" .".join(said)), RATE)
    forms = ["A: {}", "0:04\n{}", "00:00:08.5 Dr. Anna Roe : {}", "- BOB: {} (laughs)", "[0:12] 张三：{}", "Bob:\n{}"]
    (tmp_path / "talk.txt").write_text("\n".join(map(str.format, forms, said)), "utf-8")
    run("cut", tmp_path / "talk.wav", tmp_path / "talk.txt", "--output", tmp_path / "out.jsonl")
    assert " ".join(tfasr.Manifest.read(tmp_path / "out.jsonl").texts) == " ".join(said)


def test_cut_refuses_a_transcript_of_something_else(run, say, tmp_path):
    soundfile.write(tmp_path / "talk.wav", say(".".join(sentences(2))), RATE)
    (tmp_path / "talk.txt").write_text("quite another text")
    result = run("cut", tmp_path / "talk.wav", tmp_path / "talk.txt", "--output", tmp_path / "out.jsonl")
    assert "belong together" in str(result.exception) and not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("written", "heard", "agrees"),
    [
        ("to-day, Gwynplaine came", "today gwen plain came", True),
        ("Mr. Hale paid $20 in 1984", "mister hale paid twenty dollars in nineteen eighty four", True),
        ("it was 1984 then", "it was 1985 then", False),
        ("he did not come", "he did come", False),
        ("he came home", "he came back home", False),
        ("take 5 pills", "take pills", False),
        ("take 15 pills", "take six pills", False),
        ("take sixteen pills", "take sixty pills", False),
        ("the ten campaigns", "the two campaigns", False),
        ("she said yes then", "she said no then", False),
        ("he went too Paris", "he went to paris", True),
        ("he came early today", "he came tonight today", False),
        ("我 们 在 这 里", "我 们 再 这 里", True),
        ("我 们 在 这 里", "我 们 这 里", False),
    ],
)
def test_spellings_of_one_sound_agree_and_other_words_do_not(written, heard, agrees):
    assert all(stretch.agrees for stretch in compare(written.split(), heard.split(), 3)) == agrees
