"""`evaluate`, through its command where that adds something."""

import dataclasses
import json

import jiwer
import numpy as np
import pytest
import soundfile
import tensorflow as tf

from tfasr.cli.evaluate import evaluate as evaluate_command
from tfasr.cli.score import score as score_command
from tfasr.corpora import Manifest, Utterance
from tfasr.errors import AudioError, ConfigError, DataError, ModelError
from tfasr.evaluation import evaluate
from tfasr.inference import Recognizer
from tfasr.inference.runner import pad


@pytest.fixture(scope="module")
def exact(ctc_model, labelled_by):
    return labelled_by(ctc_model)


@pytest.fixture(scope="module")
def corpus(exact, tmp_path_factory):
    """The clips with two references wrong, one too long to align; an empty recording; a missing one."""
    folder = tmp_path_factory.mktemp("corpus")
    soundfile.write(folder / "empty.wav", np.zeros(0), 8000)
    texts = [exact[0].text, "a b c d " * 9, "B мир", exact[3].text, exact[4].text]
    rows = [dataclasses.replace(each, text=text) for each, text in zip(exact, texts, strict=True)]
    rows.insert(1, Utterance("missing", str(folder / "missing.wav"), "a"))
    Manifest([*rows, Utterance("empty", str(folder / "empty.wav"), "a b")]).write(folder / "test.jsonl")
    return str(folder / "test.jsonl")


@pytest.fixture(scope="module")
def export(ctc_model, tmp_path_factory):
    ctc_model.export(path := str(tmp_path_factory.mktemp("export") / "1"))
    return path


def test_a_normalization_step_may_be_a_function(ctc_model, exact):
    marked = [dataclasses.replace(row, text=f"{row.text} <noise>") for row in exact]
    summary = evaluate(ctc_model, marked, normalization=lambda text: text.replace("<noise>", ""), loss=False).summary()
    assert (summary["errors"], summary["normalization"]) == (0, ["<lambda>"])


@pytest.mark.parametrize("batch_size", [1, 4, None])
def test_every_readable_clip_gets_its_own_text(ctc_model, exact, corpus, batch_size, caplog):
    result = evaluate(Recognizer(ctc_model, batch_size=batch_size), Manifest.read(corpus), loss=False)
    assert all(exact.texts) and result.hypotheses == [*exact.texts, ""]
    assert result.unreadable == ["missing"] and "missing.wav" in caplog.text
    summary = result.summary()
    references = [each.text.lower() for each in result.utterances]
    assert summary["wer"] == pytest.approx(jiwer.wer(references, result.hypotheses))
    assert (summary["normalization"], summary["wrong_utterances"], summary["loss"]) == (["lower"], 3, None)
    assert summary["audio_seconds"] == pytest.approx(3.8) and summary["real_time_factor"] > 0


def test_normalization_can_be_turned_off(ctc_model, corpus):
    score = evaluate(Recognizer(ctc_model), Manifest.read(corpus), normalization=(), loss=False).score
    assert (score.normalization, score.pairs[2].reference) == ((), "B мир")


def test_loss_is_the_mean_over_the_clips_that_can_be_aligned(ctc_model, corpus):
    manifest = Manifest.read(corpus)
    losses = []
    for utterance in (manifest[0], *manifest[3:6]):
        outputs, labels = ctc_model(pad([utterance.load(8000)])), ctc_model.tokenizer.encode(utterance.text)
        sparse = tf.sparse.from_dense(tf.constant([labels]))
        loss = tf.nn.ctc_loss(sparse, outputs["logits"], None, outputs["logits_length"], False, blank_index=0)
        losses.append(float(loss[0]))
    result = evaluate(Recognizer(ctc_model, batch_size=4), manifest)
    assert (result.loss, result.loss_utterances) == (pytest.approx(np.mean(losses), rel=1e-4), 4)


def test_unreadable_clips_can_be_fatal(ctc_model, corpus):
    with pytest.raises(AudioError, match=r"test.jsonl line 2: .*missing.wav"):
        evaluate(Recognizer(ctc_model), Manifest.read(corpus), strict=True)
    with pytest.raises(DataError, match="None of the 1 clips"):
        evaluate(Recognizer(ctc_model), Manifest.read(corpus)[1:2])


