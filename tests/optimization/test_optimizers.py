import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import assert_close, batch, tiny_model, values
from tfasr import optimization
from tfasr.config.training import TrainingSettings
from tfasr.errors import ConfigError
from tfasr.training.assembly import build_optimizer

D, W, E, K = 144, 10, 50, 2.0
PEAK = K * (D * W) ** -0.5


def p(s):
    return (s - W) / (E - W)


def optimizer_of(last_step=E, **settings):
    return build_optimizer(TrainingSettings.parse({"epochs": 1, **settings}), width=D, last_step=last_step)


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [
        ({"type": "constant", "value": 0.3}, lambda s: 0.3),
        ({"type": "piecewise", "boundaries": [9, 30], "values": [3, 2, 1]}, lambda s: 3 - (s - 1 > 9) - (s - 1 > 30)),
        ({"type": "transformer", "factor": K, "warmup_steps": W}, lambda s: K * D**-0.5 * min(s**-0.5, s * W**-1.5)),
        (
            {"type": "exponential", "factor": K, "warmup_steps": W, "alpha": 0.1},
            lambda s: PEAK * min(s / W, 0.1 ** p(s)),
        ),
        (
            {"type": "cosine", "peak": 0.5, "warmup_steps": W, "low": 0.1},
            lambda s: 0.5 * s / W if s < W else 0.1 + 0.4 * (1 + math.cos(math.pi * min(p(s), 1))) / 2,
        ),
        (
            {"type": "cosine_restarts", "initial_learning_rate": 1, "first_decay_steps": 16, "t_mul": 1},
            lambda s: (1 + math.cos(math.pi * ((s - 1) % 16) / 16)) / 2,
        ),
    ],
)
def test_schedules_follow_their_formulas_after_a_round_trip(schedule, rate):
    stored = keras.saving.serialize_keras_object(optimizer_of(optimizer={"schedule": schedule}))
    optimizer = keras.saving.deserialize_keras_object(stored)
    for step in (0, 1, 8, 9, 10, 11, 30, 31, 49, 50, 80):
        optimizer.iterations.assign(step)
        assert float(optimizer.learning_rate) == pytest.approx(rate(step + 1), rel=1e-4)


def test_a_schedule_with_no_end_in_sight_is_refused():
    with pytest.raises(ConfigError, match="end_step"):
        optimizer_of(last_step=None, optimizer={"schedule": {"type": "cosine"}})


@pytest.mark.parametrize("kind", ["adam", "adamw", "sgd"])
def test_optimizers_match_their_equations(kind):
    random, rate, decay = np.random.default_rng(0), 0.1, 0.5
    expected = [random.normal(size=(2, 3)), random.normal(size=3)]
    weights = [keras.Variable(each, dtype="float32") for each in expected]
    optimizer = optimizer_of(optimizer={"type": kind, "learning_rate": rate, "weight_decay": decay, "clip_norm": None})
    first, second = ([np.zeros_like(each) for each in expected] for _ in range(2))
    for step in (1, 2, 3):
        gradients = [random.normal(size=each.shape) for each in expected]
        optimizer.apply([tf.constant(each, tf.float32) for each in gradients], weights)
        for weight, gradient, m, v in zip(expected, gradients, first, second, strict=True):
            if kind == "adam":
                gradient += decay * weight
            elif kind == "sgd" or weight.ndim == 2:
                weight *= 1 - rate * decay
            m[:] = 0.9 * m + (1 if kind == "sgd" else 0.1) * gradient
            v[:] = 0.98 * v + 0.02 * gradient**2
            weight -= rate * (m if kind == "sgd" else m / (1 - 0.9**step) / np.sqrt(v / (1 - 0.98**step)))
    assert_close(values(weights), expected)


def test_the_encoder_stays_frozen_at_first_despite_weight_decay(tmp_path):
    import tfasr

    model, pair = tiny_model(), batch(samples=4000)
    own = {"type": "sgd", "learning_rate": 0.02, "weight_decay": 1}
    model.compile(optimizer_of(optimizer={"learning_rate": 0.01}, encoder_optimizer=own, freeze_encoder_steps=2))
    encoder, head = model.encoder.get_weights(), model.heads["ctc"].get_weights()
    for _ in range(2):
        model.train_on_batch(*pair)
    assert_close(model.encoder.get_weights(), encoder, 0)
    assert np.abs(model.heads["ctc"].get_weights()[0] - head[0]).max() > 0.01
    model.save(tmp_path / "model.keras")
    loaded = tfasr.load(tmp_path / "model.keras")
    rates = {"learning_rate_encoder": 0.02, "learning_rate_heads": 0.01}
    assert optimization.learning_rates(loaded.optimizer) == pytest.approx(rates)
    assert_close(values(loaded.optimizer.variables), values(model.optimizer.variables), 0)
    model.train_on_batch(*pair)
    assert np.abs(model.encoder.get_weights()[0] - encoder[0]).max() > 0
    assert model.runner("train").traces == 1


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_muon_steps_along_the_orthogonalized_gradient_and_leaves_small_weights_to_adamw(shape):
    random = np.random.default_rng(0)
    gradients = [random.normal(size=size).astype(np.float32) for size in (shape, (31, 40), (40,))]
    results = []
    for kind in ("muon", "adamw"):
        weights = [keras.Variable(np.ones_like(each)) for each in gradients]
        optimizer = optimizer_of(optimizer={"type": kind, "learning_rate": 0.1, "weight_decay": 0.5})
        optimizer.apply(list(map(tf.constant, gradients)), weights)
        results.append([weight.numpy() for weight in weights])
    assert_close(results[0][1:], results[1][1:])
    left, _, right = np.linalg.svd(gradients[0], full_matrices=False)
    step = left.T @ (0.95 - results[0][0]) @ right.T / (0.1 * 0.2 * 96**0.5)
    np.testing.assert_allclose(step, np.diag(np.diag(step)), atol=1e-3)
    assert 0.65 < np.diag(step).min() <= np.diag(step).max() < 1.25


def test_muon_follows_nesterov_momentum():
    gradients = np.random.default_rng(0).normal(size=(3, 32, 48)).astype(np.float32)

    def last_step(gradients):
        weight, optimizer = keras.Variable(tf.zeros([32, 48])), optimization.Muon(0.1, weight_decay=0.0)
        for gradient in gradients:
            weight.assign(tf.zeros([32, 48]))
            optimizer.apply([tf.constant(gradient)], [weight])
        return weight.numpy()

    # A first step depends on its gradient's direction alone, so it can stand for any other.
    ahead = gradients[2] + 0.95 * gradients[2] + 0.95**2 * gradients[1] + 0.95**3 * gradients[0]
    assert_close([last_step(gradients)], [last_step([ahead])])
