"""Writes tests/corpora/parquet with Hugging Face's own library: `pip install datasets soundfile`, then run this."""

import datetime
import io
from pathlib import Path

import datasets
import numpy as np
import soundfile

FOLDER = Path(__file__).parents[1] / "tests/corpora/parquet"
TEXTS = ["a", "b c", "cab", "ab", "c", "b a", "bca"]


def recording(number: int) -> bytes:
    """A tone of (number + 1) * 250 Hz that lasts 0.4 + number / 10 seconds."""
    time = np.arange(3200 + 800 * number) / 8000
    soundfile.write(file := io.BytesIO(), 0.25 * np.sin(2 * np.pi * 250 * (number + 1) * time), 8000, format="FLAC")
    return file.getvalue()


def write(name: str, numbers: range, *, embedded: bool = True) -> None:
    rows = [
        {
            "audio": {"bytes": recording(number) if embedded else None, "path": f"clip{number}.flac"},
            "sentence": TEXTS[number],
            "speaker_id": number % 3,
            "begin_time": 100.0 + number,
            "recorded": datetime.date(2020, 1, 1 + number),
            "tags": ["tone"],
        }
        for number in numbers
    ]
    table = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio(decode=False))
    table.to_parquet(FOLDER / name, batch_size=2)


if __name__ == "__main__":
    (FOLDER / "data").mkdir(parents=True, exist_ok=True)
    write("data/train-00000-of-00002.parquet", range(3))
    write("data/train-00001-of-00002.parquet", range(3, 5))
    write("data/test-00000-of-00001.parquet", range(5, 7))
    write("named.parquet", range(2), embedded=False)
