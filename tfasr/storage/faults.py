"""Which failures are worth another attempt, and what to tell the user about the rest."""

import contextlib
from collections.abc import Iterator

from tfasr.errors import StorageError


def may_pass(error: BaseException) -> bool:
    return not isinstance(error, FileNotFoundError | PermissionError | ValueError)


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns any failure inside into one sentence about `path`."""
    try:
        yield
    except Exception as error:
        raise StorageError(f"Cannot {action} {path}: {getattr(error, 'strerror', None) or error}.") from error
