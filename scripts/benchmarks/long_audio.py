"""Joins a corpus's clips into one stereo 44.1 kHz file, once and ten times over, and transcribes each.

python scripts/benchmarks/long_audio.py MODEL DATA
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

import tfasr
from tfasr.evaluation.timing import peak_memory
from tfasr.scoring import word_errors

RATE = 44_100


def main(model: str, data: str) -> None:
    manifest, recognizer = tfasr.Manifest.read(data), tfasr.Recognizer(model)
    recognizer.transcribe(manifest[0].load(RATE), sample_rate=RATE)  # tracing is not what is measured
    for repeats in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "joined.wav")
            with soundfile.SoundFile(path, "w", RATE, 2, "PCM_16") as file:
                for utterance in list(manifest) * repeats:
                    file.write(np.repeat(utterance.load(RATE)[:, None], 2, axis=1))
            cpu, wall = time.process_time(), time.perf_counter()
            transcript = recognizer.transcribe(path)
            cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        counts = word_errors(" ".join(list(manifest.texts) * repeats), transcript.text)
        print(
            f"{transcript.duration:.0f} s of audio: {counts.errors} errors in {counts.length} words, "
            f"{cpu:.0f} CPU s, {wall:.0f} s, peak memory {(peak_memory() or 0) / 1e9:.2f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
