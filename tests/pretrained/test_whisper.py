"""The tiny checkpoints, with transformers' outputs beside them, come from scripts/fixtures/make_whisper.py."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tensorflow as tf

import tfasr
from tests.pretrained.test_parakeet import CLIPS, padded_with_noise
from tests.support import tiny_model, write_manifest
from tfasr.errors import ConfigError, DataError, ModelError
from tfasr.inference.formats import format_transcript
from tfasr.layers.steadiness import is_steady

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parent / "whisper"
TOLD = {"language": "ru", "task": "translate", "prompt": "the cat"}
BATCH = padded_with_noise(CLIPS)


@functools.cache
def loaded(kind="multilingual"):
    model = tfasr.load(FIXTURES / kind)
    model.decoding = model.decoding.replace(no_speech_threshold=1.0)  # random weights are unsure of everything
    return model


def reference(key, kind="multilingual"):
    return np.load(FIXTURES / kind / "reference.npz")[key]


def expected_ids(name, index, kind="multilingual"):
    """transformers' prefix and text, in tfasr's ids."""
    tokenizer = loaded(kind).tokenizer
    ids = [tokenizer.source_ids.index(source) for source in reference(f"{name}_ids_{index}", kind)]
    split = ids.index(tokenizer.prefix(None, None, None)[-1]) + 1
    return ids[:split], [token for token in ids[split:] if token]


def edited(tmp_path, file, **changes):
    folder = shutil.copytree(FIXTURES / "multilingual", tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize("kind", ["multilingual", "english"])
def test_a_batch_gives_the_frames_tokens_language_and_times_that_transformers_gives_each_clip(kind):
    model = loaded(kind)
    encoded, lengths = model.encoder(*map(tf.constant, BATCH.values()))
    assert list(lengths) == [len(clip) // 320 for clip in CLIPS]
    for index, decoded in enumerate(model.decode(BATCH)):
        np.testing.assert_allclose(encoded[index], reference(f"encoded_{index}", kind), atol=1e-3)
        prefix, tokens = expected_ids("detected", index, kind)
        assert list(decoded.tokens) == tokens
        assert (
            decoded.language == "en" if kind == "english" else model.tokenizer.languages[decoded.language] == prefix[1]
        )
        np.testing.assert_allclose(decoded.times, reference(f"times_{index}", kind), atol=1e-4)


def test_language_task_and_prompt_give_transformers_tokens_and_need_no_new_graph():
    model = loaded()
    model.decode(BATCH)
    graphs = len(model._engine_cache._made)
    for index, decoded in enumerate(model.decode(BATCH, model.decoding.replace(**TOLD))):
        prefix, tokens = expected_ids("told", index)
        assert (model.tokenizer.prefix(**TOLD), list(decoded.tokens), decoded.language) == (prefix, tokens, "ru")
    assert len(model._engine_cache._made) == graphs


def test_a_beam_of_one_and_alignment_repeat_the_greedy_path():
    model = loaded()
    greedy, beam = (model.decode(BATCH, model.decoding.replace(beam_size=size)) for size in (0, 1))
    assert [(row.tokens, row.times, row.language) for row in beam] == [(r.tokens, r.times, r.language) for r in greedy]
    assert model._engine().align(CLIPS[0], greedy[0].tokens).times == greedy[0].times
    wide = model.decode(BATCH, model.decoding.replace(beam_size=3))[0]
    assert len({row.tokens for row in wide.n_best}) > 1


def test_a_transcript_reports_its_language_and_confidence():
    transcript = tfasr.Recognizer(loaded()).transcribe(CLIPS[0], sample_rate=16000, language="de-AT")
    assert transcript.language == json.loads(format_transcript(transcript, "json"))["language"] == "de"
    assert 0 < transcript.confidence == pytest.approx(np.mean([word.confidence for word in transcript.words]))


def test_the_loss_is_the_cross_entropy_of_transformers_logits_with_each_rows_language():
    model, (prefix, tokens) = loaded(), expected_ids("detected", 0)
    logits = reference("detected_logits_0").astype(np.float32)[:, list(model.tokenizer.source_ids)]
    log_probs = tf.nn.log_softmax(logits).numpy()
    text_loss = -log_probs[np.arange(3, 9), [*tokens[:5], 0]].sum()
    other = next(token for token in model.tokenizer.languages.values() if token != prefix[1])
    y_true = {"labels": [[*tokens[:5], 7]] * 3, "labels_length": [5] * 3, "language": [prefix[1], 0, other]}
    inputs = {name: tf.constant(values[[0, 0, 0]]) for name, values in BATCH.items()}
    given, detected, changed = model(inputs, y_true={k: tf.constant(v) for k, v in y_true.items()})["attention_loss"]
    np.testing.assert_allclose([given, detected], [text_loss - log_probs[0, prefix[1]], text_loss], rtol=2e-3)
    assert abs(changed - (text_loss - log_probs[0, other])) > 0.1


def test_a_recipe_fine_tunes_with_the_manifests_languages(tmp_path):
    rows = [{"text": "tac", "language": "Russian"}, {"text": "the hat", "locale": "de-AT"}, {"text": "cat"}]
    for index, row in enumerate(rows):
        soundfile.write(tmp_path / f"{index}.wav", CLIPS[index], 16000)
        row["audio_filepath"] = f"{index}.wav"
    manifest, tokenizer = write_manifest(tmp_path / "all.jsonl", rows), loaded().tokenizer
    _, y_true = tfasr.data.Batches(manifest, tokenizer).batch(0)
    assert list(y_true["language"]) == [tokenizer.languages["ru"], tokenizer.languages["de"], 0]
    recipe = {
        "run_dir": str(tmp_path / "run"),
        "model": {"init_from": str(FIXTURES / "multilingual"), "encoder": {"frozen_blocks": 1}},
        "data": {"train": str(manifest), "batch_size": 3},
        "training": {"epochs": 1, "steps_per_epoch": 200, "optimizer": {"learning_rate": 0.01}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    tfasr.training.train(tmp_path / "recipe.yaml")
    results = tfasr.load(tmp_path / "run").decode(BATCH)
    assert [(row.text, row.language) for row in results[:2]] == [("tac", "ru"), ("the hat", "de")]

    write_manifest(manifest, [rows[0], rows[1] | {"language": "Klingon"}])
    with pytest.raises(DataError, match=r"line 2: .*klingon"):
        tfasr.data.Batches(manifest, tokenizer)


@pytest.mark.parametrize("name", ["saved", "model.tflite", "model.onnx"])
def test_an_export_keeps_its_own_choices_and_takes_others_for_each_call(name, tmp_path):
    loaded().export(tmp_path / name, language="de")
    exported, live = tfasr.Recognizer(tmp_path / name), tfasr.Recognizer(loaded(), language="de")
    texts = set()
    for choices in ({}, TOLD, {"language": "auto"}):
        ours, theirs = (asr.transcribe(CLIPS, sample_rate=16000, **choices) for asr in (exported, live))
        assert [(row.text, row.language) for row in ours] == [(row.text, row.language) for row in theirs]
        # Random weights attend almost evenly, so rounding may tip the warping path.
        starts = [[word.start for row in rows for word in row.words] for rows in (ours, theirs)]
        assert np.mean(np.equal(*starts)) > 0.85
        texts.add(tuple(row.text for row in ours))
    assert len(texts) == 3
    if name == "saved":
        assert list(exported.model.serve(BATCH)["language"]) == [b"de"] * 3
        loaded().export(tmp_path / name, language="de", beam_size=3)
        exported = tfasr.Recognizer(tmp_path / name)
    for choices in ({}, {**TOLD, "phrases": ["the hat"]}):
        ours, theirs = (asr.transcribe(CLIPS, sample_rate=16000, beam_size=3, **choices) for asr in (exported, live))
        assert [(row.text, row.language) for row in ours] == [(row.text, row.language) for row in theirs]


def test_the_tokenizer_spells_as_transformers_does_from_either_kind_of_file(tmp_path):
    folder = shutil.copytree(FIXTURES / "english", tmp_path / "model")
    whole = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, whole["model"]["merges"])]))
    (folder / "added_tokens.json").write_text(json.dumps({row["content"]: row["id"] for row in whole["added_tokens"]}))
    tokenizer = tfasr.load(folder).tokenizer
    assert tokenizer == loaded("english").tokenizer
    for index, text in enumerate(["the cat sat at the hat", "кот и 猫 <|en|> it's"]):
        ids = tokenizer.encode(text)
        assert [tokenizer.source_ids[token] for token in ids] == list(reference(f"spelling_{index}", "english"))
        assert tokenizer.decode(ids) == tokenizer.detokenize(tf.constant([ids]))[0].numpy().decode() == text
    assert len(tokenizer.prefix(None, None, "word " * 100)) == 1 + tokenizer.max_prompt_tokens + 2


def test_a_fine_tuned_folder_keeps_its_language_and_task(tmp_path):
    tokenizer = loaded().tokenizer
    forced = [
        [place, tokenizer.source_ids[token]] for place, token in enumerate(tokenizer.prefix("ru", "translate", ""))
    ]
    for index, changes in enumerate([{"language": "russian", "task": "translate"}, {"forced_decoder_ids": forced[1:]}]):
        decoding = tfasr.load(edited(tmp_path / str(index), "generation_config.json", **changes)).decoding
        assert (decoding.language, decoding.task) == ("ru", "translate")


def test_what_a_model_cannot_do_is_refused_at_once(tmp_path):
    for model, choice, message in [
        (loaded(), {"language": "fr"}, "does not know the language 'fr'"),
        (loaded("english"), {"language": "de"}, "does not know the language 'de'"),
        (loaded("english"), {"task": "translate"}, "cannot translate"),
        (tiny_model(), {"prompt": "a"}, "takes no prompt"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tfasr.Recognizer(model, **choice)
    with pytest.raises(ModelError, match=r"tokenizer of .* cannot be used"):
        tfasr.load(edited(tmp_path, "tokenizer.json", added_tokens=[]))


def test_steady_sound_gives_no_text_but_speech_under_it_does():
    time, hiss = np.arange(len(CLIPS[0])) / 16000, np.random.default_rng(0).normal(0, 0.2, len(CLIPS[0]))
    hum = 0.9 * np.sin(2 * np.pi * 50 * time)
    batch = padded_with_noise([0 * time, hiss, hum, 0.3 * np.sin(2 * np.pi * 440 * time), hum + 0.1 * CLIPS[0]])
    assert list(is_steady(*map(tf.constant, batch.values()), 16000, 6.0)) == [True] * 4 + [False]
    for beam_size in (0, 2):
        results = loaded().decode(batch, loaded().decoding.replace(beam_size=beam_size))
        assert [bool(row.tokens) for row in results] == [False] * 4 + [True]


def test_unsure_text_is_dropped_where_the_model_expects_silence():
    model = loaded()
    logits = [reference(f"detected_logits_{index}")[0].astype(np.float32) for index in range(3)]
    no_speech = tf.nn.softmax(logits).numpy()[:, model.tokenizer.source_ids[model.tokenizer.no_speech_id]]
    threshold = float(no_speech[:2].mean())  # the text of both these clips is unsure
    for beam_size in (0, 2):
        results = model.decode(BATCH, model.decoding.replace(no_speech_threshold=threshold, beam_size=beam_size))
        assert [not row.tokens for row in results[:2]] == list(no_speech[:2] > threshold)
