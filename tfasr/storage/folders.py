"""Replacing a remote folder, which no store does in one step, so that a whole version exists at every moment.

The new files go to a hidden folder inside it, and the old ones are copied to another, before anything is touched.
Each of the three is whole exactly while it holds `MARKER`, which is removed first and written last.
"""

import contextlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tfasr.storage.paths import PARTIAL_PREFIX

if TYPE_CHECKING:
    from tfasr.storage.remote import Remote

logger = logging.getLogger(__name__)

MARKER = "saved_model.pb"  # what loaders look for
# Fixed names, so that another process finds them after a kill.
_OLD, _NEW = f"{PARTIAL_PREFIX}old", f"{PARTIAL_PREFIX}new"


def intact(folder: "Remote") -> "Remote":
    """The folder, or the hidden copy that stands in for it while a replacement is unfinished."""
    return next((each for each in (folder, folder / _OLD, folder / _NEW) if (each / MARKER).kind()), folder)


def replace(folder: "Remote", source: Path) -> None:
    """Makes `folder` hold the files of the local folder `source`."""
    old, new = folder / _OLD, folder / _NEW
    if (whole := intact(folder)) is not folder:  # before the only whole version is written over
        _copy(whole, folder)
    names = [file.relative_to(source).as_posix() for file in source.rglob("*") if file.is_file()]
    try:
        _fill(new, names, lambda name: (new / name).upload(str(source / name)))
        _copy(folder, old)
    except BaseException:
        _discard(old, new)
        raise
    try:
        _copy(new, folder)
    except BaseException:
        try:
            _copy(old, folder)
        except Exception:
            logger.warning("%s may be incomplete. Its old files are in %s. Write it again.", folder.url, old.url)
        else:
            _discard(old, new)
        raise
    _discard(old, new)


def _copy(source: "Remote", target: "Remote") -> None:
    _fill(target, source.files(), lambda name: (target / name).copy_from(source / name))


def _fill(folder: "Remote", names: Collection[str], write: Callable[[str], None]) -> None:
    for name in folder.files():
        if name == MARKER or name not in names:
            (folder / name).remove_file()
    for name in sorted(names, key=lambda name: (name == MARKER, name)):
        write(name)


def _discard(*folders: "Remote") -> None:
    with contextlib.suppress(Exception):  # leftovers are hidden, and the next replacement removes them
        for folder in folders:
            folder.remove()
