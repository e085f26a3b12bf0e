"""How a `BaseModel` is stored: in Keras' own formats, on any storage, and with what Keras forgets."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfasr import keras_private, language_models, registry, storage, tokenizers
from tfasr.config.decoding import DecodingSettings
from tfasr.errors import ModelError, StorageError, safe_message
from tfasr.models import weights, workers
from tfasr.models.precision import precision_scope

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_serialize, _deserialize = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object

for _name in set(tokenizers.__all__) - {"Tokenizer"}:
    keras.saving.register_keras_serializable(package="tfasr")(getattr(tokenizers, _name))


def check_version(version: Any, what: str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ModelError(
            f"{what} has format version {version}, but this tfasr reads up to {FORMAT_VERSION}. Upgrade it."
        )


def _stored_adapters(model: Any) -> dict[str, Any] | None:
    return model._adapters.config if model._adapters and not model._adapters.saves_merged else None


def _version_of(model: Any) -> int:
    """Version 2 adds adapters. A file without them stays at 1."""
    return FORMAT_VERSION if _stored_adapters(model) else 1


def warn_unless_registered(model: Any, path: storage.PathLike) -> None:
    if keras.saving.get_registered_object(keras.saving.get_registered_name(type(model))) is None:
        logger.warning('To load %s, decorate its class with @tfasr.register("a_name").', path)


@contextlib.contextmanager
def staged(model: Any, path: storage.PathLike, suffix: str, overwrite: bool, include_optimizer: bool) -> Iterator[str]:
    """A local file for Keras to write, which then takes the place of `path`."""
    if not storage.name(path).endswith(suffix):
        raise ModelError(f"{path} must end in {suffix}. For a SavedModel to serve, use `export`.")
    if not overwrite and storage.exists(path):
        raise StorageError(f"{path} exists already. Pass overwrite=True to replace it.")
    if not model.built:
        model.make()
    with keras_private.weights_staged_on_disk(), contextlib.ExitStack() as stack:
        if not include_optimizer:  # which Keras accepts and ignores
            stack.enter_context(keras_private.hidden(model, "optimizer", "compiled"))
            if model._adapters:
                stack.enter_context(model._adapters.saving_merged())
        if workers.is_chief(model.distribute_strategy):
            with storage.staged(path) as local:
                yield local
        else:  # reading a layer's own metric needs every worker, so the others write too, and throw it away
            with tempfile.TemporaryDirectory() as folder:
                yield os.path.join(folder, f"discarded{suffix}")


def copy_of(model: Any) -> Any:
    """An uncompiled model with the same settings and weights, in the current precision and strategy."""
    model.make()
    copy = type(model).from_config(model.get_config())
    copy.build_from_config(model.get_build_config())
    for weight, original in zip(copy.weights, model.weights, strict=True):
        weight.assign(original.numpy())
    copy._lm_files = model._lm_files
    return copy


def merged_copy(model: Any) -> Any:
    with precision_scope(model.dtype_policy):
        copy = copy_of(model)
    copy.merge_lora()
    return copy


# Weights


def load_weights(model: Any, path: storage.PathLike, *, strict: bool) -> weights.WeightReport:
    groups = weights.read_groups(path)
    counters = groups.get("", {})
    check_version(int(counters.get("format_version", FORMAT_VERSION)), str(path))
    if not model.built:
        model.make()
    report = weights.assign_groups(model, groups, source=str(path), strict=strict)
    if report.problems():
        logger.warning("Copied %d weights from %s. %s", len(report.copied), path, report.problems())
    if strict and model.compiled and counters.get("optimizer_built"):
        model.updater.build(model.trainable_weights)
        if not weights.assign_optimizer(model.optimizer, groups["optimizer"], str(path)):
            return dataclasses.replace(report, other_optimizer=True)
        load_counters(model, counters)
    return report


def save_counters(model: Any, store: Any) -> None:
    store["format_version"] = _version_of(model)
    if model.compiled:
        store["optimizer_built"] = model.optimizer.built
        for name, variable in model.updater.saved_variables().items():
            store[name] = variable.numpy()


def load_counters(model: Any, store: Any) -> None:
    for name, variable in model.updater.saved_variables().items() if model.compiled else ():
        if name in store:
            variable.assign(store[name])


# Language models


class LanguageModelFiles:
    """A folder for a model's language models, which lasts as long as the model does."""

    def __init__(self) -> None:
        self.awaited: dict[str, str] = {}  # by field: the names that a stored config gives, until their files arrive

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="tfasr-")

    def path(self, *parts: str) -> str:
        return os.path.join(self._folder.name, *parts)


