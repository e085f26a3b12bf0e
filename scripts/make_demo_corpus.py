"""Synthesizes the corpus of `tfasr demo`: home-control commands in Piper's and espeak-ng's voices.

    apt-get install espeak-ng
    pip install piper-tts soundfile soxr huggingface-hub
    python scripts/make_demo_corpus.py tfasr/demo

Sentences, voices and speeds are seeded. Piper draws its own noise, so the samples differ a little between runs.
"""

import argparse
import io
import itertools
import json
import os
import random
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16_000
SIZES = {"train": 600, "dev": 40, "test": 40}
CLIPS_PER_FILE = 100
GAP = np.zeros(RATE // 10, np.float32)  # keeps the codec from smearing one clip into the next
OPUS_COMPRESSION = 0.97  # about 14 kbit/s

PIPER_VOICES = ("ljspeech", "john")
ESPEAK_VOICES = ("en-us+m3", "en-us+f3", "en+m1", "en+f2")

ROOMS = ("", "kitchen", "bedroom", "office", "garden")
DEVICES = ("light", "fan", "heater", "music")
OPENINGS = ("door", "window")
NUMBERS = ("one", "two", "three", "four", "five", "six")
# A sentence takes one choice from each slot of a pattern.
PATTERNS = (
    (("", "please"), ("turn on", "turn off", "start", "stop"), ("the",), ROOMS, DEVICES, ("", "now")),
    (("", "please"), ("open", "close", "lock"), ("the",), ROOMS, OPENINGS, ("", "now", "please")),
    (("set",), ("", "the"), ROOMS, DEVICES, ("level",), NUMBERS),
    (("turn",), ("the",), ROOMS, DEVICES, ("up", "down"), ("", "now", "please")),
)

Voice = Callable[[str, float], tuple[np.ndarray, int]]  # text and speed to samples and their rate


def sentences(chance: random.Random) -> list[str]:
    """Every distinct sentence of 3 to 6 words, shuffled."""
    spoken = {" ".join(filter(None, slots)) for pattern in PATTERNS for slots in itertools.product(*pattern)}
    kept = sorted(text for text in spoken if 3 <= len(text.split()) <= 6 and text.count("please") < 2)
    return chance.sample(kept, len(kept))


def piper_voice(name: str) -> Voice:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    stem = f"en/en_US/{name}/medium/en_US-{name}-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (stem, stem + ".json")))

    def speak(text: str, speed: float) -> tuple[np.ndarray, int]:
        chunks = voice.synthesize(text + ".", SynthesisConfig(length_scale=1 / speed, noise_w_scale=0.5))
        return np.concatenate([chunk.audio_float_array for chunk in chunks]), voice.config.sample_rate

    return speak


def espeak(name: str, text: str, speed: float) -> tuple[np.ndarray, int]:
    command = ["espeak-ng", "-v", name, "-s", str(round(160 * speed)), "--stdout", text]
    return soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout), dtype="float32")


def record(voice: Voice, text: str, chance: random.Random) -> np.ndarray:
    """One clip at a random speed and level, with a little silence either side, in whole hundredths of a second."""
    samples, rate = voice(text, chance.uniform(0.9, 1.15))
    samples = soxr.resample(samples / np.abs(samples).max(), rate, RATE)
    loud = np.flatnonzero(np.abs(samples) > 0.005)
    samples = np.pad(samples[loud[0] : loud[-1]], [round(chance.uniform(0.04, 0.12) * RATE) for _ in range(2)])
    return chance.uniform(0.3, 0.8) * samples[: len(samples) - len(samples) % (RATE // 100)]


def write_split(folder: Path, split: str, texts: list[str], voices: dict[str, Voice], chance: random.Random) -> None:
    rows = []
    for first in range(0, len(texts), CLIPS_PER_FILE):
        name = f"audio/{split}-{first // CLIPS_PER_FILE}.opus"
        pieces = [GAP]
        for number, text in enumerate(texts[first : first + CLIPS_PER_FILE], first):
            [speaker] = chance.choices(list(voices), [2 if each.startswith("piper") else 1 for each in voices])
            clip = record(voices[speaker], text, chance)
            times = {"offset": sum(map(len, pieces)) / RATE, "duration": len(clip) / RATE}
            rows.append(
                {"id": f"{split}-{number:03}", "audio_filepath": name, **times, "text": text, "speaker": speaker}
            )
            pieces += [clip, GAP]
        samples = np.concatenate(pieces)
        soundfile.write(folder / name, samples, RATE, format="OGG", subtype="OPUS", compression_level=OPUS_COMPRESSION)
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    chance = random.Random(0)
    voices = {f"piper-{name}": piper_voice(name) for name in PIPER_VOICES}
    voices |= {f"espeak-{name}": partial(espeak, name) for name in ESPEAK_VOICES}
    unused = iter(sentences(chance))
    for split, size in SIZES.items():
        write_split(folder, split, [next(unused) for _ in range(size)], voices, chance)


if __name__ == "__main__":
    main()
