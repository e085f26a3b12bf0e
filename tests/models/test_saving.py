import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tfasr
from tests.support import TOKENIZER, Mine, assert_close, batch, mine, python, tiny_model, values
from tfasr.errors import DataError, ModelError, StorageError
from tfasr.models.precision import precision_scope

pytestmark = pytest.mark.slow


def trained(optimizer="adam", **options):
    model = mine(units=5, **options)
    model.compile(optimizer, metrics=[tfasr.metrics.CER()])
    model.train_on_batch(*batch())
    return model


@pytest.mark.parametrize("folder", ["{tmp}/new", "memory://models"])
def test_a_loaded_model_trains_on_as_the_saved_one_would(folder, tmp_path):
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=5.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model, path = trained(optimizer, beam_size=3), f"{folder.format(tmp=tmp_path)}/model.keras"
    model.save(path)
    loaded = tfasr.load(path)
    assert (loaded.tokenizer, loaded.sample_rate, loaded.beam_size, loaded.step) == (TOKENIZER, 8000, 3, 1)
    assert loaded.train_on_batch(*batch(seed=1)) == model.train_on_batch(*batch(seed=1))
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_a_layer_frozen_after_training_loses_no_optimizer_state(tmp_path):
    model = mine()
    model.compile(tfasr.optimization.AdamW(0.01, weight_decay=5.0), loss={"ctc": tfasr.losses.CTC()}, run_eagerly=True)
    model.train_on_batch(*batch())
    model.hidden.trainable = False
    model.save(tmp_path / "model.keras")
    loaded = tfasr.load(tmp_path / "model.keras")
    assert (loaded.step, loaded.hidden.trainable) == (1, False)
    loaded.run_eagerly = True
    for each in (model, loaded):
        each.hidden.trainable = True
        each.train_on_batch(*batch())
    assert_close(loaded.get_weights(), model.get_weights(), 0)


def test_a_layer_unfrozen_after_loading_asks_for_a_new_optimizer(tmp_path):
    model = mine()
    model.hidden.trainable = False
    model.compile("adam", run_eagerly=True)
    model.train_on_batch(*batch())
    model.save(tmp_path / "model.keras")
    loaded = tfasr.load(tmp_path / "model.keras")
    loaded.hidden.trainable = True
    for _ in range(2):
        with pytest.raises(ModelError, match=r"Call compile\(\) again, with a new optimizer"):
            loaded.train_on_batch(*batch())
        loaded.compile(loaded.optimizer)
    loaded.compile("adam", run_eagerly=True)
    loaded.train_on_batch(*batch())


def test_the_optimizer_can_be_left_out(tmp_path):
    model = trained()
    model.save(tmp_path / "model.keras", include_optimizer=False)
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert "optimizer" not in h5py.File(archive.open("model.weights.h5"))
    loaded = tfasr.load(tmp_path / "model.keras")
    assert not loaded.compiled
    assert_close(loaded.get_weights(), model.get_weights(), 0)
    assert model.step == 1


def test_weights_with_optimizer_and_scale_pass_between_graph_and_eager_mode():
    with precision_scope("mixed_float16"):
        graph, eager = trained(), mine(units=5, seed=1)
    graph.train_on_batch(*batch(poisoned_row=0))
    graph.save_weights("memory://weights/a.weights.h5")
    eager.compile("adam", run_eagerly=True)
    eager.load_weights("memory://weights/a.weights.h5")
    assert (eager.step, eager.skipped_steps, float(eager.updater.scale)) == (1, 1, 8)
    assert_close(values(eager.optimizer.variables), values(graph.optimizer.variables), 0)
    assert_close(eager.get_weights(), graph.get_weights(), 0)


