"""Two worker processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from unittest import mock

import keras
import pytest

import tfasr
from tests.support import RATE, ROOT, TEXTS, TOKENIZER, assert_close, batch, dataset_of, mine, write_recipe
from tfasr import storage
from tfasr.corpora import Utterance

pytestmark = pytest.mark.slow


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


def plain_fit(folder, tones, scope=contextlib.nullcontext):
    """A user's own pipeline, with uneven batches and a NaN on the second worker, and then `make_dataset`."""
    pairs = [batch(4, 0), batch(1, 1), batch(4, 2, poisoned_row=3), batch(3, 3), batch(3, 4), batch(2, 5)]
    with scope():
        model = mine()
        model.compile(keras.optimizers.SGD(0.1, global_clipnorm=2.0), accumulate_steps=2)
    model.add_metric(tfasr.metrics.CER())  # outside the scope
    held_out = dataset_of(pairs[:2])
    saver = tfasr.training.Checkpoints(f"{folder}/run", monitor="val_cer")
    history = model.fit(dataset_of(pairs), validation_data=held_out, callbacks=[saver], verbose=0).history

    options = {"sample_rate": RATE, "batch_size": 8}
    with (
        warnings.catch_warnings(),
        mock.patch.object(Utterance, "read", autospec=True, side_effect=Utterance.read) as read,
    ):
        warnings.filterwarnings("error", ".*ran out of data")
        model.fit(tfasr.make_dataset(tones, TOKENIZER, training=True, **options), epochs=2, verbose=0)
        read.reset_mock()
        corpus_rows = model.predict(tfasr.make_dataset(tones, TOKENIZER, **options), verbose=0).tolist()
    model.save(f"{folder}/model.keras")
    found = {
        "logs": {k: v[0] for k, v in history.items() if k != "loss" and k != "cer"},
        "rows": model.predict(held_out, verbose=0).tolist(),
        "corpus_rows": corpus_rows,
        "one_batch": model.predict_on_batch(pairs[0]).tolist(),
        "skipped": model.skipped_steps,
    }
    return found, sorted({call.args[0].id for call in read.call_args_list})


def test_plain_fit_on_two_workers_of_two_devices_equals_one_device(launch, tones, tmp_path):
    script = f"""
import json, tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

# Left alone, a worker takes several GPUs but never several CPUs.
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
    tuple(f"{{worker}}/device:CPU:{{index}}" for index in range(2)), "CPU"
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
assert strategy.num_replicas_in_sync == 4
from tests.training.test_workers import plain_fit
print(json.dumps(plain_fit("{tmp_path}/worker" + str(strategy.cluster_resolver.task_id), "{tones}", strategy.scope)))
"""
    workers, (expected, all_clips), shares = launch("-c", script), plain_fit(tmp_path, tones), []
    for worker in workers:
        output, errors = worker.communicate(timeout=300)
        assert worker.returncode == 0, errors
        found, clips = json.loads(output)
        assert found == {**expected, "logs": pytest.approx(expected["logs"], rel=1e-5)}
        shares.append(clips)
    assert (expected["skipped"], len(expected["rows"])) == (1, 5)
    assert [truth for truth, _, _ in expected["corpus_rows"]] == TEXTS
    assert (sorted(shares[0] + shares[1]), len(shares[0])) == (all_clips, 6)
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


def averaged_fit(scope=contextlib.nullcontext, **options):
    with scope():
        model = mine()
        model.compile(keras.optimizers.SGD(0.1, global_clipnorm=2.0, use_ema=True, ema_momentum=0.5), **options)
    model.fit(dataset_of([batch(4, 0), batch(4, 1, poisoned_row=3), batch(3, 2)]), verbose=0)
    return [weight.tolist() for weight in model.get_weights()]


def steps_until_stopped(strategy):
    """By early stopping, as nothing is learnt, and then by a time limit that only the second worker reaches."""
    with strategy.scope():
        model = mine()
        model.compile(keras.optimizers.SGD(0.0))
    data, limit = dataset_of([batch(4, 0), batch(3, 1)]), 1e-9 if strategy.cluster_resolver.task_id else 60
    steps = []
    for callback in (tfasr.training.EarlyStopping("val_loss", patience=2), tfasr.training.Limits(minutes=limit)):
        model.fit(data, validation_data=data, epochs=20, callbacks=[callback], verbose=0)
        steps.append(model.step)
    return steps


def test_two_workers_average_and_compile_as_one_device_does_and_stop_together(launch):
    script = """
import json, tensorflow as tf
strategy = tf.distribute.MultiWorkerMirroredStrategy()
from tests.training.test_workers import averaged_fit, steps_until_stopped
print(json.dumps([averaged_fit(strategy.scope, jit_compile=True), steps_until_stopped(strategy)]))
"""
    workers, expected = launch("-c", script), averaged_fit()
    for worker in workers:
        output, errors = worker.communicate(timeout=300)
        assert worker.returncode == 0, errors
        weights, (stopped_early, timed_out) = json.loads(output)
        assert_close(weights, expected)
        assert stopped_early == 6  # one best score and two worse, of two steps each
        assert timed_out - stopped_early <= 1
