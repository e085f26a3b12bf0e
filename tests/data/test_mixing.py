"""Several corpora with weights."""

from collections import Counter

import numpy as np
import pytest

import tfasr
from tests.support import RATE, TOKENIZER, assert_close, write_recipe
from tfasr.config.recipe import read_recipe
from tfasr.data import Batches
from tfasr.data.plans import ShardedPlan, ShuffledPlan
from tfasr.errors import ConfigError
from tfasr.training import train


@pytest.fixture
def halves(tones, tmp_path):
    corpus = tfasr.Manifest.read(tones)
    corpus[:2].write(small := tmp_path / "small.jsonl")
    corpus[2:].write(large := tmp_path / "large.jsonl")
    return str(small), str(large)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_corpus_gets_its_share_and_every_clip_its_turn(sharded):
    seconds, repeats = np.random.default_rng(0).uniform(1, 15, 2200), np.repeat([8.25, 0.275], [200, 2000])
    options = {"shard_of": np.arange(2200) // 550, "replicas": 2} if sharded else {}
    plan = (ShardedPlan if sharded else ShuffledPlan)(seconds, 60, None, 0, repeats, **options)
    epochs = [plan.epoch(number) for number in range(6)]
    assert {len(batches) for batches in epochs} == {len(plan)}
    assert all(len(rows) * seconds[rows].max() <= 60 for rows in epochs[0] if not sharded)
    assert np.mean(np.concatenate(epochs[3]) < 200) == pytest.approx(0.75, abs=0.02)
    assert len(set(np.concatenate([rows for batches in epochs for rows in batches]))) == 2200


def test_a_list_is_joined_and_weights_give_shares_that_replicas_divide(halves):
    def ids(corpora, **part):
        batches = Batches(corpora, TOKENIZER, sample_rate=RATE, batch_size=4, training=True)
        return Counter(name for number in range(len(batches)) for name in batches.batch(number, **part)[1]["id"])

    assert sorted(ids(list(halves)).values()) == [1] * 12
    weighted = {"small": {"path": halves[0], "weight": 5}, "large": halves[1]}
    whole = ids(weighted)
    assert whole[b"clip0"] == whole[b"clip1"] == 5 and whole.total() < 16
    assert ids(weighted, part=0, parts=2) + ids(weighted, part=1, parts=2) == whole


def test_a_weighted_run_resumes_exactly_from_its_own_config(halves, tones, tmp_path):
    corpora = {"small": {"path": halves[0], "weight": 1}, "large": {"path": halves[1], "weight": 1}}
    recipe = write_recipe(tmp_path / "recipe.yaml", tones, data={"train": corpora, "validation": None})
    unbroken = train(recipe, [f"run_dir={tmp_path / 'unbroken'}"])
    train(recipe, ["training.steps=3"])
    resumed = train(tmp_path / "run/config.yaml", ["training.steps=null"])
    assert_close(resumed.get_weights(), unbroken.get_weights(), 0)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[]", "give a path, a list"),
        ("{a: {path: x, weight: 0}}", "corpus 'a': 'weight' should be greater than 0"),
        ("[x, {path: y, wieght: 2}]", "corpus 2: unknown key 'wieght'. Did you mean 'weight'"),
        ("[[x]]", "corpus 1 should be a path"),
    ],
)
def test_a_wrong_entry_is_named(tones, tmp_path, value, message):
    with pytest.raises(ConfigError, match=f"'data.train'.*{message}"):
        read_recipe(write_recipe(tmp_path / "recipe.yaml", tones), [f"data.train={value}"])
