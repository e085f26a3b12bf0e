"""The one object that turns recordings of any kind and length into transcripts."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np

from tfasr import audio
from tfasr.audio.arrays import check_rate
from tfasr.decoding import Decoded
from tfasr.errors import AudioError, ConfigError, DataError, ModelError
from tfasr.inference import forced
from tfasr.inference.live import LiveText
from tfasr.inference.runner import Runner, encode, is_full_pool
from tfasr.inference.stream import Stream
from tfasr.inference.transcript import Transcript, Word, join_words, timed_words
from tfasr.inference.windows import Window, append_words, cut_windows, is_silent
from tfasr.loading import load_any
from tfasr.models import SpeechModel

Recording = audio.Source | np.ndarray


@dataclasses.dataclass
class _Job:
    """One recording: the results of its windows so far, or why it failed."""

    results: list[tuple[float, float, Decoded]] = dataclasses.field(default_factory=list)
    error: AudioError | None = None
    streamed: Transcript | None = None


class Recognizer:
    """Transcribes with a model, an export, or anything that `tfasr.load` takes. Threads may share one.

    Args:
        batch_size: recordings in one batch. By default a batch holds `max_seconds` of audio.
        max_seconds: a recording up to this long goes through the model whole. A longer one is cut at its pauses,
            or streamed if the model streams and decodes greedily.
        **decoding: any field of `DecodingSettings`. Those left out, or None, keep the model's stored values.
    """

    def __init__(
        self,
        model: Any,
        *,
        beam_size: int | None = None,
        batch_size: int | None = None,
        max_seconds: float = 40.0,
        **decoding: Any,
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size >= 1):
            raise ConfigError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
        if not 1 <= max_seconds < float("inf"):
            raise ConfigError(f"max_seconds must be a number from 1 up, not {max_seconds!r}.")
        self.model: Any = load_any(model) if isinstance(model, str | os.PathLike) else model
        self.batch_size, self.max_seconds = batch_size, max_seconds
        self._runner = Runner(self.model, {"beam_size": beam_size, **decoding})
        self.settings = self._runner.settings
        self.has_word_times = self._runner.has_times

    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self, recordings: Recording, *, sample_rate: int | None = ..., channel: int | None = ...
    ) -> Transcript: ...

    @overload
    def transcribe(
        self, recordings: Iterable[Any], *, sample_rate: int | None = ..., channel: int | None = ...
    ) -> list[Transcript]: ...

    def transcribe(
        self, recordings: Any, *, sample_rate: int | None = None, channel: int | None = None
    ) -> Transcript | list[Transcript]:
        """One path, URL, bytes, binary file or array gives its transcript; a list of them gives a list, in order.

        `sample_rate` is that of the arrays. Channels are mixed unless `channel` picks one, counting from 0.
        """
        single = _is_one(recordings)
        transcripts: list[Transcript] = []
        for result in self.transcribe_each(
            [recordings] if single else recordings, sample_rate=sample_rate, channel=channel
        ):
            if isinstance(result, AudioError):
                raise result if single else AudioError(f"Recording {len(transcripts) + 1} of the list: {result}")
            transcripts.append(result)
        return transcripts[0] if single else transcripts

    def transcribe_each(
        self, recordings: Iterable[Any], *, sample_rate: int | None = None, channel: int | None = None
    ) -> Iterator[Transcript | AudioError]:
        """For bulk jobs: yields results in order as they are ready, and for an unreadable recording its error."""
        if _is_one(recordings):
            raise ConfigError("transcribe_each takes a list of recordings. For one, call transcribe.")
        jobs: list[_Job] = []
        pool: list[tuple[_Job, Window]] = []
        for recording in recordings:
            jobs.append(job := _Job())
            try:
                for window in self._read(job, self._blocks(recording, sample_rate, channel)):
                    if self._is_full(pool):
                        self._drain(pool)
                        yield from map(self._result, jobs[:-1])
                        del jobs[:-1]
                    pool.append((job, window))
            except AudioError as error:
                job.error = error.with_traceback(None)
            if job.streamed:  # it adds nothing to the pool, which might never fill
                self._drain(pool)
                yield from map(self._result, jobs)
                jobs.clear()
        self._drain(pool)
        yield from map(self._result, jobs)

    def stream(self, *, sample_rate: int, channel: int | None = None, pause_seconds: float = 0.8) -> Stream:
        """A stream for one recording that arrives in pieces. An utterance ends after `pause_seconds` with no token."""
        rate = check_rate(sample_rate)
        if not (isinstance(pause_seconds, numbers.Real) and pause_seconds > 0):
            raise ConfigError(f"pause_seconds must be a number above 0, not {pause_seconds!r}.")
        decoder = self._runner.chunk_decoder()
        live = LiveText(self.model, decoder, rate, pause_seconds, self.max_seconds) if decoder else None
        if live and not self.settings.beam_size:
            return Stream(rate, channel, live, None)
        return Stream(rate, channel, live, lambda samples: self.transcribe(samples, sample_rate=rate))

    def align(
        self, recording: Any, text: str, *, sample_rate: int | None = None, channel: int | None = None
    ) -> Transcript:
        """The time of each word of a known transcript. The words keep their case and punctuation."""
        self._need_speech_model("Alignment")
        blocks = self._blocks(recording, sample_rate, channel)
        windows = list(cut_windows(blocks, self.model.sample_rate, self.max_seconds, overlap=False))
        try:
            return forced.align(self.model, self.settings.head, windows, text)
        except DataError as error:
            label = os.fspath(recording) if isinstance(recording, str | os.PathLike) else "the audio"
            raise DataError(f"Cannot align {label}. {error}") from error

    def log_probs(self, recording: Any, *, sample_rate: int | None = None, channel: int | None = None) -> np.ndarray:
        """The CTC head's log-probabilities, float32 [T,V]. Row `t` starts at `t * model.frame_seconds`."""
        self._need_speech_model("log_probs")
        if "ctc" not in self.model.heads:
            raise ModelError("log_probs needs a CTC head: a transducer's depend on the text so far.")
        samples = np.concatenate([np.zeros(0, np.float32), *self._blocks(recording, sample_rate, channel)])
        hop = round(self.model.frame_seconds * self.model.sample_rate)
        limit = round(self.max_seconds * self.model.sample_rate)
        # Here no frame may be skipped, so long audio is cut at fixed frames, with some context on either side.
        step, context = (limit // hop + 1, 0) if len(samples) <= limit else (limit // hop // 2, limit // hop // 8)
        parts = []
        for first in range(0, len(samples) // hop + 1, step):
            before = min(first, context)
            encoded = encode(self.model, samples[(first - before) * hop : (first + step + context) * hop])
            parts.append(self.model.heads["ctc"].log_probs(encoded[before : before + step]))
        return np.concatenate(parts)

    def _need_speech_model(self, purpose: str) -> None:
        if not isinstance(self.model, SpeechModel):
            raise ModelError(f"{purpose} needs a SpeechModel, such as a .keras file, not {type(self.model).__name__}.")

    def _blocks(self, recording: Any, sample_rate: int | None, channel: int | None) -> Iterator[np.ndarray]:
        if _is_file(recording):
            return audio.read_blocks(recording, sample_rate=self.model.sample_rate, channel=channel)
        samples = audio.from_array(recording, channel=channel)
        if sample_rate is None:
            raise ConfigError("An array of samples needs its rate, as in `sample_rate=16000`.")
        return iter([audio.resample(samples, sample_rate, self.model.sample_rate)])

    def _read(self, job: _Job, blocks: Iterator[np.ndarray]) -> Iterable[Window]:
        """A recording's windows. What they would cut or silence goes through a stream if it can, so the two agree."""
        rate = self.model.sample_rate
        if self._runner.streams_greedily:
            head, limit = np.zeros(0, np.float32), round(self.max_seconds * rate)
            while len(head) <= limit and (block := next(blocks, None)) is not None:
                head = np.concatenate([head, block]) if len(head) else block
            blocks = itertools.chain([head], blocks)
            if len(head) > limit or is_silent(head, rate):
                stream = self.stream(sample_rate=rate)
                for block in blocks:
                    stream.feed(block)
                job.streamed = stream.finish()
                return ()
        return cut_windows(blocks, rate, self.max_seconds, overlap=self.has_word_times)

    def _is_full(self, pool: list[tuple[_Job, Window]]) -> bool:
        seconds = sum(len(window.samples) for _, window in pool) / self.model.sample_rate
        return is_full_pool(len(pool), seconds, self.batch_size)

    def _drain(self, pool: list[tuple[_Job, Window]]) -> None:
        clips = [window.samples[: 0 if job.error else None] for job, window in pool]
        results = self._runner.decode(clips, self.batch_size, self.max_seconds)
        for (job, window), decoded in zip(pool, results, strict=True):
            job.results.append((window.start, window.end, decoded))
        pool.clear()

    def _result(self, job: _Job) -> Transcript | AudioError:
        if job.error:
            return job.error
        if job.streamed:
            return job.streamed
        if len(job.results) == 1:
            _, end, decoded = job.results[0]
            n_best = tuple(self._transcript([(0.0, end, each)]) for each in decoded.n_best or [decoded])
        else:
            n_best = (self._transcript(job.results),)
        return dataclasses.replace(n_best[0], n_best=n_best)

    def _transcript(self, results: list[tuple[float, float, Decoded]]) -> Transcript:
        duration, score = results[-1][1], sum(decoded.score for _, _, decoded in results)
        if not self.has_word_times:
            return Transcript(" ".join(decoded.text for _, _, decoded in results if decoded.text), (), duration)
        words: list[Word] = []
        previous_end = 0.0
        for start, end, decoded in results:
            append_words(words, timed_words(decoded, self.model.tokenizer, start, end), start, previous_end)
            previous_end = end
        return Transcript(join_words(words), tuple(words), duration, score)


def _is_file(recording: Any) -> bool:
    return isinstance(recording, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(recording, "read")


def _is_one(recordings: Any) -> bool:
    """Whether this is one recording and not several. An array is one, unless it holds paths or other arrays."""
    if isinstance(recordings, list | tuple):
        return bool(recordings) and isinstance(recordings[0], numbers.Number)
    if hasattr(recordings, "__array__"):
        return np.asarray(recordings).dtype.kind not in "OU"
    return _is_file(recordings) or not isinstance(recordings, Iterable)
