"""Trains a recipe on two worker processes with the run folder on a loopback S3, kills one, and restarts both.

Usage: python scripts/checks/workers.py TEST_DATA -c RECIPE [-o KEY=VALUE]...
"""

import json
import logging
import os
import socket
import subprocess
import sys
import time

import fsspec
from moto.server import ThreadedMotoServer

RUN_DIR = "s3://bucket/run"
TFASR = [sys.executable, "-m", "tfasr"]


def start_workers(arguments: list[str]) -> list[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
    command = [*TFASR, "train", *arguments, "-o", f"run_dir={RUN_DIR}", "-o", "training.strategy=multi_worker"]
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    return [subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}) for config in configs]


def main(test_data: str, arguments: list[str]) -> None:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    store = fsspec.filesystem("s3", use_listings_cache=False)
    store.mkdir("bucket")

    started = time.monotonic()
    chief, other = start_workers(arguments)
    while len(store.glob(f"{RUN_DIR}/checkpoints/*.keras")) < 3:
        if chief.poll() is not None:
            other.kill()
            sys.exit("The run ended before the kill.")
        time.sleep(2)
    other.kill()
    killed = time.monotonic()
    print(f"the chief exited with {chief.wait()}, {time.monotonic() - killed:.0f} s after the kill", flush=True)
    if any([worker.wait() for worker in start_workers(arguments)]):  # noqa: C419 (waits for both)
        sys.exit("The restarted run failed.")
    print(f"trained in {(time.monotonic() - started) / 60:.1f} minutes", flush=True)
    subprocess.run([*TFASR, "evaluate", f"{RUN_DIR}/best.keras", test_data], check=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
