"""Opening a model, wherever it came from. TensorFlow is imported only for one that needs it."""

import os
from typing import TYPE_CHECKING, Any

from tfasr import storage
from tfasr.errors import ConfigError
from tfasr.runtime import ExportedModel, is_export, load_export

if TYPE_CHECKING:
    from tfasr.models import BaseModel
    from tfasr.models.engine import LiveEngine


def load(path: storage.PathLike, *, precision: str = "float32") -> "BaseModel":
    """Loads a model, without running any code from its file.

    Args:
        path: a `.keras` file or checkpoint, a run folder (for its best model), or a Hugging Face name or folder.
        precision: "float32", "bfloat16" or "float16", whatever the model was trained in. The weights stay float32.

    Returns:
        The model, with its tokenizer and its stored decoding settings.
    """
    from tfasr.loading.saved import load_model

    return load_model(path, precision)


def load_any(path: storage.PathLike, *, precision: str = "float32") -> "BaseModel | ExportedModel":
    """Loads an export, or anything that `load` takes."""
    return load_export(path) if is_export(path) else load(path, precision=precision)


def check_model_path(path: str) -> None:
    """Refuses a path that holds no model or export, without loading one. The Hub is not asked about a name."""
    if not is_export(path):
        from tfasr.loading import pretrained, saved

        if not pretrained.is_pretrained(path):
            saved.model_file(path)


def open_engine(model: Any, precision: str | None) -> tuple[Any, "LiveEngine | ExportedModel"]:
    """Returns the model or export, loaded if it is a path, and the engine through which a `Recognizer` runs it."""
    if isinstance(model, str | os.PathLike):
        model = load_any(model, precision=precision or "float32")
    if isinstance(model, ExportedModel):
        if precision not in (None, "float32"):
            raise ConfigError(f"An export keeps the precision that it was written in. For {precision}, use the model.")
        return model, model
    from tfasr.loading.saved import live_engine

    engine = live_engine(model, precision)
    return engine.model, engine
