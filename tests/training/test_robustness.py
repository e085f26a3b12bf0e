"""The digit recipe's front end and augmentation, on a tiny model that learns six spoken digits."""

import numpy as np
import pytest

import tfasr
from tests.support import RATE, ROOT
from tfasr.config.recipe import read_recipe
from tfasr.inference.runner import pad
from tfasr.training import assembly

pytestmark = pytest.mark.slow

SMALLER = [
    "model.encoder.width=32",
    "model.encoder.blocks=1",
    "model.encoder.subsampling.channels=8",
    "model.encoder.spec_augment=null",
    "training.optimizer.schedule.peak=1e-2",
    "training.optimizer.schedule.warmup_steps=20",
]
STEPS = 600


@pytest.fixture(scope="module")
def corpus(test_data):
    ids = {f"{digit}_george_10" for digit in range(6)}
    clips = tfasr.Manifest.read(test_data / "speech/fsdd/train.jsonl")
    return tfasr.Manifest([each for each in clips if each.id in ids])


@pytest.fixture(scope="module")
def model(corpus):
    recipe = read_recipe(ROOT / "configs/fsdd_ctc.yaml", SMALLER)
    model = assembly.build_model(recipe, corpus)
    model.compile(assembly.build_optimizer(recipe.training, width=32, last_step=STEPS))
    options = {"sample_rate": RATE, "batch_size": len(corpus), "augmentation": recipe.data.augmentation}
    model.fit(tfasr.make_dataset(list(corpus) * STEPS, model.tokenizer, training=True, **options), verbose=0)
    return model


@pytest.mark.parametrize(
    "change",
    [lambda clip: clip, lambda clip: np.rint(clip * 3276.8).astype(np.int16), lambda clip: np.pad(clip, RATE // 2)],
    ids=["as recorded", "20 dB quieter, in 16 bits", "0.5 s of silence either side"],
)
def test_level_and_silence_leave_the_text_alone(model, corpus, change):
    heard = tfasr.Recognizer(model).transcribe([change(each.load(RATE)) for each in corpus], sample_rate=RATE)
    right = [each.text for each, text in zip(heard, corpus.texts, strict=True) if each.text == text]
    # Another CPU's rounding may cost a word. Without the recipe's changes of gain, every quiet one is lost.
    assert len(right) >= 5, [each.text for each in heard]


def test_silence_and_faint_hiss_give_no_text(model):
    hiss = np.random.default_rng(0).standard_normal(3 * RATE, np.float32)
    clips = [level * hiss[:size] for level in (0, 1e-4, 1e-3) for size in (RATE // 3, RATE, 3 * RATE)]
    # Straight into the model, since a Recognizer would not even pass them on.
    assert [each.text for each in model.decode(pad(clips))] == [""] * len(clips)


@pytest.mark.parametrize("name", ["transducer", "streaming"])
def test_the_other_digit_recipes_take_the_same_precautions(name):
    recipe = read_recipe(ROOT / f"configs/fsdd_{name}.yaml")
    changes = recipe.data.augmentation
    assert recipe.model.resolve().encoder.front_end.normalization == "fixed"
    assert changes.gain_db[0] <= -20
    assert changes.silence_seconds and changes.silence_probability and changes.no_speech
