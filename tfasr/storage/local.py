"""The local disk, with the methods of `remote.Remote`."""

import os
import shutil
import tempfile
from typing import BinaryIO

from tfasr.storage.paths import PARTIAL_PREFIX


class Local:
    """A local file or folder."""

    def __init__(self, path: str) -> None:
        self.path = path

    def kind(self) -> str | None:
        """Which of "folder" and "file" is there, if either."""
        if os.path.isdir(self.path):
            return "folder"
        return "file" if os.path.exists(self.path) else None

    def list_dir(self) -> list[str]:
        return os.listdir(self.path)

    def make_dirs(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path)
        elif os.path.lexists(self.path):
            os.remove(self.path)

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def scratch(self) -> str:
        """A new hidden folder beside the path, since only a rename within one file system is atomic."""
        if self._is_device():
            return tempfile.mkdtemp(prefix="tfasr-")
        folder = os.path.dirname(os.path.realpath(self.path))
        if not os.path.exists(folder):
            os.makedirs(folder, exist_ok=True)
        return tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=folder)

    def replace_with(self, source: str) -> None:
        """Renames `source`, which lies in a `scratch` folder, to the path."""
        if self._is_device():
            with open(source, "rb") as finished, open(self.path, "wb") as device:
                shutil.copyfileobj(finished, device)
            return
        target = os.path.realpath(self.path)
        _flush(source)
        for folder, _, names in os.walk(source):
            for name in (*names, "."):
                _flush(os.path.join(folder, name))
        if os.path.isdir(source) and os.path.isdir(target):
            # No portable call swaps two folders, so the old one steps aside into the scratch folder first.
            try:
                os.rename(target, source + ".old")
                os.rename(source, target)
            finally:
                if not os.path.exists(target):
                    os.rename(source + ".old", target)
        else:
            os.replace(source, target)
        _flush(os.path.dirname(target))

    def _is_device(self) -> bool:
        """Whether this is a pipe or the like of /dev/null, which is written to and never replaced."""
        return self.kind() == "file" and not os.path.isfile(self.path)


def _flush(path: str) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
