"""Trains a recipe twice, once unbroken and once killed with SIGKILL ten times, and compares the weights.

Usage: python scripts/checks/resuming.py FOLDER -c RECIPE [-o KEY=VALUE]...
"""

import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

KILLS = 10


def start(run_dir: Path, arguments: list[str]) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "tfasr", "train", *arguments, "-o", f"run_dir={run_dir}"]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def main(folder: Path, arguments: list[str]) -> None:
    unbroken, broken = folder / "unbroken", folder / "broken"
    started = time.monotonic()
    if start(unbroken, arguments).wait():
        sys.exit(f"The unbroken run failed. See {unbroken}/train.log.")
    span = (time.monotonic() - started) / KILLS

    moments = random.Random(0)
    for kill in range(KILLS):
        run, launched = start(broken, arguments), time.time()
        time.sleep(moments.uniform(0.3, 1.7) * span)
        in_write = kill % 3 == 1
        while in_write and run.poll() is None and not _writing(broken, launched):
            time.sleep(0.01)
        if run.poll() is not None:
            sys.exit(f"The run ended before kill {kill + 1}.")
        run.kill()
        run.wait()
        print(f"kill {kill + 1}{', inside a checkpoint write' * _writing(broken, launched)}", flush=True)
    if start(broken, arguments).wait():
        sys.exit(f"The last resumed run failed. See {broken}/train.log.")
    print("resumed from steps", re.findall(r"Resuming from step (\d+)", (broken / "train.log").read_text()))

    import tfasr

    pairs = zip(*(tfasr.load(run / "last.keras").get_weights() for run in (unbroken, broken)), strict=True)
    difference = max(float(np.abs(one - other).max()) for one, other in pairs)
    print(f"largest difference in weights: {difference:g}")
    sys.exit(not difference <= 1e-5)


def _writing(run_dir: Path, since: float) -> bool:
    try:
        return any(path.stat().st_mtime > since for path in run_dir.glob("checkpoints/.partial-*/*.keras"))
    except FileNotFoundError:  # the write has just finished
        return False


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
