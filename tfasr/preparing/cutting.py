"""Training clips from a long recording and a transcript that may lack lines, or have wrong ones.

The recording is transcribed and divided at its pauses into phrases. Those whose text and speech agree are joined into
clips. Each clip is then transcribed alone and compared again, which also catches a cut in the wrong place.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import regex

from tfasr import audio, storage
from tfasr.corpora import Utterance
from tfasr.errors import ConfigError, DataError
from tfasr.inference import Recognizer, Word
from tfasr.inference.subtitles import has_full_stop
from tfasr.inference.transcript import split_words
from tfasr.inference.windows import find_pauses
from tfasr.preparing.agreement import Stretch, compare, letters
from tfasr.text import normalize

# Where these take out words that were spoken after all, their phrase disagrees and is dropped.
_NOTE = regex.compile(r"\[[^][]*]|\([^\s()]+( [^\s()]+){0,2}\)|[♪♫]|>>")  # "[applause]", "(laughs)"
_TIME, _NAME = r"\d+(:\d\d){1,2}([.,]\d+)?(\s+|$)", r"[^\s:：\p{Ll}][^\s:：]{0,15}"
_LINE_HEAD = regex.compile(rf"^\s*({_TIME}|[-–—]\s+)*({_NAME}( {_NAME}){{0,2}}( *:(\s|$)|：))?")  # "0:12 Anna Roe:"
_UNHEARD_WORDS = 2  # a model may miss so few written words, and then nobody knows on which side of a pause they are
# In seconds.
_MARGIN = 0.25  # what a clip keeps of a pause
_EARLY_START = 0.04  # how far before a pause a model may time the word that follows it
_LONG_PAUSE = 1.5  # always ends a clip
_LONG_ENOUGH = 5.0  # from here on, the end of a line or sentence ends a clip


class Cuts(NamedTuple):
    clips: list[Utterance]
    dropped: list[Utterance]  # with the `reason`, and what was `heard`
    duration: float


class _Written(NamedTuple):
    text: str  # with the space before it, and the punctuation after it
    ends_line: bool


@dataclasses.dataclass
class _Phrase:
    start: float
    end: float
    stretches: list[Stretch]

    @property
    def agrees(self) -> bool:
        return all(stretch.agrees for stretch in self.stretches)

    def span(self, side: str) -> slice:
        return slice(getattr(self.stretches[0], side).start, getattr(self.stretches[-1], side).stop)


def cut_recording(
    recognizer: Recognizer,
    path: str,
    lines: Sequence[str],
    *,
    max_seconds: float = 20.0,
    tolerance: int = 3,
    channel: int | None = None,
) -> Cuts:
    """Cuts the recording into clips of at most `max_seconds`, whose texts are as the `lines` write them."""
    if not recognizer.has_word_times:
        raise ConfigError("Cutting needs word times, which a model with its own recognize() does not give.")
    if not (written := _written_words(lines)):
        raise DataError("The transcript holds no spoken words. Notes in brackets, times and speakers do not count.")
    transcript = recognizer.transcribe(path, channel=channel)
    heard, rate = [word for word in transcript.words if letters(word.text)], recognizer.model.sample_rate
    pauses = find_pauses(audio.read_blocks(path, sample_rate=rate, channel=channel), rate)
    edges = _edges(pauses, heard, transcript.duration)
    line_starts = np.array([1, *(word.ends_line for word in written)], float)
    breaks = line_starts, np.array([index in edges for index in range(len(heard) + 1)], float)
    stretches = compare([word.text for word in written], [word.text for word in heard], tolerance, breaks)

    source, cuts = Utterance("", storage.absolute(path), "", channel=channel), Cuts([], [], transcript.duration)
    name, candidates = PurePosixPath(storage.name(path)).stem, []
    for clip in _joined(list(_phrases(stretches, edges, written)), written, max_seconds):
        text = "".join(word.text for word in written[clip.span("written")]).strip()
        offset, seconds = round(clip.start, 3), round(max(clip.end - clip.start, 0), 3)
        row = dataclasses.replace(source, text=text, offset=offset, duration=seconds, extra={"recording": name})
        if clip.agrees and 0 < seconds <= max_seconds:
            candidates.append(row)
        else:
            reason = "it is too long, with no pause" if clip.agrees else "text and speech disagree"
            _drop(cuts, row, reason, " ".join(word.text for word in heard[clip.span("heard")]))
    for row, alone in zip(candidates, recognizer.transcribe(candidates), strict=True):
        sides = ([word for word, _ in split_words(text) if letters(word)] for text in (row.text, alone.text))
        if alone.text and all(stretch.agrees for stretch in compare(next(sides), next(sides), tolerance)):
            cuts.clips.append(dataclasses.replace(row, id=f"{name}-{len(cuts.clips):04d}"))
        else:
            _drop(cuts, row, "text and speech disagree", alone.text)
    cuts.dropped.sort(key=lambda row: row.offset or 0)
    return cuts


def _drop(cuts: Cuts, row: Utterance, reason: str, heard: str) -> None:
    cuts.dropped.append(dataclasses.replace(row, extra={**row.extra, "reason": reason, "heard": heard}))


def _written_words(lines: Sequence[str]) -> list[_Written]:
    words: list[_Written] = []
    for line in lines:
        for word, attached in split_words(normalize(_LINE_HEAD.sub("", _NOTE.sub(" ", line)))):
            text = word if attached else f" {word}"
            if letters(word):
                words.append(_Written(text, has_full_stop(word)))
            elif words:
                words[-1] = words[-1]._replace(text=words[-1].text + text)
        if words:
            words[-1] = words[-1]._replace(ends_line=True)
    return words


def _edges(pauses: Sequence[tuple[float, float]], heard: Sequence[Word], duration: float) -> dict[int, list[float]]:
    """For each heard word that follows a pause: where a clip before it ends, and where one from it on starts."""
    starts = [word.start for word in heard]
    edges: dict[int, list[float]] = {}
    for start, end in pauses:
        middle = (start + end) / 2
        before = min(start + _MARGIN, middle if end < duration - _EARLY_START else duration)
        after = max(end - _MARGIN, middle if start else 0.0)
        edges.setdefault(bisect.bisect_left(starts, start - _EARLY_START), [before, after])[1] = after
    return {0: [0.0, 0.0], len(heard): [duration, duration]} | edges


def _phrases(stretches: list[Stretch], edges: dict[int, list[float]], written: list[_Written]) -> Iterator[_Phrase]:
    def is_unplaced(stretch: Stretch) -> bool:
        is_label = bool(stretch.written) and written[stretch.written[-1]].text.endswith(":")  # "ANNA:"
        return not stretch.heard and len(stretch.written) <= _UNHEARD_WORDS and not is_label

    group: list[Stretch] = []
    for stretch, following in itertools.zip_longest(stretches, stretches[1:]):
        group.append(stretch)
        if following is None or (stretch.heard.stop in edges and not (is_unplaced(stretch) or is_unplaced(following))):
            yield _Phrase(edges[group[0].heard.start][1], edges[stretch.heard.stop][0], group)
            group = []


def _joined(phrases: list[_Phrase], written: list[_Written], max_seconds: float) -> list[_Phrase]:
    clips: list[_Phrase] = []
    for phrase in phrases:
        last = clips[-1] if clips else None
        if last is None or last.agrees != phrase.agrees:
            joins = False
        elif phrase.agrees:
            is_whole = written[last.span("written").stop - 1].ends_line and last.end - last.start >= _LONG_ENOUGH
            is_near = phrase.start - last.end + 2 * _MARGIN < _LONG_PAUSE
            joins = is_near and not is_whole and phrase.end - last.start <= max_seconds
        else:
            joins = True
        if last and joins:
            last.end = phrase.end
            last.stretches += phrase.stretches
        else:
            clips.append(phrase)
    return clips
