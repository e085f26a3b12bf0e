"""A training run whose folder is on gs://."""

import fsspec
import pytest
import tensorflow as tf

import tfasr
from tests.support import assert_close, write_recipe
from tfasr import training

pytestmark = pytest.mark.slow


def test_a_run_on_gcs_resumes_and_everything_arrives(gcs, tones, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", tones, run_dir=f"{gcs}/run", data={"batch_size": 6})
    for epochs in (1, 2):
        training.train(recipe, [f"training.epochs={epochs}"])

    # Fetched with gcsfs alone. TensorFlow gets only local copies, since its own gs:// ignores the emulator.
    run = tmp_path / "fetched"
    fsspec.filesystem("gs", use_listings_cache=False).get(f"{gcs}/run", str(run), recursive=True)
    first, second = (run / "train.log").read_text().split("Resuming from step 2")
    assert "at step 2" in first and "at step 4" in second
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"step-00000002.keras", "step-00000004.keras"}
    validated = {
        event.step
        for file in (run / "tensorboard").glob("events.*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        if any(value.tag == "validation/wer" for value in event.summary.value)
    }
    assert validated == {2, 4}
    assert_close(tfasr.load(f"{gcs}/run").get_weights(), tfasr.load(run / "best.keras").get_weights(), 0)
