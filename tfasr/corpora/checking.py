"""What a corpus holds and what is wrong with it, found by decoding every clip."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfasr import storage
from tfasr.cores import usable_cores
from tfasr.corpora.manifest import Manifest
from tfasr.corpora.progress import Progress, no_progress
from tfasr.corpora.utterance import Utterance
from tfasr.errors import AudioError
from tfasr.text import normalize

SILENT_PEAK = 0.001  # -60 dB of full scale
CLIPPED_LEVEL, CLIPPED_SHARE = 0.99, 0.001
DURATION_TOLERANCE = 0.25  # seconds; an MP3's header is often 0.1 off
UNREADABLE = ("missing", "corrupt")
_CLIPS_IN_FLIGHT = 256


class Model(Protocol):
    """What the check needs of a model."""

    tokenizer: Any
    sample_rate: int

    def can_align(self, samples: int, labels: Sequence[int]) -> bool: ...


@dataclass(frozen=True)
class Problem:
    kind: str
    id: str
    audio_filepath: str
    where: str
    detail: str


@dataclass(frozen=True)
class Summary:
    """One set. Hours, durations and rates count its readable clips."""

    source: str
    utterances: int
    hours: float
    words: int
    empty_texts: int
    durations: dict[str, float]
    sample_rates: dict[int, int]
    speakers: dict[str, int]
    characters: dict[str, int]


@dataclass(frozen=True)
class Overlap:
    """What the second of two sets shares with the first: its clips, its speakers, and its distinct transcripts."""

    first: str
    second: str
    clips: int
    speakers: list[str]
    texts: int


@dataclass(frozen=True)
class CorpusReport:
    sets: list[Summary]
    overlaps: list[Overlap]
    problems: list[Problem]


class _Clip(NamedTuple):
    utterance: Utterance
    sample_rate: int = 0  # 0 if it cannot be read
    seconds: float = 0.0
    digest: bytes = b""  # empty for silence, which repeats by nature
    faults: tuple[tuple[str, str], ...] = ()  # kind and detail


def check_corpus(
    manifests: Sequence[Manifest], *, model: Model | None = None, progress: Progress = no_progress
) -> CorpusReport:
    """Decodes every clip, describes each set, and lists the problems within and between the sets.

    With a model, it also finds text that the tokenizer cannot spell, and labels too long for their audio.
    """
    report = CorpusReport([], [], [])
    earlier: list[tuple[Manifest, _Index]] = []
    for manifest in manifests:
        clips = list(progress(_measure_clips(manifest), f"Checking {manifest.source}", len(manifest)))
        index, shared = _Index(clips), Counter[int]()
        for clip in clips:
            faults = [*clip.faults, *index.repeats(clip), *(_model_faults(clip, model) if model is not None else ())]
            for number, (_, other) in enumerate(earlier):
                if match := other.same_audio(clip):
                    shared[number] += 1
                    faults.append(("overlap", f"shares audio with {match.id} ({match.where})"))
            row = clip.utterance
            report.problems.extend(Problem(kind, row.id, row.audio_filepath, row.where, why) for kind, why in faults)
        report.sets.append(_summarize(manifest, clips))
        report.overlaps.extend(_overlap(other, manifest, shared[number]) for number, (other, _) in enumerate(earlier))
        earlier.append((manifest, index))
    return report


def _measure_clips(manifest: Manifest) -> Iterator[_Clip]:
    with ThreadPoolExecutor(min(usable_cores(), 16)) as pool:
        for start in range(0, len(manifest), _CLIPS_IN_FLIGHT):
            yield from pool.map(_measure_clip, manifest[start : start + _CLIPS_IN_FLIGHT])


def _measure_clip(utterance: Utterance) -> _Clip:
    path, warnings = utterance.audio_filepath, list[str]()
    try:
        samples, rate = utterance.read(warn=warnings.append)
    except AudioError as error:
        return _Clip(utterance, faults=(("corrupt" if storage.exists(path) else "missing", str(error.__cause__)),))
    seconds, levels, faults = len(samples) / rate, np.abs(samples), [("damaged", text) for text in warnings]
    is_silent = levels.max(initial=0) < SILENT_PEAK
    if is_silent and utterance.text.strip():
        faults.append(("silent", f"{seconds:.2f} s that never reach -60 dB, but it has a transcript"))
    if (full := np.count_nonzero(levels >= CLIPPED_LEVEL)) > max(2, CLIPPED_SHARE * len(samples)):
        faults.append(("clipped", f"{full / len(samples):.1%} of the samples are at full scale"))
    if utterance.duration is not None and abs(utterance.duration - seconds) > DURATION_TOLERANCE:
        faults.append(("wrong_duration", f"stated as {utterance.duration:.2f} s, but lasts {seconds:.2f} s"))
    digest = b"" if is_silent else hashlib.blake2b(samples.tobytes(), digest_size=16).digest()
    return _Clip(utterance, rate, seconds, digest, tuple(faults))


class _Index:
    """One set's clips, by id, by their samples, and by file."""

    def __init__(self, clips: Sequence[_Clip]) -> None:
        self._ids = {clip.utterance.id: clip for clip in reversed(clips)}
        self._digests = {clip.digest: clip for clip in reversed(clips) if clip.digest}
        self._files = defaultdict(list)
        for clip in clips:
            if not clip.utterance.is_packed:  # a shard's clips share a file but no samples
                self._files[clip.utterance.audio_filepath, clip.utterance.channel].append(clip)

    def repeats(self, clip: _Clip) -> Iterator[tuple[str, str]]:
        if (first := self._ids[clip.utterance.id]) is not clip:
            yield "duplicate_id", f"the same id as {first.utterance.where}"
        if (first := self._digests.get(clip.digest, clip)) is not clip:
            text = "" if first.utterance.text == clip.utterance.text else ", with another transcript"
            yield "duplicate", f"the same audio as {first.utterance.id} ({first.utterance.where}){text}"

    def same_audio(self, clip: _Clip) -> Utterance | None:
        """An utterance with the same samples, or one that covers part of the same stretch of a file."""
        if clip.digest in self._digests:
            return self._digests[clip.digest].utterance
        start = clip.utterance.offset or 0.0
        for other in self._files.get((clip.utterance.audio_filepath, clip.utterance.channel), ()):
            other_start = other.utterance.offset or 0.0
            if min(start + clip.seconds, other_start + other.seconds) - max(start, other_start) > 0.01:
                return other.utterance
        return None


