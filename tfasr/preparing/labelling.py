"""Pseudo-labels: unlabelled recordings, cut at their pauses and transcribed by a model."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfasr import storage
from tfasr.corpora import Utterance
from tfasr.corpora.recordings import Recording
from tfasr.errors import AudioError
from tfasr.inference import Recognizer, Transcript
from tfasr.inference.reading import Channel, Job, Reader, read_ahead


class _Heard(NamedTuple):
    channel: int | None
    start: float
    end: float
    transcript: Transcript


def label_recordings(
    recognizer: Recognizer, recordings: Sequence[Recording], *, channel: Channel = None
) -> Iterator[list[Utterance] | AudioError]:
    """Each recording's clips that hold speech, of at most the recognizer's `max_seconds`, or else its error.

    A clip is transcribed alone, so its text is that of exactly its audio.
    """
    rate, waiting = recognizer.model.sample_rate, iter(recordings)
    pools = Reader(rate, None, channel, None).pools(
        [recording.source for recording in recordings],
        max_seconds=recognizer.max_seconds,
        batch_size=recognizer.batch_size,
        overlap=False,
        streams=False,
    )
    heard: dict[Job, list[_Heard]] = collections.defaultdict(list)
    for pool in read_ahead(pools):
        pieces = [(job, piece) for job, piece in pool.pieces if len(piece.window.samples) and not job.error]
        transcripts = recognizer.transcribe([piece.window.samples for _, piece in pieces], sample_rate=rate)
        for (job, piece), transcript in zip(pieces, transcripts, strict=True):
            if transcript.text:
                heard[job].append(_Heard(piece.channel, piece.window.start, piece.window.end, transcript))
        for job, recording in zip(pool.finished, waiting, strict=False):
            clips = sorted(heard.pop(job, []), key=lambda clip: clip.start)
            ids = [f"{recording.name}-{number:04d}" for number in range(len(clips))] if clips[1:] else [recording.name]
            yield job.error or [_row(recording, id, clip) for id, clip in zip(ids, clips, strict=False)]


def _row(recording: Recording, id: str, clip: _Heard) -> Utterance:
    source, transcript = recording.source, clip.transcript
    if isinstance(source, str):
        source = Utterance(id, storage.absolute(source), "")
    extra = {**source.extra, "recording": source.extra.get("recording") or recording.name}
    if transcript.confidence is not None:
        extra["confidence"] = round(transcript.confidence, 4)
    if transcript.language:
        extra["language"] = transcript.language
    return dataclasses.replace(
        source,
        id=id,
        text=transcript.text,
        offset=round((source.offset or 0) + clip.start, 3),
        duration=round(clip.end - clip.start, 3),
        channel=clip.channel,
        extra=extra,
    )