def test_every_precision_reloads_in_a_fresh_process_as_float32(tmp_path):
    expected = {}
    for precision in ("float32", "mixed_float16", "mixed_bfloat16"):
        with precision_scope(precision):
            model = trained()
        model.save(tmp_path / f"{precision}.keras")
        exact = mine(units=5)
        exact.set_weights(model.get_weights())
        expected[precision] = exact(batch()[0])["logits"].numpy().sum().item()
    frozen = tiny_model(dtype="mixed_float16")
    frozen.encoder.trainable = False
    frozen.compile()
    frozen.train_on_batch(*batch(samples=4000))
    frozen.save(tmp_path / "frozen.keras")
    script = f"""
import json, keras, tfasr
from tests.support import batch
models = {{name: tfasr.load("{tmp_path}/" + name + ".keras") for name in {list(expected)}}}
print(json.dumps({{name: model(batch()[0])["logits"].numpy().sum().item() for name, model in models.items()}}))
frozen = keras.saving.load_model("{tmp_path}/frozen.keras")
assert frozen.step == 1 and frozen.encoder.blocks[0].attention.project.compute_dtype == "float32"
assert len(frozen.trainable_weights) == 2 and len(frozen.recognize(batch()[0])) == 4
frozen.encoder.trainable = True
assert len(frozen.trainable_weights) == len(frozen.weights)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == pytest.approx(expected, rel=1e-5)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    model, path = trained(), tmp_path / "model.keras"
    model.save(path)
    before = path.read_bytes()
    with pytest.raises(StorageError, match="exists already"):
        model.save(path, overwrite=False)

    def full(store):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(model.output_layer, "save_own_variables", full)
    with pytest.raises(StorageError, match=r"model\.keras"):
        model.save(path, include_optimizer=False)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]
    assert model.step == 1


def test_weights_that_do_not_fit_are_named_and_change_nothing(tmp_path, caplog):
    source, path = mine(), tmp_path / "a.weights.h5"
    source.save_weights(path)
    other = mine(seed=1, tokenizer=tfasr.CharacterTokenizer.train(["abcde"]), batch_norm=True)
    before = other.get_weights()
    with pytest.raises(ModelError, match=r"Missing \(4\).*gamma.*kernel is \[8, 8\] here but \[8, 6\] there"):
        other.load_weights(path)
    assert_close(other.get_weights(), before, 0)

    report = other.load_weights(path, by_name=True)
    assert report.copied == ["hidden/kernel", "hidden/bias"]
    assert (len(report.missing), len(report.misshapen)) == (4, 2)
    assert_close(other.hidden.get_weights(), source.hidden.get_weights(), 0)
    assert "moving_mean" in caplog.text

    mine(batch_norm=True).save_weights(path)
    with pytest.raises(ModelError, match=r"Not in the model \(4\)"):
        source.load_weights(path)


def test_extra_inputs_are_built_checked_and_stored(tmp_path):
    @keras.saving.register_keras_serializable(package="tests")
    class Conditioned(Mine):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.speaker = keras.layers.Dense(1)

        def call(self, inputs, training=False):
            return super().call({**inputs, "audio": inputs["audio"] + self.speaker(inputs["speaker"])})

    model = Conditioned(TOKENIZER)
    model.make({"speaker": (None, 7)})
    model.save(tmp_path / "model.keras")
    loaded, inputs = tfasr.load(tmp_path / "model.keras"), batch()[0]
    with pytest.raises(DataError, match="no 'speaker'"):
        loaded.predict_on_batch(inputs)
    inputs["speaker"] = np.ones((4, 7), np.float32)
    assert loaded.predict_on_batch(inputs).tolist() == model.predict_on_batch(inputs).tolist()


def test_a_language_model_travels_inside_the_file(tmp_path):
    from tfasr.language_models import train_ngram

    train_ngram(["a b", "a c"], tmp_path / "lm.arpa", order=2)
    text = (tmp_path / "lm.arpa").read_text()
    model = mine(decoding={"lm": tmp_path / "lm.arpa"})
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert tmp_path.name not in archive.read("config.json").decode()
    assert type(model).from_config(model.get_config()).decoding.lm == str(tmp_path / "lm.arpa")
    (tmp_path / "lm.arpa").unlink()
    tfasr.load(tmp_path / "model.keras").save(tmp_path / "again.keras")
    loaded = tfasr.load(tmp_path / "again.keras")
    with open(loaded.decoding.lm) as file:
        assert file.read() == text
    assert len(loaded.recognize_beam(batch()[0])) == 4


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    change(config)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in {**members, "config.json": json.dumps(config)}.items():
            archive.writestr(name, content)


@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_loading_runs_no_code_from_the_file(tmp_path, caplog):
    model, path = mine(), tmp_path / "model.keras"
    model.compile(loss=lambda y_true, y_pred: tf.reduce_sum(y_pred["logits"], [1, 2]))
    model.save(path)
    assert not tfasr.load(path).compiled
    assert "loss is not restored" in caplog.text

    stored = keras.saving.serialize_keras_object(lambda: 8)
    rewritten(path, lambda config: config["config"].update(units=stored))
    with pytest.raises(ModelError, match="lambda"):
        tfasr.load(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no model at"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is damaged"),
        (lambda path: rewritten(path, lambda c: c["config"].update(format_version=9)), "version 9.*Upgrade"),
        (
            lambda path: rewritten(path, lambda c: c.update(registered_name="x>Y")),
            "from the module tests.support.*--import",
        ),
        (lambda path: keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]).save(path), "not one of tfasr's"),
    ],
)
def test_what_cannot_be_loaded_says_why(spoil, message, tmp_path):
    mine().save(tmp_path / "model.keras")
    spoil(tmp_path / "model.keras")
    with pytest.raises(ModelError, match=message):
        tfasr.load(tmp_path / "model.keras")


def test_keras_alone_loads_a_model_once_its_class_is_imported(tmp_path):
    model = tiny_model()
    model.compile()
    model.optimizer.build(model.trainable_weights)
    model.save(tmp_path / "model.keras")
    script = """
import keras, sys
from tfasr import SpeechModel
model = keras.saving.load_model(sys.argv[1])
print(model.count_params(), model.tokenizer.vocab_size, type(model.optimizer).__name__)
"""
    result = python("-c", script, tmp_path / "model.keras")
    assert result.stdout.split() == [str(model.count_params()), "6", "AdamW"], result.stderr
