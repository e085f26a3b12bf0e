"""`benchmark`: what it times and what it leaves alone, never how long anything takes."""

import json
import time

import numpy as np
import pytest
import soundfile

from tests import support
from tfasr.cli.benchmark import benchmark as benchmark_command
from tfasr.corpora import Manifest, Utterance
from tfasr.errors import ConfigError, DataError
from tfasr.evaluation import timing
from tfasr.evaluation.benchmarking import PARTS, Benchmark, benchmark
from tfasr.inference import Recognizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return Manifest.read(support.write_tones(tmp_path_factory.mktemp("tones"), ["a", "b", "c", "ab", "ba"]))


def test_the_command_times_every_part(corpus, tmp_path, capsys):
    support.tiny_model().save(path := str(tmp_path / "model.keras"))
    benchmark_command(path, corpus.source, as_json=True, batch_size=2, max_batches=2, profile=str(tmp_path / "profile"))
    summary = json.loads(capsys.readouterr().out)
    assert (summary["utterances"], summary["beam_size"], summary["missing"]) == (4, 0, {})
    assert summary["audio_seconds"] == pytest.approx(sum(each.duration for each in corpus[:4]))
    assert {name: part["batches"] for name, part in summary["parts"].items()} == dict.fromkeys(PARTS, 2)
    for name in PARTS:
        assert list((tmp_path / "profile" / name).rglob("*.xplane.pb"))


@pytest.mark.parametrize("beam_size", [0, 2])
def test_the_decoder_alone_does_the_work_of_recognition(corpus, beam_size):
    recognizer = Recognizer(support.tiny_model(["transducer"]), beam_size=beam_size, max_symbols_per_frame=1)
    whole, alone = (PARTS[name](recognizer)(corpus[2:4])() for name in ("recognition", "decoder"))
    assert alone == [each.text for each in whole]


@pytest.mark.parametrize("compiled", [False, True])
def test_an_own_model_is_timed_in_every_part_and_not_changed(corpus, compiled):
    model = support.mine(batch_norm=True, dropout=0.1)
    if compiled:
        model.compile("sgd")
    before = support.values(model.variables)
    result = benchmark(Recognizer(model), corpus, max_batches=2)
    assert (list(result.timings), list(result.missing)) == (list(PARTS), [])
    support.assert_close(support.values(model.variables), before, tolerance=0)
    assert model.compiled == compiled
    assert not compiled or model.step == 0


def test_a_model_that_cannot_be_copied_is_not_trained(corpus):
    model = support.mine()
    model.compile("sgd", loss=lambda y_true, y_pred: y_pred["logits"][:, 0, 0])
    assert "not registered" in benchmark(Recognizer(model), corpus, parts=["training"]).missing["training"]


def test_an_export_only_recognizes(corpus, tmp_path):
    support.mine().export(path := str(tmp_path / "1"))
    result = benchmark(Recognizer(path), corpus, max_batches=1)
    assert (list(result.timings), list(result.missing)) == (["recognition"], ["encoder", "decoder", "training"])


def test_warm_up_and_reading_are_not_counted(monkeypatch):
    clock, costs = [0.0], iter([50, 7, 1, 2])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])

    def prepare(batch):
        clock.append(clock[-1] + 100)
        return lambda: clock.append(clock[-1] + next(costs))

    part = Benchmark({"encoder": timing.time_part(prepare, [], [[], []])}, {}, 2, 30.0, 1, 0).summary()["parts"][
        "encoder"
    ]
    assert (part["warm_up_seconds"], part["real_time_factor"], part["latency"]["p50"]) == (57, 0.1, 1.5)


def test_bad_input(corpus, tmp_path):
    recognizer = Recognizer(support.mine())
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), support.RATE)
    bad = [Utterance(name, str(tmp_path / f"{name}.wav"), "a") for name in ("empty", "missing")]
    assert benchmark(recognizer, [*bad, corpus[0]], parts=["recognition"]).utterances == 1
    with pytest.raises(DataError, match="nothing to time"):
        benchmark(recognizer, bad)
    with pytest.raises(ConfigError, match="Did you mean 'encoder'"):
        benchmark(recognizer, corpus, parts=["encode"])
    with pytest.raises(ConfigError, match="at least 1"):
        benchmark(recognizer, corpus, max_batches=0)
    with pytest.raises(ConfigError, match="local folder"):
        benchmark(recognizer, corpus, profile="memory://profile")
