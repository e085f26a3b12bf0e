"""Which failures are worth another attempt, and what to tell the user about the rest."""

import contextlib
import errno
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfasr.errors import StorageError
from tfasr.storage.paths import CLOUDS

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # seconds before each further attempt
RETRY_SECONDS = 20.0  # no attempt starts later than this after the first failure, since clients retry inside too

# Clients' exceptions go by name here, because the clients are optional and slow to import.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "DefaultCredentialsError"}
_DENIED = {"PermissionError", "PermissionDeniedError", "UnauthenticatedError", "RefreshError"}
_LASTING = {"ValueError", "TypeError", "KeyError", "NotImplementedError", "ParamValidationError", "UnimplementedError"}
_LASTING_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.EFBIG}
_PLAIN_REASONS: dict[type, str] = {
    FileNotFoundError: "there is no such file or folder",
    IsADirectoryError: "it is a folder, not a file",
    NotADirectoryError: "part of that path is a file, not a folder",
    FileExistsError: "a file of that name is in the way",
}
_CREDENTIALS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gcs": "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_any(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for cause in _causes(error) for kind in type(cause).__mro__)


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, gcsfs or botocore."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        for status in (vars(cause).get("status"), vars(cause).get("code"), boto):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return 403 if str(error).startswith("Forbidden") else None  # all that gcsfs keeps of a 403


def is_missing(error: BaseException) -> bool:
    """Whether the store said that nothing is there. fsspec's HTTP wraps every failure as a missing file."""
    if not isinstance(error, FileNotFoundError):
        return False
    return _status(error) == 404 or all(isinstance(each, FileNotFoundError | KeyError) for each in _causes(error))


def is_absent(error: StorageError) -> bool:
    """Whether the storage works and has no file at that path. A missing bucket is a failure of the storage."""
    cause = error.__cause__
    return cause is not None and (is_missing(cause) or isinstance(cause, IsADirectoryError | NotADirectoryError))


def _may_pass(error: BaseException) -> bool:
    if status := _status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, FileNotFoundError):
        return not is_missing(error) and not _is_any(error, _LASTING)
    lasting = isinstance(error, tuple(_PLAIN_REASONS)) or getattr(error, "errno", None) in _LASTING_ERRNOS
    return not lasting and not _is_any(error, _NO_CREDENTIALS | _DENIED | _LASTING)


def retried(request: Callable[[], Result], url: str) -> Result:
    """Makes a request that is safe to repeat, and again after each passing fault, within the bounds above."""
    deadline = math.inf
    for pause in RETRY_PAUSES:
        try:
            return request()
        except Exception as error:
            deadline = min(deadline, time.monotonic() + RETRY_SECONDS)
            if not _may_pass(error) or time.monotonic() > deadline:
                raise
            logger.debug("Trying %s again after: %s", url, error)
        time.sleep(pause)
    return request()


def _reason(error: BaseException, path: str) -> str:
    fix = _CREDENTIALS.get(CLOUDS.get(path.partition("://")[0], ""))
    if fix and _is_any(error, _NO_CREDENTIALS):
        return f"no credentials were found; {fix}"
    if fix and (_status(error) in (401, 403) or _is_any(error, _DENIED)):
        return f"access was denied, so the credentials are missing, wrong or not allowed there; {fix}"
    if isinstance(error, FileNotFoundError) and not is_missing(error):
        error = error.__cause__ or error
    detail = _PLAIN_REASONS.get(type(error)) or getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(str(detail).split()).rstrip(".")[:300]


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    """Turns any failure inside into one sentence about `path`."""
    try:
        yield
    except Exception as error:
        raise StorageError(f"Cannot {action} {path}: {_reason(error, path)}.") from error
