"""Transcribes a folder of 1,000 files unbroken, and again with two SIGKILLs, and compares what both leave.

python scripts/checks/archive.py MODEL DATA
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from tfasr.corpora import Manifest

FILES, RATE = 1000, 16_000


def contents(folder: Path) -> dict[Path, bytes | None]:
    return {path.relative_to(folder): path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def main(model: str, data: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        audio, unbroken, killed = (Path(scratch, name) for name in ("audio", "unbroken", "killed"))
        for index, utterance in zip(range(FILES), itertools.cycle(Manifest.read(data))):
            (folder := audio / f"day{index // 100}").mkdir(parents=True, exist_ok=True)
            soundfile.write(folder / f"{index % 100}.flac", utterance.load(RATE), RATE)
        command = [sys.executable, "-m", "tfasr", "transcribe", model, audio, "--format", "json", "--output-dir"]
        subprocess.run([*command, unbroken], check=True)
        for written in (FILES // 4, FILES * 2 // 3):
            with subprocess.Popen([*command, killed]) as run:
                while run.poll() is None and len(list(killed.glob("*/*.json"))) < written:
                    time.sleep(0.002)
                run.kill()
            print(f"Ended with status {run.returncode} at {len(list(killed.glob('*/*.json')))} files")
        subprocess.run([*command, killed], check=True)
        expected, found = contents(unbroken), contents(killed)
    differing = [path for path in expected.keys() | found.keys() if expected.get(path, 0) != found.get(path, 0)]
    print(f"{len(differing)} of {len(expected)} files and folders differ", *differing[:5])
    sys.exit(bool(differing))


if __name__ == "__main__":
    main(*sys.argv[1:])
