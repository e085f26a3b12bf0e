"""Writes one tiny file of each stored format, and what it gives, for test_stored.py.

    python -m tests.stored.make tests/stored/v3

Run it once for a release that adds or changes a format, with the oldest TensorFlow that is supported.
A released folder is never written again.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

import tfasr
from tests.support import RATE, ROOT, TEXTS, TINY, TINY_TRANSDUCER, write_tones
from tfasr.cli import app
from tfasr.config.decoding import DecodingSettings
from tfasr.data.shards import write_shards
from tfasr.language_models import load_lm, make_scorer
from tfasr.language_models.neural import NeuralLmSettings
from tfasr.language_models.neural_training import train_neural_lm

MODELS = ("ctc.keras", "transducer.keras", "wav2vec2.keras")
NEURAL_LMS = ("lstm.safetensors", "transformer.safetensors")
EXPORTS = ("saved_model", "transducer.tflite", "transducer.onnx")
RUN_EPOCHS = 2
IMPORTED = {"parakeet.keras": "parakeet/tdt", "whisper.keras": "whisper/multilingual"}
SEARCH = {"beam_size": 4, "word_bonus": 0.5}


def recipe(run_dir, epochs, heads, encoder=(), **sections):
    return {
        "run_dir": run_dir,
        "model": {"sample_rate": RATE, "encoder": {**TINY, **dict(encoder)}, "heads": heads},
        "tokenizer": {"type": "characters"},
        "data": {"train": "shards", "validation": "shards", "batch_size": 4},
        "training": {"epochs": epochs, "optimizer": {"learning_rate": 0.01}, "checkpoints": {"every_epochs": epochs}},
        **sections,
    }


def train(settings):
    Path("recipe.yaml").write_text(json.dumps(settings))
    return tfasr.training.train("recipe.yaml")


def chirp(rate, seconds=0.3):
    """A batch of one clip, which needs no file."""
    time = np.arange(round(seconds * rate)) / rate
    audio = 0.3 * np.sin(2 * np.pi * (300 + 4000 * time) * time) + 0.01 * np.sin(1e7 * time**3)
    return {"audio": audio[None].astype(np.float32), "audio_length": np.array([len(audio)])}


def frames_of(model):
    """The first features of the chirp's first frames."""
    return model.encode(chirp(model.sample_rate))[0][0, :30, :4]


def text_of(model, **decoding):
    asr = tfasr.Recognizer(model, steady_decibels=0, no_speech_threshold=1)
    rate = asr.model.sample_rate
    return asr.transcribe(chirp(rate, 0.9)["audio"][0], sample_rate=rate, **decoding).text


def transcribe_into_folder(model, recording):
    return CliRunner().invoke(app, ["transcribe", str(model), str(recording), "--output-dir", "transcripts"])


def lm_score(path, tokenizer):
    scorer = make_scorer(DecodingSettings(beam_size=2, lm=str(path)), tokenizer)
    state, total = scorer.start(), 0.0
    for token in tokenizer.encode("ab c"):
        state, score = scorer.step(state, token)
        total += score
    return total + scorer.finish(state)