class _FileName(str):
    """A language model in a config. Only its name is ever written, since its address may hold a secret."""

    address: str


def _file_name(address: str) -> str:
    # An archive takes only UTF-8 names, and Keras reads a backslash as a separator.
    return safe_message(storage.name(address)).replace("\\", "_")


def scratch_path(model: Any, *parts: str) -> str:
    return model._lm_files.path(*parts)


def adopt_language_model(model: Any, field: str, source: str) -> str:
    """Copies a language model to the model's own folder, and returns its path there."""
    storage.write_bytes(path := scratch_path(model, field, _file_name(source)), language_models.stored_form(source))
    return path


def save_language_models(model: Any, dir_path: str) -> None:
    for field in DecodingSettings.FILE_FIELDS:
        if path := getattr(model.decoding, field):
            storage.write_bytes(os.path.join(dir_path, field, _file_name(path)), language_models.stored_form(path))


def load_language_models(model: Any, dir_path: str | None) -> None:
    """Takes those inside the archive, whose unpacked folder Keras is about to remove."""
    for field in list(model._lm_files.awaited):
        folder = os.path.join(dir_path, field) if dir_path else ""
        if os.path.isdir(folder) and (names := os.listdir(folder)):
            path = adopt_language_model(model, field, os.path.join(folder, names[0]))
            model.decoding = model.decoding.model_copy(update={field: path})
            del model._lm_files.awaited[field]


def warn_of_outside_files(model: Any, path: storage.PathLike) -> None:
    for field, name in model._lm_files.awaited.items():
        logger.warning(
            "%s names the language model %s, which is not inside it, and so is not used. To use it, pass --lm PATH, "
            "or %s=PATH in Python.",
            *(path, name, field),
        )


# The three parts of a stored config


def get_config(model: Any) -> dict[str, Any]:
    """The constructor's arguments. Precision is left out: it is chosen when loading."""
    decoding = model.decoding.to_dict()
    for field in DecodingSettings.FILE_FIELDS:
        if address := decoding[field]:
            decoding[field] = _FileName(_file_name(address))
            decoding[field].address = address
    config = {"format_version": _version_of(model), "stored_decoding": decoding}
    for name, value in model._arguments.values.items():
        if name not in ("dtype", "decoding", "beam_size"):
            try:
                config[name] = _serialize(value)
            except TypeError:
                raise ModelError(f"The argument '{name}' cannot be saved. Give its class a get_config().") from None
    return config


def from_config(cls: type, config: Mapping[str, Any]) -> Any:
    """A config that was read from a file never gives a language model's address: only the archive can supply one."""
    config = dict(config)
    check_version(config.pop("format_version", FORMAT_VERSION), "This model")
    decoding = dict(config.pop("stored_decoding", {}))
    model = cls(**{name: _argument(value) for name, value in config.items() if name != "decoding"})
    for field in DecodingSettings.FILE_FIELDS:
        name = decoding.get(field)
        decoding[field] = getattr(name, "address", None)
        if name and not decoding[field]:
            model._lm_files.awaited[field] = name
    model.decoding = DecodingSettings.parse(decoding)
    return model


