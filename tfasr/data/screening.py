"""Finding the clips that cannot be used. None is dropped without being named and counted."""

import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tfasr import audio, storage
from tfasr.corpora import Manifest, Utterance
from tfasr.errors import AudioError, ConfigError, DataError, StorageError
from tfasr.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

# Beyond this many rows, opening every file would hold up the start; faults then show when a clip is read.
MOST_PROBED_ROWS = 100_000
MOST_NAMED_IN_WARNINGS = 20
# Attention's memory grows with the square of a clip's length. Only a larger `max_duration` raises this limit.
MAX_VALIDATION_SECONDS = 120.0
# Fast speech has 25 characters a second. A transcript far beyond that would exhaust memory in the loss.
_MAX_CHARACTERS_PER_SECOND, _SPARE_CHARACTERS = 100, 1000
_REFUSED_UNKNOWN_SHARE, _WARNED_UNKNOWN_SHARE = 0.5, 0.001
_SPELLING_SAMPLE_ROWS = 20_000


class Dropped:
    """The clips left out so far. `reasons` maps "unreadable", "overlong" and "unalignable" to their ids."""

    def __init__(self, on_bad_clip: str) -> None:
        if on_bad_clip not in ("skip", "error"):
            raise ConfigError(f"on_bad_clip must be 'skip' or 'error', not {on_bad_clip!r}.")
        self.fatal = on_bad_clip == "error"
        self.reasons: dict[str, list[str]] = {}
        self._seen: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def add(self, utterance: Utterance, reason: str, message: str) -> None:
        if self.fatal:
            raise DataError(f"{message} To leave such clips out, set on_bad_clip to 'skip'.")
        with self._lock:
            if (utterance.where, utterance.id) not in self._seen:
                self._seen.add((utterance.where, utterance.id))
                ids = self.reasons.setdefault(reason, [])
                ids.append(utterance.id)
                level = logging.WARNING if len(ids) <= MOST_NAMED_IN_WARNINGS else logging.DEBUG
                logger.log(level, "Skipping %s clip %d, %s: %s", reason, len(ids), utterance.id, message)

    def summary(self) -> str:
        return ", ".join(f"{len(ids)} {reason}" for reason, ids in self.reasons.items())


def screen(
    manifest: Manifest,
    dropped: Dropped,
    *,
    max_duration: float | None,
    model_seconds: float | None,
    can_align: Callable[[Utterance, float], bool] | None,
) -> tuple[list[Utterance], np.ndarray]:
    """Returns the usable clips and their durations, and adds the others to `dropped`."""
    small = len(manifest) <= MOST_PROBED_ROWS
    file_seconds = functools.lru_cache(256)(lambda path: audio.info(path).duration)
    kept, durations = [], []
    for utterance in manifest:
        seconds = utterance.duration
        try:
            if seconds is None or (small and not (storage.is_remote(utterance.audio_filepath) or utterance.is_packed)):
                source = utterance._recording()
                whole = file_seconds(source) if isinstance(source, str) else audio.info(source).duration
                rest = max(whole - (utterance.offset or 0), 0)
                seconds = rest if utterance.offset is None or seconds is None else seconds
        except AudioError as error:
            if isinstance(fault := utterance.fault(error), StorageError):
                raise fault from error
            dropped.add(utterance, "unreadable", str(fault))
            continue
        if model_seconds is not None and seconds > model_seconds:
            problem = f"lasts {seconds:.1f} s, and the model takes at most {model_seconds:g} s. Split it."
            dropped.add(utterance, "overlong", f"{utterance.where}: {utterance.audio_filepath} {problem}")
        elif max_duration is not None and seconds > max_duration:
            problem = f"lasts {seconds:.1f} s, and the limit is {max_duration:g} s. Split it, or raise max_duration."
            dropped.add(utterance, "overlong", f"{utterance.where}: {utterance.audio_filepath} {problem}")
        elif len(utterance.text) > _MAX_CHARACTERS_PER_SECOND * seconds + _SPARE_CHARACTERS:
            problem = f"lasts {seconds:.2f} s, far too short for a transcript of {len(utterance.text):,} characters."
            dropped.add(utterance, "unalignable", f"{utterance.where}: {utterance.audio_filepath} {problem}")
        elif can_align and small and not can_align(utterance, seconds):
            problem = f"{utterance.audio_filepath} lasts {seconds:.2f} s, too short for the tokens of its text."
            dropped.add(utterance, "unalignable", f"{utterance.where}: {problem}")
        else:
            kept.append(utterance)
            durations.append(seconds)
    _report(manifest, kept, dropped)
    return kept, np.array(durations)


def check_spelling(utterances: Sequence[Utterance], tokenizer: Tokenizer, source: str) -> None:
    """Refuses transcripts that the tokenizer mostly cannot spell, and warns of a smaller share."""
    rows = np.random.default_rng(0).permutation(len(utterances))[:_SPELLING_SAMPLE_ROWS].tolist()
    words = Counter(word for row in sorted(rows) for word in tokenizer.normalize(utterances[row].text).split())
    # Whole words come first, since a vocabulary of words has no single letters.
    misspelled = [word for word in words if tokenizer.unknown_id in tokenizer.encode(word)]
    counts = Counter("".join(word * words[word] for word in misspelled))
    unknown = [
        character for character, _ in counts.most_common() if tokenizer.unknown_id in tokenizer.encode(character)
    ]
    total = sum(len(word) * count for word, count in words.items())
    share = sum(counts[character] for character in unknown) / max(total, 1)
    message = (
        f"The tokenizer cannot spell {share:.1%} of the characters in {source}, such as {''.join(unknown[:20])!r}, so "
        "the model would learn to write ⁇ for them. Normalize the transcripts, or train a tokenizer on them: in a "
        "recipe, add a `tokenizer` section, with `extend: true` to keep a pretrained model's tokens."
    )
    if share > _REFUSED_UNKNOWN_SHARE:
        raise DataError(message)
    if share > _WARNED_UNKNOWN_SHARE:
        logger.warning("%s", message)


def _report(manifest: Manifest, kept: Sequence[Utterance], dropped: Dropped) -> None:
    if not kept:
        raise DataError(f"{manifest.source} has no usable clip: {dropped.summary() or 'it is empty'}.")
    if dropped.reasons:
        logger.warning("Left out of %s, which has %d clips: %s.", manifest.source, len(manifest), dropped.summary())
