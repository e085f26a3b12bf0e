"""Writes one tiny file of each stored format, and what it gives, for test_stored.py.

    python -m tests.stored.make tests/stored/v2

Run it once, when a format's version rises, with the oldest TensorFlow that is supported.
A released folder is never written again.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import tfasr
from tests.support import RATE, ROOT, TEXTS, TINY, TINY_TRANSDUCER, write_tones
from tfasr.config.decoding import DecodingSettings
from tfasr.data.shards import write_shards
from tfasr.language_models import make_scorer
from tfasr.language_models.neural import NeuralLmSettings
from tfasr.language_models.neural_training import train_neural_lm

MODELS = ("ctc.keras", "transducer.keras", "wav2vec2.keras")
NEURAL_LMS = ("lstm.safetensors", "transformer.safetensors")
EXPORTS = ("saved_model", "transducer.tflite", "transducer.onnx")
RUN_EPOCHS = 2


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


def frames_of(model):
    """What the model makes of a chirp of 0.3 s, which needs no file: the first features of its frames."""
    time = np.arange(round(0.3 * model.sample_rate)) / model.sample_rate
    audio = 0.3 * np.sin(2 * np.pi * (300 + 4000 * time) * time) + 0.01 * np.sin(1e7 * time**3)
    frames, _ = model.encode({"audio": audio[None].astype(np.float32), "audio_length": np.array([len(audio)])})
    return frames[0, :, :4]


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

    # The run goes on unbroken for one more epoch, and a resumed one must end at the same loss.
    steering = {"ema_decay": 0.9, "early_stopping": {}, "accumulate_steps": 2, "checkpoints": {"keep": 9}}
    settings = recipe("run", RUN_EPOCHS + 1, ["ctc"])
    model = train({**settings, "training": {**settings["training"], **steering}})
    history = [json.loads(line) for line in Path("run/history.jsonl").read_text().splitlines()]
    checkpoint = f"run/checkpoints/step-{history[RUN_EPOCHS - 1]['step']:08d}.keras"
    (kept / "run/checkpoints").mkdir(parents=True)
    for path in (checkpoint, "run/config.yaml"):
        shutil.copy(path, kept / path)
    return {**expected, "history": history, "last_step": model.step}


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("kept").mkdir()
        Path("kept/expected.json").write_text(json.dumps(make()) + "\n")
        shutil.copytree("kept", target)
