"""How slow work shows its progress: a function that wraps the items, given a description and their count."""

from collections.abc import Callable, Iterable
from typing import Any

Progress = Callable[[Iterable[Any], str, int | None], Iterable[Any]]


def no_progress(items: Iterable[Any], description: str, total: int | None) -> Iterable[Any]:
    return items
