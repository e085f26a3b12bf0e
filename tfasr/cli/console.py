"""Standard error: logs and progress bars."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yields the items under a bar, which is drawn only on a terminal."""
    return track(items, description, total=total, console=console, transient=True, disable=not console.is_terminal)


class _ConsoleHandler(logging.Handler):
    """Prints through the console, so that lines land above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(_PREFIXES.get(record.levelno, "") + record.getMessage())


def show_logs() -> None:
    logger = logging.getLogger("tfasr")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [_ConsoleHandler(logging.INFO)]