def _argument(stored: Any) -> Any:
    name = stored.get("registered_name") if isinstance(stored, Mapping) else None
    if name and ">" in name and keras.saving.get_registered_object(name) is None:
        raise ModelError(f"This model needs {describe_unknown_class(stored)}")
    return _deserialize(stored)


def describe_unknown_class(stored: Mapping[str, Any]) -> str:
    origin = f", from the module {stored['module']}" if stored.get("module") else ""
    advice = f"{registry.IMPORT_ADVICE} The class needs the decorator @tfasr.register."
    return f"the class {stored.get('class_name')}{origin}, which is not registered here. {advice}"


def get_build_config(model: Any) -> dict[str, Any]:
    by_adapters = set(map(id, model._adapters.frozen_norms if model._adapters else ()))
    layers = keras_private.layers_by_key(model).items()
    return {
        "inputs": {name: [spec.shape.as_list(), spec.dtype.name] for name, spec in model.input_specs.items()},
        "frozen": [key for key, layer in layers if not layer.trainable and id(layer) not in by_adapters],
        **({"lora": adapters} if (adapters := _stored_adapters(model)) else {}),
    }


def build_from_config(model: Any, config: Mapping[str, Any]) -> None:
    model.make({name: tf.TensorSpec(*spec) for name, spec in config["inputs"].items()})
    for key, layer in keras_private.layers_by_key(model).items():
        if layer.trainable == (key in config["frozen"]):
            layer.trainable = not layer.trainable
    if "lora" in config:
        model._add_adapters(config["lora"])


def get_compile_config(model: Any) -> dict[str, Any]:
    if not model.compiled:
        return {}
    steps = model._step_runner
    # Layers may have been frozen since the optimizer made its slots.
    slotted = model.updater.slotted_weights or model.trainable_weights
    places = {id(weight): index for index, weight in enumerate(model.weights)}
    return {
        "optimizer": _serialize(model.optimizer),
        "optimizer_built": model.optimizer.built,
        "slotted": [places[id(weight)] for weight in slotted],
        "undecayed": keras_private.undecayed(model.optimizer, slotted),
        "loss": _serialize_if_possible(steps.objective.loss),
        "metrics": {name: _serialize_if_possible(metric) for name, metric in steps.metrics.added.items()},
        "evaluation_only": sorted(steps.metrics.evaluation_only),
        "options": {
            "loss_weights": steps.objective.weights,
            "accumulate_steps": model.updater.accumulate_steps,
            "steps_per_execution": model.steps_per_execution,
            "jit_compile": model.jit_compile,
            **({"recompute_activations": True} if steps.recomputes else {}),
        },
    }


def compile_from_config(model: Any, config: Mapping[str, Any]) -> None:
    """Restores what it can. A loss or metric that would need code from the file is named and left out."""
    optimizer, loss = _restore(config["optimizer"], "optimizer"), _restore(config["loss"], "loss")
    if optimizer is None or loss is None:
        logger.warning("The model is not compiled. To go on training, call compile() and then load_weights().")
        return
    all_weights, options = model.weights, dict(config["options"])
    slotted = [all_weights[index] for index in config["slotted"]]
    if config["undecayed"]:
        optimizer.exclude_from_weight_decay([slotted[index] for index in config["undecayed"]])
    if model._step_runner.jit_compile_fault(options["jit_compile"]):  # it was saved from other replicas than these
        options["jit_compile"] = False
    model.compile(optimizer, loss, **options)
    for name, stored in config["metrics"].items():
        if (metric := _restore(stored, f"metric '{name}'")) is not None:
            model.add_metric(metric, training=name not in config["evaluation_only"])
    if config["optimizer_built"]:
        model.updater.build(slotted)


def _serialize_if_possible(value: Any) -> Any:
    try:
        return _serialize(value)
    except (TypeError, NotImplementedError):
        return None


def _restore(config: Any, what: str) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        if config is not None:
            return _deserialize(config, safe_mode=True)
    logger.warning("The saved %s is not restored, since it is not registered with Keras in this process.", what)
    return None
