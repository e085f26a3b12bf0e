"""Choosing a strategy. No TPU is ever looked for: its set-up calls are stood in for."""

import pytest
import tensorflow as tf

from tfasr.config.training import TrainingSettings
from tfasr.errors import ConfigError
from tfasr.training.devices import make_strategy


def strategy(**settings):
    return make_strategy(TrainingSettings.parse({"epochs": 1, **settings}))


@pytest.fixture(autouse=True)
def tpu_calls(monkeypatch):
    calls = []
    for name in ("TPU_NAME", "TF_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        tf.distribute.cluster_resolver, "TPUClusterResolver", lambda tpu: calls.append(tpu) or "resolver"
    )
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", lambda found: calls.append(f"connect {found}"))
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", lambda found: calls.append(f"start {found}"))
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda found: f"strategy of {found}")
    return calls


def test_auto_picks_a_tpu_only_when_one_is_named(tpu_calls, monkeypatch):
    assert isinstance(strategy(), tf.distribute.Strategy)
    assert tpu_calls == []
    monkeypatch.setenv("TPU_NAME", "from-variable")
    assert strategy() == strategy(tpu="from-config") == "strategy of resolver"
    assert tpu_calls == ["from-variable", "connect resolver", "start resolver", "from-config", *tpu_calls[1:3]]
    assert strategy(strategy="single").num_replicas_in_sync == 1


def test_mirrored_takes_a_list_of_devices():
    assert strategy(strategy="mirrored", devices=["cpu:0", "/device:CPU:1"]).num_replicas_in_sync == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tpu": "a", "precision": "mixed_float16"}, "mixed_bfloat16"),
        ({"devices": ["cuda:0"]}, "like GPU:0"),
        ({"devices": ["CPU:0", "CPU:0"]}, "twice"),
        ({"strategy": "single", "devices": ["CPU:0", "CPU:1"]}, "Use 'mirrored'"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, tpu_calls):
    with pytest.raises(ConfigError, match=message):
        strategy(**settings)
    assert tpu_calls == []


def test_a_malformed_tf_config_shows_the_form(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 3}}')
    with pytest.raises(ConfigError, match="TF_CONFIG cannot be read"):
        strategy()
