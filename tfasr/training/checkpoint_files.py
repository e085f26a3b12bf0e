"""A checkpoint on disk: an ordinary `.keras` file, with the rest of a run's state as extra members of its archive."""

import io
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tfasr import storage
from tfasr.errors import ConfigError, ModelError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_STATE, _ARRAYS = "training_state.json", "training_state.npz"


class DamagedCheckpoint(ModelError):
    """The file is cut short or fails its checksums."""


def path_of(folder: storage.PathLike, step: int) -> str:
    return storage.join(folder, f"step-{step:08d}.keras")


def by_step(folder: storage.PathLike) -> dict[int, str]:
    """The checkpoints in a folder, oldest first."""
    names = storage.list_dir(folder) if storage.is_dir(folder) else []
    found = {
        int(match[1]): storage.join(folder, name)
        for name in names
        if (match := re.fullmatch(r"step-(\d+)\.keras", name))
    }
    return dict(sorted(found.items()))


def is_whole(path: str) -> bool:
    with suppress(DamagedCheckpoint):
        return bool(read_state(path))
    return False


def newest_whole(folder: storage.PathLike) -> str | None:
    """The newest checkpoint that passes its checksums, or None if the folder has none at all."""
    saved = list(by_step(folder).values())
    for path in reversed(saved):
        try:
            read_state(path)
            return path
        except DamagedCheckpoint as error:
            logger.warning("%s. Falling back to the checkpoint before it.", error)
    if saved:
        raise ModelError(f"Every checkpoint in {folder} is damaged. Remove the folder to start again.")
    return None


def select(folder: storage.PathLike, *, steps: str | None = None, best: int | None = None) -> list[str]:
    """Checkpoints, oldest first: all, or those in `steps` ("100-500" or "100,200"), or of those the `best` few."""
    saved = by_step(folder)
    if not saved:
        raise ModelError(f"{folder} holds no checkpoints.")
    chosen = list(saved)
    if span := re.fullmatch(r"(\d+)-(\d+)", steps or ""):
        chosen = [step for step in saved if int(span[1]) <= step <= int(span[2])]
    elif steps:
        if not re.fullmatch(r"\d+(, ?\d+)*", steps):
            raise ConfigError(f"Give steps as a range like 100-500 or a list like 100,200, not '{steps}'.")
        chosen = sorted(set(map(int, steps.split(","))))
    if not chosen or not set(chosen) <= set(saved):
        raise ConfigError(f"Not all of the steps {steps} were kept. {folder} has steps {', '.join(map(str, saved))}.")
    if best:
        with _opened(saved[max(saved)]) as archive:
            state = _state_without_arrays(archive, saved[max(saved)])
        sign = 1 if state["direction"] == "min" else -1
        scores = {int(step): sign * score for step, score in state["scores"].items()}
        ranked = sorted(scores.keys() & set(chosen), key=lambda step: (scores[step], -step))
        if len(ranked) < best:
            raise ConfigError(
                f"Only {len(ranked)} kept checkpoints have a score. Raise training.checkpoints.keep_best."
            )
        chosen = sorted(ranked[:best])
    return [saved[step] for step in chosen]


def encode(state: Any) -> tuple[str, dict[str, Any]]:
    """The state as JSON, and the arrays that this refers to. Raises TypeError for anything else."""
    arrays: dict[str, Any] = {}

    def store_array(values: Any) -> dict[str, str]:
        if not hasattr(values, "__array__") or (array := np.asarray(values)).dtype == object:
            raise TypeError(f"it holds a {type(values).__name__}")
        arrays[key := str(len(arrays))] = array
        return {"__array__": key}

    return json.dumps(state, default=store_array), arrays


def append_state(local_path: str, state: dict[str, Any]) -> None:
    text, arrays = encode({"format_version": FORMAT_VERSION, **state})
    with zipfile.ZipFile(local_path, "a") as archive:
        archive.writestr(_STATE, text)
        with archive.open(_ARRAYS, "w", force_zip64=True) as file:
            np.savez(file, **arrays)


def read_state(path: storage.PathLike) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's state and the model's stored description, once the whole file has passed its checksums."""
    with _opened(path) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")
        _state_without_arrays(archive, path)
        arrays = np.load(io.BytesIO(archive.read(_ARRAYS)), allow_pickle=False)
        state = json.loads(
            archive.read(_STATE), object_hook=lambda x: arrays[x["__array__"]] if "__array__" in x else x
        )
        return state, json.loads(archive.read("config.json"))


def _state_without_arrays(archive: zipfile.ZipFile, path: storage.PathLike) -> dict[str, Any]:
    if _STATE not in archive.namelist():
        raise ModelError(f"{path} is a model without a run's state. To start from its weights, use model.init_from.")
    state = json.loads(archive.read(_STATE))
    if state["format_version"] > FORMAT_VERSION:
        raise ModelError(f"{path} has format version {state['format_version']}, newer than this tfasr's. Upgrade it.")
    return state


@contextmanager
def _opened(path: storage.PathLike) -> Iterator[zipfile.ZipFile]:
    with storage.open_read(path) as file:
        try:
            archive = zipfile.ZipFile(file)
            # The arrays are an archive too, and theirs is the last directory left in a file that lost its end.
            if "config.json" not in archive.namelist():
                raise zipfile.BadZipFile("its end is missing")
            yield archive
        except ModelError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError) as error:
            raise DamagedCheckpoint(f"{path} is damaged ({error})") from None
