"""Cutting a long recording or a live stream, where nobody speaks, into windows that a model can take."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfasr.inference.transcript import UNSPACED, Word
from tfasr.inference.voice import FRAME, FRAME_SECONDS, INAUDIBLE, VoiceDetector, is_silent

# Lengths in frames of 20 ms.
_PAUSE = 40  # always ends a window
_TURN_PAUSE, _PHRASE = 25, 250  # ends a window that holds a phrase, since the next may be another speaker's
_SHORT_PAUSE = 15  # ends a window if the level changes across it, or if a live utterance has grown long
_MARGIN = 15  # what is kept of a pause on either side
_GAP = 10  # between two words
_OVERLAP = 100  # heard by both windows on either side of a cut that found no gap
_LEVEL_CONTEXT = 100  # over which the levels before and after a pause are compared
_LONG_UTTERANCE = 500
_SHORT_WORD, _FEW_WORDS = 15, 40
_PIECE = 200  # is taken in at a time
_LIVE_STEP = 5  # a live stream is looked at only at these steps, so the sizes of its pieces do not matter

_POSSIBLE_VOICE, _LIKELY_VOICE, _CERTAIN_VOICE = 0.25, 0.8, 0.98  # beeps in noise can reach 0.94
# In decibels.
_ABOVE_FLOOR, _BELOW_PEAK = 10.0, 25.0  # by loudness, a pause is near the noise floor and far below the speech
_LEVEL_CHANGE = 10.0

_SAME_WORD_SECONDS = 0.3


class Phrase(NamedTuple):
    """The voice between two pauses."""

    start: float
    end: float
    is_clear: bool  # surely speech, and long enough to hold words


class Window(NamedTuple):
    start: float
    end: float
    samples: np.ndarray  # empty where there is only silence
    phrases: tuple[Phrase, ...] = ()  # known only in a recording that was cut


def cut_windows(blocks: Iterable[np.ndarray], rate: int, max_seconds: float, *, overlap: bool) -> Iterator[Window]:
    """One window for a recording of up to `max_seconds`, and for a longer one, windows that cover it."""
    blocks, limit = iter(blocks), round(max_seconds * rate)
    head = read_more_than(blocks, limit)
    if len(head) <= limit:
        yield _window(head, 0, rate)
        return
    cutter = Cutter(rate, max_seconds, overlap=overlap)
    for block in itertools.chain([head], blocks):
        yield from cutter.add(block)
    yield from cutter.add(head[:0], last=True)


def find_pauses(blocks: Iterable[np.ndarray], rate: int) -> list[tuple[float, float]]:
    """The start and end of every gap between words in a recording, in seconds."""
    detector, empty = VoiceDetector(rate), np.zeros(0, np.float32)
    frames = np.concatenate([*map(detector.add, blocks), detector.add(empty, last=True)])
    if not len(frames):
        return []
    speech = frames["voice"] >= _POSSIBLE_VOICE
    if frames["voice"].max() < _CERTAIN_VOICE:
        speech |= ~_quiet(frames["level"])
    frame_seconds = round(FRAME_SECONDS * rate) / rate
    return [
        (first * frame_seconds, last * frame_seconds) for first, last in _runs(~speech) if last - first >= _GAP // 2
    ]


def _runs(flags: np.ndarray) -> list[list[int]]:
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()


def read_more_than(blocks: Iterator[np.ndarray], samples: int) -> np.ndarray:
    """The next blocks, joined, until they hold more than that many samples or run out."""
    taken, count = [], 0
    while count <= samples and (block := next(blocks, None)) is not None:
        taken.append(block)
        count += len(block)
    return taken[0] if len(taken) == 1 else np.concatenate([np.zeros(0, np.float32), *taken])


def _window(samples: np.ndarray, start: int, rate: int, *, silent: bool = False) -> Window:
    heard = samples[: 0 if silent or is_silent(samples, rate) else None]
    return Window(start / rate, (start + len(samples)) / rate, heard.copy())


class _Cut(NamedTuple):
    end: int  # of this window, in frames
    resume: int  # where the next one starts
    silent: bool = False


class Cutter:
    """Cuts audio that arrives in pieces.

    It looks `max_seconds` ahead for the best cut. With `live_pause` it cuts as soon as a pause has lasted that many
    seconds. Until it has heard a clear voice it goes by loudness too, so that a recording of sounds that the
    detector does not know still reaches the model.
    """

    def __init__(
        self, rate: int, max_seconds: float, *, overlap: bool = False, live_pause: float | None = None
    ) -> None:
        self._rate, self._hop = rate, round(FRAME_SECONDS * rate)
        self._limit = round(max_seconds * rate) // self._hop
        self._overlap, self._live = overlap, live_pause is not None
        self._pause = _PAUSE if live_pause is None else live_pause / FRAME_SECONDS
        self._detector = VoiceDetector(rate)
        self._samples, self._frames = np.zeros(0, np.float32), np.zeros(0, FRAME)  # not yet in a window
        self._start = 0  # the position of those samples
        self._seen = 0  # how many of those frames the last decision looked at
        self._heard_voice = False

    @property
    def seconds(self) -> float:
        return (self._start + len(self._samples)) / self._rate

    def add(self, samples: np.ndarray, *, last: bool = False) -> Iterator[Window]:
        """The windows that these samples complete."""
        size = _PIECE * self._hop
        for first in range(0, len(samples) or 1, size):
            piece, ends = samples[first : first + size], last and first + size >= len(samples)
            self._samples = np.concatenate([self._samples, piece])
            self._frames = np.concatenate([self._frames, self._detector.add(piece, last=ends)])
            while (ahead := self._seen + _LIVE_STEP if self._live else self._limit) <= len(self._frames):
                self._seen = ahead
                while self._seen and (cut := self._next_cut(self._frames[: self._seen], ended=False)):
                    yield self._take(cut)
                    if not self._live:
                        break
        if last:
            while len(self._frames) and (cut := self._next_cut(self._frames, ended=True)):
                yield self._take(cut)
            silent = not (len(self._frames) and self._speech(self._frames).any()) or self._is_blip(self._frames)
            yield _window(self._samples, self._start, self._rate, silent=silent)._replace(
                phrases=self._phrases(self._frames)
            )
            self._start, self._samples, self._seen = self._start + len(self._samples), self._samples[:0], 0

    def unfinished(self) -> Window | None:
        """The live utterance in progress, if anything has been said in it."""
        if self._seen and self._speech(self._frames[: self._seen]).any():
            return _window(self._samples[: self._limit * self._hop], self._start, self._rate)
        return None

    def _take(self, cut: _Cut) -> Window:
        silent = cut.silent or self._is_blip(self._frames[: cut.end])
        window = _window(self._samples[: cut.end * self._hop], self._start, self._rate, silent=silent)
        window = window._replace(phrases=self._phrases(self._frames[: cut.end]))
        self._samples, self._frames = self._samples[cut.resume * self._hop :], self._frames[cut.resume :]
        self._start, self._seen = self._start + cut.resume * self._hop, max(self._seen - cut.resume, 0)
        return window

    def _speech(self, frames: np.ndarray) -> np.ndarray:
        self._heard_voice = self._heard_voice or frames["voice"].max() >= _CERTAIN_VOICE
        voice = frames["voice"] >= _POSSIBLE_VOICE
        return voice if self._heard_voice else voice | ~_quiet(frames["level"])

    def _phrases(self, frames: np.ndarray) -> tuple[Phrase, ...]:
        voice = frames["voice"]
        pauses = [pause for pause in _runs(voice < _POSSIBLE_VOICE) if pause[1] - pause[0] >= _GAP]
        edges = np.reshape([0, *itertools.chain(*pauses), len(voice)], (-1, 2)).tolist()
        phrases = []
        for first, last in (span for span in edges if span[0] < span[1]):
            start, end = ((self._start + frame * self._hop) / self._rate for frame in (first, last))
            phrases.append(Phrase(start, end, bool((voice[first:last] >= _CERTAIN_VOICE).sum() >= _FEW_WORDS)))
        return tuple(phrases)

    def _is_blip(self, frames: np.ndarray) -> bool:
        """Whether all of a window's voice is a moment of doubt in noise, which a model would make into a word."""
        voice = frames["voice"]
        return self._heard_voice and bool(
            voice.max() < _LIKELY_VOICE and (voice >= _POSSIBLE_VOICE).sum() < _SHORT_WORD
        )

    def _next_cut(self, frames: np.ndarray, *, ended: bool) -> _Cut | None:
        """At the first clear pause, or else at the best place. None if these frames may stay in one window."""
        speech, levels, longest = self._speech(frames), frames["level"], self._limit * 3 // 4
        pauses = _runs(~speech)
        for first, last in pauses:
            if not first:
                if last > 2 * _MARGIN:
                    return _Cut(last - _MARGIN, last - _MARGIN, silent=True)
            elif first <= longest and self._ends_window(levels, first, last):
                return _cut_in(first, last, len(frames))
        if len(frames) <= longest:
            return None
        inner = [(first, last) for first, last in pauses if self._limit // 4 <= first <= longest]
        first, last = max(inner, key=lambda pause: pause[1] - pause[0], default=(0, 0))
        if last - first >= _GAP // 2:
            return _cut_in(first, last, len(frames))
        power = np.convolve(10 ** (levels / 10), np.ones(_GAP), "same")
        cut = self._limit // 4 + int(power[self._limit // 4 : self._limit // 2].argmin())
        in_gap = _quiet(levels)[cut - _GAP // 2 : cut + _GAP // 2].all()
        shared = min(_OVERLAP, self._limit // 8) if self._overlap and not in_gap else 0
        return _Cut(cut + shared, cut - shared)

    def _ends_window(self, levels: np.ndarray, first: int, last: int) -> bool:
        if not self._heard_voice and levels[:first].max() < levels.max() - _BELOW_PEAK:
            return False  # a breath alone in a window would be made into a word
        if last - first >= self._pause or (not self._live and last - first >= _TURN_PAUSE and first >= _PHRASE):
            return True
        if last - first < _SHORT_PAUSE:
            return False
        if self._live and first >= _LONG_UTTERANCE:
            return True
        # A model normalizes a window as a whole, and then misses the quieter of two talkers.
        before, after = levels[max(first - _LEVEL_CONTEXT, 0) : first], levels[last : last + _LEVEL_CONTEXT]
        return len(after) >= _LEVEL_CONTEXT // 2 and abs(before.max() - after.max()) > _LEVEL_CHANGE


def _cut_in(first: int, last: int, frames: int) -> _Cut:
    """A cut in a pause, which may go on beyond the last frame."""
    cut = min(first + _MARGIN, last if last == frames else (first + last) // 2)
    return _Cut(cut, cut)


def _quiet(levels: np.ndarray) -> np.ndarray:
    return levels < max(min(np.percentile(levels, 5) + _ABOVE_FLOOR, levels.max() - _BELOW_PEAK), INAUDIBLE)


def append_words(words: list[Word], new: Sequence[Word], start: float, previous_end: float) -> None:
    """Adds the words of a window that begins at `start`. What both windows heard is kept once."""
    if start < previous_end:
        shared = []
        while words and words[-1].end > start:
            shared.append(words.pop())
        kept, new = _seam(shared[::-1], new, start, previous_end)
        words += kept
    if words and new:
        first, before = new[0], words[-1]
        attached = bool(UNSPACED.match(before.text) and UNSPACED.match(first.text))
        words[-1] = dataclasses.replace(before, end=max(min(before.end, first.start), before.start))
        new = [dataclasses.replace(first, start=max(first.start, words[-1].end), attached=attached), *new[1:]]
    words += new


def _seam(old: Sequence[Word], new: Sequence[Word], start: float, end: float) -> tuple[Sequence[Word], Sequence[Word]]:
    """Passes from one window's words to the next's at a word they agree on, as far from both edges as can be."""
    cut = (start + end) / 2
    for index, word in sorted(enumerate(old), key=lambda pair: abs(_middle(pair[1]) - cut)):
        distances = [abs(_middle(other) - _middle(word)) for other in new]
        twin = int(np.argmin(distances)) if new else None
        inside = abs(_middle(word) - cut) < (end - start) * 0.4
        if inside and twin is not None and new[twin].text == word.text and distances[twin] < _SAME_WORD_SECONDS:
            return old[: index + 1], new[twin + 1 :]
    kept = [word for word in old if _middle(word) < cut]
    seam = max([(start + cut) / 2, *(word.end for word in kept)])
    return kept, [word for word in new if _middle(word) > seam]


def _middle(word: Word) -> float:
    return (word.start + word.end) / 2