def test_the_command_on_an_export(export, exact, corpus, tmp_path, capsys):
    hypotheses, page = tmp_path / "new/hyps.jsonl", tmp_path / "page.html"
    evaluate_command(export, corpus, as_json=True, output=str(hypotheses), report=str(page), by=["speaker", "room"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["utterances"], summary["unreadable"], summary["loss"]) == (6, ["missing"], None)
    assert (summary["by"]["speaker"]["bob"]["utterances"], summary["by"]["room"]["hall"]["utterances"]) == (2, 5)
    rows = [json.loads(line) for line in hypotheses.read_text().splitlines()]
    heard = [exact.texts[0], "", *exact.texts[1:], ""]
    assert [(row["id"], row["audio_filepath"], row["text"], row["pred_text"]) for row in rows] == [
        (each.id, each.audio_filepath, each.text, text) for each, text in zip(Manifest.read(corpus), heard, strict=True)
    ]
    score_command(corpus, str(hypotheses), as_json=True, normalize="lower")
    scored = json.loads(capsys.readouterr().out)
    assert all(scored[key] == summary[key] for key in ("wer", "words", "utterances", "unreadable"))
    assert "WER by room" in page.read_text() and page.read_text().count("data:audio/mpeg") == 2

    evaluate_command(export, corpus, batch_size=2, max_batches=2)
    printed = capsys.readouterr().out
    assert "3, of which 2 with errors" in printed and "1 unreadable" in printed and "Real-time factor" in printed


def test_mistakes_are_found_before_the_model_is_opened(corpus, tmp_path):
    with pytest.raises(DataError, match="Did you mean 'speaker'"):
        evaluate_command("absent.keras", corpus, by=["speakers"])
    with pytest.raises(ConfigError, match="would be overwritten"):
        evaluate_command("absent.keras", corpus, output=corpus)
    with pytest.raises(ConfigError, match="is a folder"):
        evaluate_command("absent.keras", corpus, report=str(tmp_path))


def test_a_model_or_paths_will_do(ctc_model, exact, tmp_path):
    exact.write(data := tmp_path / "dev.jsonl")
    ctc_model.save(path := tmp_path / "model.keras")
    assert evaluate(ctc_model, str(data), loss=False).hypotheses == exact.texts
    assert evaluate(model=path, data=data, loss=False).hypotheses == exact.texts


def test_the_report_counts_one_word(ctc_model, exact, tmp_path):
    evaluate(ctc_model, [dataclasses.replace(exact[0], text="a")], loss=False).write_report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Errors in 1 word<" in page and "1 words" not in page


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupted_evaluation_keeps_its_finished_rows(ctc_model, exact, corpus, tmp_path, monkeypatch, earlier):
    def saved(path):
        return [json.loads(line)["pred_text"] for line in path.read_text().splitlines()]

    def interrupting(rows):
        yield from rows[:3]
        assert saved(partial) == [exact.texts[0], "", exact.texts[1]]  # what a kill would leave
        yield from rows[3:5]
        raise KeyboardInterrupt

    monkeypatch.setattr("tfasr.evaluation.running.is_full_pool", lambda clips, *_: clips == 2)
    output, recognizer = tmp_path / "hyps.jsonl", Recognizer(ctc_model)
    partial = tmp_path / "hyps.unfinished.jsonl" if earlier else output
    if earlier:
        output.write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        evaluate(recognizer, corpus, output=output, progress=interrupting)
    assert saved(partial) == [exact.texts[0], "", *exact.texts[1:4]]
    assert not earlier or output.read_text() == "earlier"

    evaluate(recognizer, corpus, output=output, loss=False)
    assert len(saved(output)) == 7 and set(tmp_path.iterdir()) == {output, partial}


def test_misleading_scores_get_a_warning(ctc_model, exact, corpus, caplog):
    recognizer = Recognizer(ctc_model)

    def warnings(rows, texts, **options):
        caplog.clear()
        rows = [dataclasses.replace(row, id=row.id + text, text=text) for row, text in zip(rows, texts, strict=True)]
        evaluate(recognizer, rows, loss=False, **options)
        return " ".join(caplog.messages)

    punctuated = [f"{text.upper()}!" for text in exact.texts]
    assert "only blanks" in warnings(Manifest.read(corpus)[-1:], "a")
    assert "every clip the same text" in warnings([exact[0]] * 2, "ab")
    assert "lower,punctuation the WER is 0.00%" in warnings(exact, punctuated)
    assert warnings(exact, punctuated, normalization=["lower"]) == warnings(exact, exact.texts) == ""


def test_a_baseline_is_paired_by_id_and_shown_in_the_report(ctc_model, labelled_by, tmp_path):
    corpus = labelled_by(ctc_model)
    lines = [f"{row.id} {row.text} {'extra' * (at < 3)}" for at, row in enumerate(corpus)]
    (before := tmp_path / "before.txt").write_text("\n".join(reversed(lines)))
    result = evaluate(ctc_model, corpus, loss=False, baseline=before)
    words = sum(len(row.text.split()) for row in corpus)
    paired = result.summary()["baseline"]
    assert (paired["wer"], paired["difference"]) == pytest.approx((3 / words, -3 / words))
    assert paired["p_value"] == pytest.approx(2 / 2**3, abs=0.02)  # three equal changes all have one sign by chance
    result.write_report(tmp_path / "page.html")
    assert "now 3 better, 0 worse" in (tmp_path / "page.html").read_text()
    before.write_text("\n".join(lines[1:]))
    with pytest.raises(DataError, match="lacks 1 of the clips, such as clip0"):
        evaluate(ctc_model, corpus, baseline=before)


def test_two_evaluations_of_one_corpus_are_paired_whatever_its_ids(ctc_model, exact):
    corpus = [dataclasses.replace(row, id="same") for row in exact]
    before = evaluate(ctc_model, corpus, loss=False)
    assert evaluate(ctc_model, corpus, loss=False, baseline=before).summary()["baseline"]["wer"] == 0


def test_a_missing_model_is_named_before_the_baseline_runs(corpus, tmp_path):
    with pytest.raises(ModelError, match=r"no model at .*typo"):
        evaluate_command(str(tmp_path / "typo"), corpus, baseline=str(tmp_path / "other.keras"))


def test_a_warning_about_the_baseline_names_it(export, exact, tmp_path, caplog):
    Manifest(dataclasses.replace(row, text=f"{row.text}!") for row in exact).write(corpus := tmp_path / "a.jsonl")
    evaluate_command(export, str(corpus), baseline=export)
    hints = [message for message in caplog.messages if "--normalize" in message]
    assert hints == [f"The baseline {export}: {hints[1]}", hints[1]]
