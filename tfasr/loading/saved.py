"""Telling what a path holds, and loading it without running any code from it."""

import json
import os
import tempfile
import zipfile
from typing import Any

import keras

from tfasr import registry, storage
from tfasr.errors import ModelError, TfasrError, without_secrets
from tfasr.loading import pretrained
from tfasr.models import BaseModel, saving
from tfasr.models.engine import LiveEngine
from tfasr.models.precision import precision_scope
from tfasr.runtime import is_export


def load_model(path: storage.PathLike, precision: str) -> BaseModel:
    with precision_scope(precision):
        if pretrained.is_pretrained(str(path)):
            return pretrained.load_pretrained(str(path))
        path = model_file(path)
        with storage.local_copy(path) as local:
            stored = _check_archive(local, path)
            try:
                if "lora" in stored.get("build_config", {}):
                    model = _load_with_adapters(stored, local, path)
                else:
                    model = keras.saving.load_model(local, safe_mode=True)
            except TfasrError:
                raise
            except (ValueError, TypeError, KeyError, OSError) as error:
                raise ModelError(f"{path} cannot be loaded: {without_secrets(str(error))[:600]}") from error
    saving.warn_of_outside_files(model, path)
    return model


def _load_with_adapters(stored: dict[str, Any], local: str, path: str) -> BaseModel:
    """Keras cannot read a small checkpoint, whose frozen weights are in another file."""
    model = keras.saving.deserialize_keras_object(stored, safe_mode=True)
    model.load_weights(path)
    with zipfile.ZipFile(local) as archive, tempfile.TemporaryDirectory() as folder:
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith("assets/")])
        model.load_assets(os.path.join(folder, "assets"))
    return model


def live_engine(model: Any, precision: str | None) -> LiveEngine:
    if not isinstance(model, BaseModel):
        raise ModelError(f"A Recognizer takes a tfasr model or its path, not {type(model).__name__}.")
    if precision and precision.removeprefix("mixed_") != model.compute_dtype:
        with precision_scope(precision):
            model = saving.copy_of(model)
    engine = LiveEngine(model, model.decoding)
    engine.check_weights()
    return engine


def model_file(path: storage.PathLike) -> str:
    if not storage.exists(path):
        raise ModelError(f"There is no model at {path}. Give a .keras file, a run folder or a Hugging Face name.")
    if is_export(path):
        raise ModelError(
            f"{path} is an export, which only turns audio into text, as in tfasr.Recognizer. "
            "Give the .keras file or run folder that it came from."
        )
    if storage.is_dir(path):
        for name in ("best.keras", "last.keras"):
            if storage.exists(storage.join(path, name)):
                return storage.join(path, name)
        versions = sorted(filter(str.isdecimal, storage.list_dir(path)), key=int, reverse=True)
        if newest := next(filter(is_export, (storage.join(path, version) for version in versions)), None):
            raise ModelError(f"{path} holds numbered exports. Name one of them, such as {newest}.")
        raise ModelError(f"{path} holds neither best.keras nor last.keras. Give a run folder or a .keras file.")
    if storage.name(path).endswith(".weights.h5"):
        raise ModelError(f"{path} holds weights alone. Build the model and call its load_weights().")
    if not storage.name(path).endswith(".keras"):
        raise ModelError(f"{path} is not a model. Give a .keras file, a run folder or a Hugging Face name.")
    return storage.join(path)


def _check_archive(local: str, path: str) -> dict[str, Any]:
    """Returns the stored model's description, once it is clear that it can be loaded."""
    with storage.open_read(local) as file:
        try:
            archive = zipfile.ZipFile(file)
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            stored = json.loads(archive.read("config.json"))
            name, version = stored["registered_name"], stored["config"].get("format_version")
        except Exception as error:  # zipfile raises another kind for each damaged field
            raise ModelError(f"{path} is damaged, or is not a Keras model: {error}.") from None
    if version is None:
        raise ModelError(f"{path} is a Keras model, but not one of tfasr's.")
    saving.check_version(version, path)
    registry.registered("tokenizer")  # imports tfasr's own, and the plugins
    cls = keras.saving.get_registered_object(name)
    if not (isinstance(cls, type) and issubclass(cls, BaseModel)):
        raise ModelError(f"{path} holds {saving.describe_unknown_class(stored)}")
    return stored
