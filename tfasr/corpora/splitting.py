"""Dividing a corpus into train, dev and test sets that share no speaker."""

import logging
from collections import Counter

import numpy as np

from tfasr.corpora.manifest import Manifest
from tfasr.corpora.utterance import Utterance
from tfasr.errors import ConfigError, DataError, suggest

logger = logging.getLogger(__name__)


def split_corpus(
    manifest: Manifest, *, by: str | None = None, dev: float = 0.1, test: float = 0.1, seed: int = 0
) -> dict[str, Manifest]:
    """Puts all clips with one value of the field `by` in one set. `dev` and `test` are shares of the audio."""
    if not (dev > 0 and test > 0 and dev + test < 1):
        raise ConfigError(f"--dev and --test are shares above 0 that leave some for training, not {dev} and {test}.")
    if by is None:
        by = "speaker" if any(row.speaker for row in manifest) else "recording"
        if by == "recording":
            logger.warning("%s names no speakers, so it is split by recording. A voice may be shared.", manifest.source)
    groups = [_group_of(row, by) for row in manifest]
    has_durations = all(row.duration for row in manifest)
    sizes: dict[str, float] = dict.fromkeys(sorted(groups), 0.0)
    for group, row in zip(groups, manifest, strict=True):
        sizes[group] += (row.duration or 0) if has_durations else 1
    if len(sizes) < 3:
        raise DataError(
            f"Three sets need three values of '{by}', and {manifest.source} has {len(sizes)}. "
            "Add more, or split clip by clip with --by id, which flatters the scores."
        )
    total, names = sum(sizes.values()), list(sizes)
    free = {names[index]: sizes[names[index]] for index in np.random.default_rng(seed).permutation(len(names))}
    set_of = dict.fromkeys(_take(free, test * total, leave=2), "test")
    set_of |= dict.fromkeys(_take(free, dev * total, leave=1), "dev")
    sets: dict[str, list[Utterance]] = {"train": [], "dev": [], "test": []}
    for group, row in zip(groups, manifest, strict=True):
        sets[set_of.get(group, "train")].append(row)
    counts = Counter(set_of.get(group, "train") for group in sizes)
    logger.info("Values of '%s': %s.", by, ", ".join(f"{counts[name]} in {name}" for name in sets))
    return {name: Manifest(rows) for name, rows in sets.items()}


def _group_of(row: Utterance, by: str) -> str:
    recording = row.id if row.is_packed else row.audio_filepath
    fields = {"recording": recording, **row.extra, "id": row.id, "speaker": row.speaker}
    if by not in fields:
        raise DataError(f"{row.where} has no '{by}'. {suggest(by, fields)}")
    if not (value := "" if fields[by] is None else str(fields[by]).strip()):
        raise DataError(f"{row.where} has no '{by}'. Fill it in, or split with --by recording.")
    return value.casefold()


def _take(free: dict[str, float], wanted: float, *, leave: int) -> list[str]:
    """Removes and returns groups, at least one, for as long as that brings their size closer to `wanted`."""
    taken = []
    for group, size in list(free.items()):
        if size < 2 * wanted and len(free) > leave:
            taken.append(group)
            wanted -= free.pop(group)
    if not taken:
        taken.append(min(free, key=free.__getitem__))
        del free[taken[0]]
    return taken
