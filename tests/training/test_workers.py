"""Two worker processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import keras
import pytest

import tfasr
from tests.support import ROOT, assert_close, batch, dataset_of, mine, write_recipe
from tfasr import storage


@pytest.fixture
def launch():
    running = []

    def launch(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
        for index in (0, 1):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            command = [sys.executable, *map(str, arguments)]
            running.append(subprocess.Popen(command, cwd=ROOT, env={**os.environ, "TF_CONFIG": config}, **pipes))
        return running[-2:]

    yield launch
    for process in running:
        process.kill()
        process.communicate()


def plain_fit(folder, scope=contextlib.nullcontext):
    """A user's own pipeline, with uneven batches and a NaN on the second worker."""
    pairs = [batch(4, 0), batch(1, 1), batch(4, 2, poisoned_row=3), batch(3, 3), batch(3, 4), batch(2, 5)]
    with scope():
        model = mine()
        model.compile(keras.optimizers.SGD(0.1, global_clipnorm=2.0), accumulate_steps=2)
    model.add_metric(tfasr.metrics.CER())  # outside the scope
    held_out = dataset_of(pairs[:2])
    saver = tfasr.training.Checkpoints(f"{folder}/run", monitor="val_cer")
    history = model.fit(dataset_of(pairs), validation_data=held_out, callbacks=[saver], verbose=0).history
    model.save(f"{folder}/model.keras")
    return {
        "logs": {k: v[0] for k, v in history.items() if k != "loss" and k != "cer"},
        "rows": model.predict(held_out, verbose=0).tolist(),
        "skipped": model.skipped_steps,
    }


def test_plain_fit_on_two_workers_equals_one_device(launch, tmp_path):
    script = f"""
import json, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
from tests.training.test_workers import plain_fit
print(json.dumps(plain_fit("{tmp_path}/worker" + str(strategy.cluster_resolver.task_id), strategy.scope)))
"""
    workers, expected = launch("-c", script), plain_fit(tmp_path)
    for worker in workers:
        output, errors = worker.communicate(timeout=300)
        assert worker.returncode == 0, errors
        assert json.loads(output) == {**expected, "logs": pytest.approx(expected["logs"], rel=1e-5)}
    assert (expected["skipped"], len(expected["rows"])) == (1, 5)
    assert_close(*(tfasr.load(folder / "model.keras").get_weights() for folder in (tmp_path, tmp_path / "worker0")))
    assert not (tmp_path / "worker1").exists()


def test_a_run_on_s3_survives_a_dead_worker_and_stops_for_sigterm(launch, s3, tones, tmp_path):
    settings = {"epochs": 10_000, "strategy": "multi_worker"}
    recipe = write_recipe(tmp_path / "recipe.yaml", tones, run_dir=f"{s3}/run", training=settings)

    def newest():
        folder = f"{s3}/run/checkpoints"
        return storage.list_dir(folder)[-1:] if storage.exists(folder) else []

    def until_a_new_checkpoint(workers=None):
        before, workers = newest(), workers or launch("-m", "tfasr", "train", "-c", recipe)
        deadline = time.monotonic() + 400
        while newest() == before:
            assert time.monotonic() < deadline
            assert workers[0].poll() is None, workers[0].communicate()[1]
            time.sleep(0.5)
        return workers

    chief, other = until_a_new_checkpoint()
    if sys.platform == "linux":  # a thread left over from each collective would end a long run
        threads = [len(os.listdir(f"/proc/{until_a_new_checkpoint([chief])[0].pid}/task")) for _ in range(8)]
        assert threads[-1] - threads[0] < 100
    other.send_signal(signal.SIGSTOP)  # like a lost machine, it does not even close its connections
    errors = chief.communicate(timeout=60)[1]
    other.kill()
    assert chief.returncode == 1
    assert "Another worker has died" in errors
    assert "Traceback" not in errors

    chief, other = until_a_new_checkpoint()
    other.terminate()
    errors, others = chief.communicate(timeout=200)[1], other.communicate(timeout=200)[1]
    assert chief.returncode == other.returncode == 128 + signal.SIGTERM
    assert "Resuming from step" in errors
    assert "Resuming from step" not in others
    assert storage.read_text(f"{s3}/run/train.log").count("Trying the costliest") >= 2
    assert storage.list_dir(f"{s3}/run/tensorboard")
    assert f"saved at step {tfasr.load(f'{s3}/run/last.keras').step}." in errors