def make():
    """Returns the expected outputs, and leaves the files in the current folder's `kept`."""
    kept = Path("kept")
    write_shards(tfasr.Manifest.read(write_tones(Path.cwd())), "shards")
    shutil.copytree("shards", kept / "shards")

    pieces = {"tokenizer": {"type": "sentencepiece", "vocab_size": 7}, "decoding": {"train_lm": {"order": 2}}}
    efficient = {"blocks": 2, "strided_blocks": [0], "later_widths": [16], "attention_group": 3, "norm": "batch"}
    streaming = {"streaming": {"chunk_frames": 2}, "front_end": {"mels": 12, "normalization": "fixed"}}
    ctc = train(recipe("ctc", 80, ["ctc"], {**efficient, "subsampling": {"channels": 4, "factor": 2}}, **pieces))
    transducer = train(recipe("transducer", 150, {"transducer": TINY_TRANSDUCER}, streaming))
    wav2vec2 = tfasr.load(ROOT / "tests/loading/wav2vec2/base")
    expected = {"frames": {}, "lm_scores": {}}
    for name, model in zip(MODELS, (ctc, transducer, wav2vec2), strict=True):
        model.save(kept / name, include_optimizer=False)
        expected["frames"][name] = frames_of(model).round(5).tolist()
    transducer.save_weights(kept / "transducer.weights.h5", include_optimizer=False)
    for name in EXPORTS:
        transducer.export(kept / name)

    for name in NEURAL_LMS:
        network = NeuralLmSettings(type=Path(name).stem, width=8, layers=1)
        train_neural_lm(TEXTS, kept / name, tokenizer=transducer.tokenizer, network=network, epochs=20)
        expected["lm_scores"][name] = lm_score(kept / name, transducer.tokenizer)

    return expected | keep_unfinished_run(recipe("run", RUN_EPOCHS + 1, ["ctc"]), kept) | make_second_release(kept)


def keep_unfinished_run(settings, kept):
    """Keeps the checkpoint before the last epoch. A run that resumes from it must end as this unbroken one does."""
    stateful = {"ema_decay": 0.9, "early_stopping": {}, "accumulate_steps": 2, "checkpoints": {"keep": 9}}
    model, run = train({**settings, "training": {**settings["training"], **stateful}}), Path(settings["run_dir"])
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    (kept / run / "checkpoints").mkdir(parents=True)
    for path in (run / f"checkpoints/step-{history[-2]['step']:08d}.keras", run / "config.yaml", *run.glob("frozen-*")):
        shutil.copy(path, kept / path)
    return {"history": history, "last_step": model.step}


def make_second_release(kept):
    expected = {"imported": {}}
    for name, checkpoint in IMPORTED.items():
        model = tfasr.load(ROOT / "tests/pretrained" / checkpoint)
        model.save(kept / name, include_optimizer=False)
        expected["imported"][name] = {"frames": frames_of(model).round(5).tolist(), "text": text_of(model)}
    whisper = tfasr.load(kept / "whisper.keras")
    whisper.export(kept / "whisper.onnx", steady_decibels=0, no_speech_threshold=1)
    expected["translation"] = text_of(whisper, language="de", task="translate", beam_size=2)

    ctc = tfasr.load(kept / "ctc.keras")
    ctc.export(kept / "searching", **SEARCH)
    (kept / "ngram.safetensors").write_bytes(load_lm(ctc.decoding.lm).to_bytes())
    expected["ngram_score"] = lm_score(ctc.decoding.lm, ctc.tokenizer)

    # Adapters on the CTC model, for an alphabet with one more letter.
    rows = tfasr.Manifest.read("shards")
    tfasr.Manifest(dataclasses.replace(row, text=row.text.replace("c", "ç")) for row in rows).write("cedillas.jsonl")
    settings = recipe("lora", RUN_EPOCHS + 1, ["ctc"], model={"init_from": "kept/ctc.keras", "lora": {"rank": 2}})
    data = {"train": "cedillas.jsonl", "validation": "cedillas.jsonl", "batch_size": 4}
    expected["lora"] = keep_unfinished_run(settings | {"tokenizer": {"extend": True}, "data": data}, kept)
    adapted = tfasr.load("lora/last.keras")
    adapted.save(kept / "adapters.keras")
    expected["adapted_frames"] = frames_of(adapted).round(5).tolist()

    shutil.copy(ROOT / "tests/corpora/parquet/data/test-00000-of-00001.parquet", "clips.parquet")
    tfasr.Manifest.read("clips.parquet").write("parquet.jsonl")
    assert transcribe_into_folder(kept / "wav2vec2.keras", "0.wav").exit_code == 0
    for name in ("cedillas.jsonl", "clips.parquet", "parquet.jsonl", "transcripts"):
        shutil.move(name, kept)
    return expected


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("kept").mkdir()
        Path("kept/expected.json").write_text(json.dumps(make()) + "\n")
        shutil.copytree("kept", target)
