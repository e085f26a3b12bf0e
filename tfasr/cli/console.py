"""Standard error: logs and progress bars."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """Yields the items under a bar, which is drawn only on a terminal."""
    return track(items, description, total=total, console=console, transient=True, disable=not console.is_terminal)
