"""Faults in paths, found before the slow part of a command. No check leaves anything behind."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tfasr import storage
from tfasr.errors import AudioError, ConfigError, StorageError
from tfasr.storage.faults import explained


def check_recording(path: str) -> None:
    if not storage.exists(path):
        raise AudioError(f"There is no recording at {path}.")


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Each output file can be written, and would overwrite none of the command's other files."""
    taken = {storage.absolute(path) for path in inputs if path}
    for path in outputs:
        if path is not None:
            if storage.is_dir(path):
                raise ConfigError(f"{path} is a folder. Name the file to write.")
            if storage.absolute(path) in taken:
                raise ConfigError(f"{path} is given twice, and would be overwritten. Write to another file.")
            taken.add(storage.absolute(path))
            check_writable(path)


def check_model_output(path: str, inputs: Iterable[str | None]) -> None:
    if not path.endswith(".keras"):
        raise ConfigError(f"{path} is to hold a model, so its name must end in .keras.")
    check_outputs([path], inputs)


def check_output_folder(path: str) -> None:
    if storage.exists(path) and not storage.is_dir(path):
        raise StorageError(f"{path} is a file. Name a folder to write into.")
    check_writable(path)


def check_writable(path: str) -> None:
    """A file or folder can be made at `path`, with any parents that it lacks."""
    if storage.is_remote(path):
        storage.make_dirs(storage.parent(path))  # an object store has no folders, so this only finds the bucket
        return
    target = Path(os.path.realpath(storage.absolute(path)))
    if storage.exists(path) and not (target.is_file() or target.is_dir()):  # a pipe, or the like of /dev/null
        return
    nearest = next(each for each in (target, *target.parents) if os.path.exists(each))
    if nearest == target and target.is_file():
        nearest = target.parent
    # Only trying tells: permissions do not show a read-only disk or a name that it cannot hold.
    with explained("write", path), tempfile.TemporaryDirectory(prefix=".tfasr-", dir=nearest) as trial:
        Path(trial, target.relative_to(nearest)).mkdir(parents=True, exist_ok=True)