def _model_faults(clip: _Clip, model: Model) -> Iterator[tuple[str, str]]:
    tokenizer, text = model.tokenizer, clip.utterance.text
    labels = tokenizer.encode(text)
    if tokenizer.unknown_id in labels:
        characters = sorted(set(tokenizer.normalize(text)))
        unknown = [character for character in characters if tokenizer.unknown_id in tokenizer.encode(character)]
        yield "unknown_tokens", f"the tokenizer cannot spell {''.join(unknown) or text!r}"
    if clip.sample_rate and not model.can_align(round(clip.seconds * model.sample_rate), labels):
        yield "too_long", f"{len(labels)} labels do not fit the model's frames for {clip.seconds:.2f} s"


def _summarize(manifest: Manifest, clips: Sequence[_Clip]) -> Summary:
    seconds = [clip.seconds for clip in clips if clip.sample_rate]
    texts = [normalize(text) for text in manifest.texts]
    quantiles = np.percentile(seconds, [0, 50, 95, 100]).round(3).tolist() if seconds else []
    return Summary(
        source=manifest.source,
        utterances=len(manifest),
        hours=sum(seconds) / 3600,
        words=sum(len(text.split()) for text in texts),
        empty_texts=texts.count(""),
        durations=dict(zip(("min", "median", "p95", "max"), quantiles, strict=False)),
        sample_rates=dict(Counter(clip.sample_rate for clip in clips if clip.sample_rate).most_common()),
        speakers=dict(Counter(row.speaker for row in manifest if row.speaker).most_common()),
        characters=dict(Counter("".join(texts)).most_common()),
    )


def _overlap(first: Manifest, second: Manifest, clips: int) -> Overlap:
    speakers = [{row.speaker for row in manifest if row.speaker} for manifest in (first, second)]
    texts = [
        {normalize(text, ("lower", "punctuation")) for text in manifest.texts} - {""} for manifest in (first, second)
    ]
    return Overlap(first.source, second.source, clips, sorted(speakers[0] & speakers[1]), len(texts[0] & texts[1]))
