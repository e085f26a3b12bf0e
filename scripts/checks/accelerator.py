"""Checks tfasr's guarantees on this machine's GPUs or TPU, and prints the training throughput.

Usage: python scripts/checks/accelerator.py [KEY=VALUE]...   with keys of a recipe's `training` section, such as
       tpu=local precision=mixed_bfloat16      or      devices=[GPU:0,GPU:1] precision=mixed_float16
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tfasr
from tfasr.config.training import TrainingSettings
from tfasr.config.yaml_files import apply_overrides
from tfasr.data import Batches
from tfasr.models.precision import precision_scope
from tfasr.optimization.update import strategy_scope
from tfasr.training.devices import describe_devices, make_strategy, warn_of_unusable_gpu

CORPUS = tfasr.Manifest.read(Path(tfasr.__file__).parent / "demo" / "dev.jsonl")
TOKENIZER = tfasr.CharacterTokenizer.train(CORPUS.texts)
STREAMING = {"streaming": {}, "front_end": {"normalization": "fixed"}}
TIMED_PRESET = os.environ.get("PRESET", "conformer_ctc_small")


def small_model(strategy: tf.distribute.Strategy, *, dropout: float = 0.0, **options: int) -> tfasr.SpeechModel:
    keras.utils.set_random_seed(0)
    heads = {"ctc": {}, "transducer": {"prediction_width": 32, "joint_width": 32, "dropout": dropout}}
    with strategy_scope(strategy):
        model = tfasr.SpeechModel.from_preset(
            "conformer_tiny",
            tokenizer=TOKENIZER,
            heads=heads,
            blocks=1,
            dropout=dropout,
            spec_augment=None,
            **STREAMING,
        )
        model.compile(keras.optimizers.SGD(0.01, global_clipnorm=5.0), **options)
    return model


def distance(one: keras.Model, other: keras.Model) -> float:
    return max(float(np.abs(a - b).max()) for a, b in zip(one.get_weights(), other.get_weights(), strict=True))


def guarantees(strategy: tf.distribute.Strategy, folder: str) -> dict[str, bool]:
    clips, results = CORPUS[:16], {}
    with tf.device("CPU:0"):
        on_cpu = small_model(tf.distribute.get_strategy())
        on_cpu.fit(tfasr.make_dataset(clips, TOKENIZER, batch_size=16), verbose=0)
    model = small_model(strategy, accumulate_steps=2)
    model.fit(tfasr.make_dataset(clips, TOKENIZER, batch_size=9), verbose=0)
    results[f"distributed = one CPU ({distance(model, on_cpu):.1e})"] = distance(model, on_cpu) <= 1e-5

    live, single = (model.predict(tfasr.make_dataset(clips, TOKENIZER, batch_size=n), verbose=0)[:, 1] for n in (16, 1))
    results["batched = single"] = list(live) == list(single)
    model.save(f"{folder}/model.keras")
    loaded, recordings = tfasr.load(f"{folder}/model.keras"), [clip.load(16000) for clip in clips]
    tf.config.experimental.enable_tensor_float_32_execution(True)  # as it is for a user who exports
    model.export(f"{folder}/export")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    served = tfasr.Recognizer(f"{folder}/export").transcribe(recordings, sample_rate=16000)
    results["exported = live"] = list(live) == [transcript.text for transcript in served]
    stream = tfasr.Recognizer(loaded).stream(sample_rate=16000)
    for piece in np.array_split(recordings[0], 7):
        stream.feed(piece)
    results["streamed = whole"] = stream.finish().text == live[0]

    def trained(run_dir: str, steps: int) -> tfasr.SpeechModel:
        model, saver = small_model(strategy, dropout=0.1), tfasr.training.Checkpoints(f"{folder}/{run_dir}")
        saver.restore(model)
        batches = Batches(clips, TOKENIZER, batch_size=8, training=True)
        tfasr.training.fit(model, batches, callbacks=[tfasr.training.Limits(steps=steps), saver])
        return model

    trained("broken", 1)
    gap = distance(trained("broken", 3), trained("unbroken", 3))
    results[f"resumed = unbroken ({gap:.1e})"] = gap <= 1e-5
    return results


def throughput(strategy: tf.distribute.Strategy, settings: TrainingSettings) -> float:
    """Seconds of audio a second, with 8 clips of 4 s on each replica."""
    with strategy_scope(strategy), precision_scope(settings.precision):
        model = tfasr.SpeechModel.from_preset(TIMED_PRESET, tokenizer=TOKENIZER)
        model.compile(jit_compile=settings.jit_compile, steps_per_execution=5)
    rows, random = 8 * strategy.num_replicas_in_sync, np.random.default_rng(0)
    inputs = {"audio": random.normal(0, 0.1, (rows, 64000)).astype(np.float32), "audio_length": np.full(rows, 64000)}
    y_true = {"labels": random.integers(2, TOKENIZER.vocab_size, (rows, 25)), "labels_length": np.full(rows, 25)}
    steps = 20
    dataset = tf.data.Dataset.from_tensors((inputs, y_true)).repeat(steps)
    model.fit(dataset, verbose=0)  # traces and compiles
    started = time.perf_counter()
    model.fit(dataset, verbose=0)
    return 4 * rows * steps / (time.perf_counter() - started)


def main() -> None:
    values = {"steps": 1}
    apply_overrides(values, sys.argv[1:])
    settings = TrainingSettings.parse(values)
    strategy = make_strategy(settings)
    print(f"{type(strategy).__name__} on {describe_devices(strategy)}")
    warn_of_unusable_gpu(settings)
    tf.config.experimental.enable_tensor_float_32_execution(False)  # the tolerances are float32's
    with tempfile.TemporaryDirectory() as folder:
        results = guarantees(strategy, folder)
    for name, held in results.items():
        print(f"{'holds' if held else 'FAILS'}: {name}", flush=True)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    print(f"{TIMED_PRESET}, {settings.precision}: {throughput(strategy, settings):.0f} s of audio a second")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
