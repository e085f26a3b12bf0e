"""How fast one core reads training batches from files and from shards, and how soon large manifests give a batch.

Usage: python scripts/benchmarks/reading.py DATA
"""

import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tfasr
from tfasr.data import Batches

ROWS = (100_000, 1_000_000)
AUGMENTATION = {"speeds": [0.9, 1.0, 1.1], "noise_probability": 0.5, "gain_db": [-6, 6]}
FIRST_BATCH = """
import sys, tfasr
manifest = tfasr.Manifest.read(sys.argv[1])
next(iter(tfasr.make_dataset(manifest, tfasr.SentencePieceTokenizer.train(manifest.texts), training=True)))
from harness import peak_memory
print(peak_memory())
"""


def main(data: str, folder: Path) -> None:
    from tfasr.data.shards import write_shards

    manifest = tfasr.Manifest.read(data)
    tokenizer, shards = tfasr.SentencePieceTokenizer.train(manifest.texts), write_shards(manifest, folder / "shards")
    size, seconds = (
        sum(path.stat().st_size for path in folder.glob("shards/*.tfrecord")),
        sum(u.duration for u in shards),
    )
    print(f"shards: {size / seconds * 3600 / 1e6:.0f} MB an hour")
    for name, corpus in {"files": manifest, "shards": shards}.items():
        for augmentation in (None, AUGMENTATION):
            batches = Batches(corpus, tokenizer, training=True, augmentation=augmentation)
            started = time.process_time()
            samples = sum(int(batches.batch(number)[0]["audio_length"].sum()) for number in range(2 * len(batches)))
            speed = samples / 16000 / (time.process_time() - started)
            print(f"{name}{', augmented' * bool(augmentation)}: {speed:.0f} s of audio a CPU second")

    for count in ROWS:
        rows = (dataclasses.replace(manifest[row % len(manifest)], id=str(row)) for row in range(count))
        tfasr.Manifest(rows).write(folder / "large.jsonl")
        started = time.perf_counter()
        command = [sys.executable, "-c", FIRST_BATCH, folder / "large.jsonl"]
        peak = float(subprocess.check_output(command, cwd=Path(__file__).parent))
        print(f"{count:,} rows: first batch after {time.perf_counter() - started:.0f} s, in {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
