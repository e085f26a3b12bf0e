"""How a `BaseModel` is stored: Keras' own formats, on any storage, with what Keras forgets."""

import contextlib
import dataclasses
import inspect
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import keras
import tensorflow as tf

from tfasr import keras_private, storage
from tfasr.config.decoding import DecodingSettings
from tfasr.errors import ModelError, StorageError
from tfasr.models import weights, workers
from tfasr.models.batches import Specs
from tfasr.optimization.update import Updater

if TYPE_CHECKING:
    from tfasr.losses.objective import Objective
    from tfasr.metrics.collection import MetricCollection

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_serialize, _deserialize = keras.saving.serialize_keras_object, keras.saving.deserialize_keras_object


class _Arguments:
    """A constructor's arguments, in a plain object that Keras does not track."""

    def __init__(self, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        with contextlib.suppress(TypeError):  # wrong arguments: the constructor itself is about to say so
            bound = signature.bind(None, *args, **kwargs)
            bound.apply_defaults()
            for name, value in list(bound.arguments.items())[1:]:
                kind = signature.parameters[name].kind
                if kind is inspect.Parameter.VAR_KEYWORD:
                    self.values.update(value)
                elif kind is inspect.Parameter.VAR_POSITIONAL:
                    self.values.update(zip(["tokenizer"], value, strict=False))
                else:
                    self.values[name] = value


class SavableModel(keras.Model):
    """The storing half of `BaseModel`."""

    decoding: DecodingSettings
    input_specs: Specs
    _updater: Updater | None
    _objective: "Objective"
    _metric_collection: "MetricCollection"
    _is_saving = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        keras_private.set_untracked(model, _arguments=_Arguments(cls, args, kwargs))
        return model

    def save(self, filepath: storage.PathLike, overwrite: bool = True, include_optimizer: bool = True) -> None:
        """Writes weights, settings, tokenizer and language models to one `.keras` file, at a path or URL."""
        if keras.saving.get_registered_object(keras.saving.get_registered_name(type(self))) is None:
            logger.warning("To load %s, decorate its class with @keras.saving.register_keras_serializable().", filepath)
        hidden = contextlib.nullcontext() if include_optimizer else self._optimizer_hidden()
        with self._staged(filepath, ".keras", overwrite) as staged, hidden:
            self._is_saving = True
            try:
                keras.saving.save_model(self, staged)
            finally:
                self._is_saving = False

    def save_weights(self, filepath: storage.PathLike, overwrite: bool = True, include_optimizer: bool = True) -> None:
        """Writes the weights to a `.weights.h5` file, at a path or URL."""
        hidden = contextlib.nullcontext() if include_optimizer else self._optimizer_hidden()
        with self._staged(filepath, ".weights.h5", overwrite) as staged, hidden:
            super().save_weights(staged)

    def load_weights(
        self, filepath: storage.PathLike, by_name: bool = False, skip_mismatch: bool = False
    ) -> weights.WeightReport:
        """Reads a `.weights.h5` or `.keras` file, and its optimizer's state if this model is compiled.

        Any weight that is missing, extra or of another shape is an error. With `by_name` or `skip_mismatch`, those
        that match are copied, the rest are listed, and the optimizer is left alone.
        """
        groups, strict = weights.read_groups(filepath), not (by_name or skip_mismatch)
        check_version(int(groups.get("", {}).get("format_version", FORMAT_VERSION)), str(filepath))
        if not self.built:
            self.make()
        report = weights.assign_groups(self, groups, source=str(filepath), strict=strict)
        if report.problems():
            logger.warning("Copied %d weights from %s. %s", len(report.copied), filepath, report.problems())
        if strict and self._updater and groups.get("", {}).get("optimizer_built"):
            self._updater.build(self.trainable_weights)
            if not weights.assign_optimizer(self.optimizer, groups["optimizer"], str(filepath)):
                return dataclasses.replace(report, other_optimizer=True)
            self._load_updater(groups[""])
        return report

    @contextlib.contextmanager
    def _staged(self, path: storage.PathLike, suffix: str, overwrite: bool) -> Iterator[str]:
        if not str(path).endswith(suffix):
            raise ModelError(f"{path} must end in {suffix}. For a SavedModel to serve, use `export`.")
        if not overwrite and storage.exists(path):
            raise StorageError(f"{path} exists already. Pass overwrite=True to replace it.")
        if not self.built:
            self.make()
        if workers.is_chief(self.distribute_strategy):
            with storage.staged(path) as staged:
                yield staged
        else:  # reading a layer's own metric needs every worker, so the others write too, and throw it away
            with tempfile.TemporaryDirectory() as folder:
                yield os.path.join(folder, f"discarded{suffix}")

    def _optimizer_hidden(self) -> contextlib.AbstractContextManager[None]:
        """Keras accepts `include_optimizer=False` and ignores it."""
        return keras_private.hidden(self, "optimizer", "compiled", "_updater")

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["format_version"] = FORMAT_VERSION
        if self._updater:
            store["optimizer_built"] = self.optimizer.built
            for name, variable in self._updater.saved_variables().items():
                store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in store.keys() if key.isdigit()})  # noqa: SIM118
        self._load_updater(store)

    def _load_updater(self, store: Any) -> None:
        for name, variable in self._updater.saved_variables().items() if self._updater else ():
            if name in store:
                variable.assign(store[name])

    def save_assets(self, dir_path: str) -> None:
        for field in DecodingSettings.FILE_FIELDS:
            if path := getattr(self.decoding, field):
                _copy(path, os.path.join(dir_path, field, storage.name(path)))

    def load_assets(self, dir_path: str) -> None:
        for field in DecodingSettings.FILE_FIELDS:
            if getattr(self.decoding, field):
                (name,) = os.listdir(os.path.join(dir_path, field))
                # Keras removes `dir_path` after loading.
                _copy(os.path.join(dir_path, field, name), path := self.scratch_path(field, name))
                self.decoding = self.decoding.replace(**{field: path})

    def scratch_path(self, *parts: str) -> str:
        """A place for a language model's file that lasts as long as this model does."""
        if "_scratch" not in vars(self):
            self._scratch = tempfile.TemporaryDirectory(prefix="tfasr-")
        return os.path.join(self._scratch.name, *parts)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments. Precision is left out: it is chosen when loading."""
        decoding = self.decoding.to_dict()
        for field in DecodingSettings.FILE_FIELDS:
            # The file holds the language model itself, and the address that it came from may hold a secret.
            if self._is_saving and (path := getattr(self.decoding, field)):
                decoding[field] = storage.name(path)
        config = {"format_version": FORMAT_VERSION, "stored_decoding": decoding}
        for name, value in self._arguments.values.items():
            if name not in ("dtype", "decoding", "beam_size"):
                try:
                    config[name] = _serialize(value)
                except TypeError:
                    raise ModelError(f"The argument '{name}' cannot be saved. Give its class a get_config().") from None
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        config = dict(config)
        check_version(config.pop("format_version", FORMAT_VERSION), "This model")
        decoding = config.pop("stored_decoding", {})
        model = cls(**{name: _deserialize(value) for name, value in config.items()})
        model.decoding = DecodingSettings.parse(decoding)
        return model

    def get_build_config(self) -> dict[str, Any]:
        return {
            "inputs": {name: [spec.shape.as_list(), spec.dtype.name] for name, spec in self.input_specs.items()},
            "frozen": [key for key, layer in keras_private.layers_by_key(self).items() if not layer.trainable],
        }

    def build_from_config(self, config: Mapping[str, Any]) -> None:
        self.make({name: tf.TensorSpec(*spec) for name, spec in config["inputs"].items()})
        for key, layer in keras_private.layers_by_key(self).items():
            if layer.trainable == (key in config["frozen"]):
                layer.trainable = not layer.trainable

    def get_compile_config(self) -> dict[str, Any]:
        if not self._updater:
            return {}
        metrics = self._metric_collection
        # Layers may have been frozen since the optimizer made its slots.
        slotted = self._updater.slotted_weights or self.trainable_weights
        places = {id(weight): index for index, weight in enumerate(self.weights)}
        return {
            "optimizer": _serialize(self.optimizer),
            "optimizer_built": self.optimizer.built,
            "slotted": [places[id(weight)] for weight in slotted],
            "undecayed": keras_private.undecayed(self.optimizer, slotted),
            "loss": _serialize_if_possible(self._objective.loss),
            "metrics": {name: _serialize_if_possible(metric) for name, metric in metrics.added.items()},
            "evaluation_only": sorted(metrics.evaluation_only),
            "options": {
                "loss_weights": self._objective.weights,
                "accumulate_steps": self._updater.accumulate_steps,
                "steps_per_execution": self.steps_per_execution,
                "jit_compile": self.jit_compile,
            },
        }

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        """Restores what it can. A loss or metric that would need code from the file is named and left out."""
        optimizer, loss = _restore(config["optimizer"], "optimizer"), _restore(config["loss"], "loss")
        if optimizer is None or loss is None:
            logger.warning("The model is not compiled. To go on training, call compile() and then load_weights().")
            return
        every, options = self.weights, dict(config["options"])
        slotted = [every[index] for index in config["slotted"]]
        if config["undecayed"]:
            optimizer.exclude_from_weight_decay([slotted[index] for index in config["undecayed"]])
        if self._jit_compile_fault(options["jit_compile"]):  # it was saved from other replicas than these
            options["jit_compile"] = False
        self.compile(optimizer, loss, **options)
        for name, stored in config["metrics"].items():
            if (metric := _restore(stored, f"metric '{name}'")) is not None:
                self.add_metric(metric, training=name not in config["evaluation_only"])
        if self._updater and config["optimizer_built"]:
            self._updater.build(slotted)


def check_version(version: Any, what: str) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ModelError(
            f"{what} has format version {version}, but this tfasr reads up to {FORMAT_VERSION}. Upgrade it."
        )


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


def _copy(source: str, target: str) -> None:
    storage.write_bytes(target, storage.read_bytes(source))
