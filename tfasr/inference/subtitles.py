"""Timed words as SRT and WebVTT cues that people can read."""

import html
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfasr.inference.transcript import Transcript, Word, join_words

_LINE_COLUMNS = 42  # of which a cue has two
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1.0, 7.0
_COLUMNS_A_SECOND = 17  # the reading speed
_EARLY_SECONDS = 0.5  # how long before its first word a cue may appear, if it needs the time
_PAUSE_SECONDS = 0.8  # a longer one always ends a cue
_FLASH_SECONDS = 0.7  # a sentence that would show for less shares its cue with the next

_CLOSERS = r"""["'”’»)\]」』）]*$"""
_SENTENCE_END = re.compile(rf"[.!?…。！？؟।]{_CLOSERS}")
_CLAUSE_END = re.compile(rf"[,;:—–，、；：،؛]{_CLOSERS}")
_ABBREVIATION = re.compile(r"\W*((?!I\.$)([^\W\d]\.)+|(Mr|Mrs|Ms|Dr|Prof|St|Sr|Sra|Jr|Mme|Nr|vs)\.)")


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]
    channel: int | None


def format_subtitles(transcript: Transcript, format: str) -> str:
    """Each channel of a call has cues of its own, which name it and may overlap the other's."""
    channels = dict.fromkeys(word.channel for word in transcript.words)
    named = transcript.channels > 1 or len(channels) > 1
    cues: list[_Cue] = []
    for channel in channels:
        words = [word for word in transcript.words if word.channel == channel]
        label = f"[Channel {channel}] " if named and format == "srt" else ""
        cues += _timed(divide_into_cues(words, label), label, transcript.duration)
    blocks = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, cue in enumerate(sorted(cues, key=lambda cue: cue.start), 1):
        times, text = f"{_clock(cue.start)} --> {_clock(cue.end)}", "\n".join(cue.lines)
        if format == "vtt":
            blocks.append(f"{times}\n{f'<v Channel {cue.channel}>' * named}{html.escape(text, quote=False)}\n\n")
        else:  # SRT has no escapes, so what players take for markup is replaced by a look-alike
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text.translate(str.maketrans('<>{}', '‹›()'))}\n\n")
    return "".join(blocks)


def divide_into_cues(words: Sequence[Word], label: str = "") -> list[Sequence[Word]]:
    """Ends a cue at a long pause or the end of a sentence. One that grows too long ends at its best break."""
    cues: list[Sequence[Word]] = []
    first = 0
    for index in range(1, len(words)):
        before, word = words[index - 1], words[index]
        ends_sentence = _ends_sentence(before, word) and word.start - words[first].start >= _FLASH_SECONDS
        if ends_sentence or word.start - before.end > _PAUSE_SECONDS:
            cues.append(words[first:index])
            first = index
        while first < index and not _fits(words[first : index + 1], label):
            places = range(index, first + (index - first) // 4, -1)
            # A break without punctuation is taken only in the second half.
            cut = max(places, key=lambda at: _break(words[at - 1], words[at]) - (2 * at <= first + index))
            cues.append(words[first:cut])
            first = cut
    return [*cues, words[first:]]


def _timed(cues: Sequence[Sequence[Word]], label: str, duration: float) -> Iterator[_Cue]:
    """Shows each cue long enough to be read, as far as its neighbours leave room: first later, then earlier."""
    end = 0.0
    for words, limit in zip(cues, [*(cue[0].start for cue in cues[1:]), duration], strict=True):
        reading = min(_columns(label + join_words(words)) / _COLUMNS_A_SECOND, _LONGEST_SECONDS)
        start = words[0].start
        earliest = min(max(end, start - _EARLY_SECONDS), start)
        end = max(words[-1].end, min(start + max(reading, _SHORTEST_SECONDS), limit))
        yield _Cue(max(earliest, min(start, end - reading)), end, _lines(words, label), words[0].channel)


def has_full_stop(word: str) -> bool:
    """Whether the word ends as a sentence does, and is no abbreviation."""
    return bool(_SENTENCE_END.search(word)) and not _ABBREVIATION.fullmatch(word)


def _ends_sentence(word: Word, following: Word) -> bool:
    if not has_full_stop(word.text):
        return False
    return not (following.text[0].islower() and (word.text.endswith(("...", "…")) or word.text[-1] in "\"'”’»"))


def _punctuation(before: Word, after: Word) -> int:
    return 3 if _ends_sentence(before, after) else 2 * bool(_CLAUSE_END.search(before.text))


def _break(before: Word, after: Word) -> float:
    """How well a cue ends between these words. Punctuation counts for more than any pause within a cue."""
    return round(after.start - before.end, 3) + _punctuation(before, after)


def _fits(cue: Sequence[Word], label: str) -> bool:
    return cue[-1].end - cue[0].start <= _LONGEST_SECONDS and max(map(_columns, _lines(cue, label))) <= _LINE_COLUMNS


def _lines(cue: Sequence[Word], label: str) -> list[str]:
    """One line if that is short enough, or else two: broken at punctuation if both then fit, and otherwise evenly."""
    if len(cue) == 1 or _columns(label + join_words(cue)) <= _LINE_COLUMNS:
        return [label + join_words(cue)]
    widths = (_columns(word.text) + (index > 0 and not word.attached) for index, word in enumerate(cue))
    edges = list(itertools.accumulate(widths, initial=len(label)))

    def cost(at: int) -> tuple[int, int]:
        longer = max(edges[at], edges[-1] - edges[at] - (not cue[at].attached))
        balanced = longer <= min(_LINE_COLUMNS, 0.8 * edges[-1])
        return -_punctuation(cue[at - 1], cue[at]) * balanced, longer

    cut = min(range(1, len(cue)), key=cost)
    return [label + join_words(cue[:cut]), join_words(cue[cut:])]


def _columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
