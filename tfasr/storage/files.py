"""Reading, writing and listing, alike for local paths and URLs."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from tfasr.errors import StorageError
from tfasr.storage import folders
from tfasr.storage.faults import explained
from tfasr.storage.local import Local
from tfasr.storage.paths import PARTIAL_PREFIX, PathLike, absolute, as_string, is_remote, name

if TYPE_CHECKING:
    from tfasr.storage.remote import Remote


@contextlib.contextmanager
def _reach(action: str, path: PathLike) -> Iterator["Local | Remote"]:
    path = as_string(path)
    if not path:
        raise StorageError(f"Cannot {action} an empty path. Name a file or folder.")
    with explained(action, path):
        if is_remote(path):
            # fsspec is slow to import, and most commands never need it.
            from tfasr.storage.remote import Remote

            remote = Remote(path)
            with remote.naming_missing_bucket():
                yield remote
        else:
            yield Local(path)


def exists(path: PathLike) -> bool:
    """Whether there is a file or folder. A store that does not answer is an error, not a no."""
    with _reach("reach", path) as place:
        return place.kind() is not None


def is_dir(path: PathLike) -> bool:
    with _reach("reach", path) as place:
        return place.kind() == "folder"


def intact(folder: PathLike) -> str:
    """Where a SavedModel is whole: in `folder`, or in a hidden copy if a remote replacement is unfinished."""
    with _reach("reach", folder) as place:
        return place.path if isinstance(place, Local) else folders.intact(place).url


def list_dir(path: PathLike) -> list[str]:
    """The sorted names in a folder. On an object store, a folder with no files does not exist."""
    with _reach("list", path) as place:
        return sorted(each for each in place.list_dir() if not each.startswith(PARTIAL_PREFIX))


def make_dirs(path: PathLike) -> None:
    """Makes a folder and its parents, but never a bucket."""
    with _reach("create", path) as place:
        place.make_dirs()


def remove(path: PathLike) -> None:
    """Removes a file or a whole folder, if it is there."""
    with _reach("remove", path) as place:
        place.remove()


@contextlib.contextmanager
def open_read(path: PathLike) -> Iterator[BinaryIO]:
    """A seekable binary file. A large remote one is fetched piece by piece."""
    with _reach("read", path) as place:
        file = place.open()
    with file:
        yield file


def read_bytes(path: PathLike) -> bytes:
    with _reach("read", path) as place:
        return place.read()


def write_bytes(path: PathLike, data: bytes) -> None:
    """Writes the whole file or leaves the old one, and makes its parents."""
    with staged(path) as temporary, open(temporary, "wb") as file:
        file.write(data)


def write_text(path: PathLike, text: str) -> None:
    """`write_bytes` in UTF-8."""
    with explained("write", as_string(path)):
        data = text.encode()
    write_bytes(path, data)


@contextlib.contextmanager
def local_copy(path: PathLike) -> Iterator[str]:
    """The local path of a file or folder: itself, or a download that lasts as long as the block."""
    with contextlib.ExitStack() as stack:
        with _reach("read", path) as place:
            if isinstance(place, Local):
                copy = place.path
                os.stat(copy)
            else:
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tfasr-"))
                copy = os.path.join(scratch, name(path) or "download")
                place.download(copy)
        yield copy


@contextlib.contextmanager
def staged(path: PathLike) -> Iterator[str]:
    """A local path, not yet existing, whose file or folder takes the place of `path` when the block succeeds.

    A folder replaces everything in the old folder. The caller checks first that the old one is its own to replace.
    A file never replaces a folder, nor a folder a file.
    """
    with _reach("write", path) as place:
        scratch = place.scratch()
    try:
        temporary = os.path.join(scratch, name(absolute(path)))
        try:
            yield temporary
        except OSError as error:
            if isinstance(error, StorageError) or not error.errno:
                raise
            with explained("write", as_string(path)):  # a full disk, most often
                raise
        with _reach("write", path) as place:
            if not os.path.exists(temporary):
                raise StorageError("nothing was written")
            if (old := place.kind()) not in (None, Local(temporary).kind()):
                raise StorageError(f"a {old} of that name is in the way")
            place.replace_with(temporary)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
