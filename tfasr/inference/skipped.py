"""Speech that a model left out of a window. Whisper often ends its text where the speaker changes."""

import itertools
from collections.abc import Sequence

from tfasr.inference.transcript import Word
from tfasr.inference.windows import Window


def split_at_skipped(window: Window, words: Sequence[Word], rate: int) -> list[Window]:
    """The parts to transcribe in the window's place, so that what was skipped stands alone. Empty if nothing was."""
    middles = [(word.start + word.end) / 2 for word in words]
    skipped = [
        phrase.is_clear and not any(phrase.start <= middle < phrase.end for middle in middles)
        for phrase in window.phrases
    ]
    changes = [index for index in range(1, len(skipped)) if skipped[index] != skipped[index - 1]]
    if not changes:
        return []
    cuts = [(window.phrases[index - 1].end + window.phrases[index].start) / 2 for index in changes]
    parts = []
    for start, end in itertools.pairwise([window.start, *cuts, window.end]):
        samples = window.samples[round((start - window.start) * rate) : round((end - window.start) * rate)]
        parts.append(Window(start, end, samples, tuple(one for one in window.phrases if start <= one.start < end)))
    return parts
