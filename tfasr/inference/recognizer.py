"""The one object that turns recordings of any kind and length into transcripts."""

import collections
import copy
import dataclasses
import functools
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, overload

import numpy as np

from tfasr import audio
from tfasr.audio.arrays import check_rate
from tfasr.config.decoding import DecodingSettings
from tfasr.corpora import Manifest, Utterance
from tfasr.decoding import Decoded
from tfasr.errors import AudioError, ConfigError, DataError
from tfasr.inference import forced
from tfasr.inference.addresses import open_once, portable, portable_choices
from tfasr.inference.live import LiveText
from tfasr.inference.pauses import TextAtPauses
from tfasr.inference.reading import Channel, Job, Piece, Reader, describe, is_file, read_ahead
from tfasr.inference.runner import Engine, decode_clips
from tfasr.inference.skipped import split_at_skipped
from tfasr.inference.stream import Stream
from tfasr.inference.transcript import Transcript, Word, join_words, merge_channels, on_channel, timed_words
from tfasr.inference.windows import Window, append_words, cut_windows
from tfasr.loading import open_engine
from tfasr.runtime import ChunkDecoder

Recording = audio.Source | np.ndarray | Utterance
_Results = list[tuple[float, float, Decoded]]  # the start, end and result of each window
_Heard = dict[int | None, _Results | Stream]  # for each channel of a recording


class Recognizer:
    """Transcribes recordings of any kind and length. Threads may share one.

    One that was made from a path or name pickles as that address and its settings, and each process that uses it
    loads the model once.

    Args:
        model: a model, an export's path, or anything that `tfasr.load` takes.
        beam_size: the width of a beam search, or 0 for greedy decoding.
        batch_size: recordings in one batch. By default a batch holds `max_seconds` of audio.
        max_seconds: a recording up to this long goes through the model whole. A longer one is cut at its pauses,
            or streamed if the model streams. A model with a lower limit of its own keeps that.
        precision: "float32", "bfloat16" or "float16". By default a model keeps its own, and a path loads in float32.
        **decoding: any field of `DecodingSettings`. Those left out, or None, keep the model's stored values.
    """

    def __init__(
        self,
        model: Any,
        *,
        beam_size: int | None = None,
        batch_size: int | None = None,
        max_seconds: float = 40.0,
        precision: str | None = None,
        **decoding: Any,
    ) -> None:
        if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size >= 1):
            raise ConfigError(f"batch_size must be a whole number from 1 up, not {batch_size!r}.")
        if not 1 <= max_seconds < float("inf"):
            raise ConfigError(f"max_seconds must be a number from 1 up, not {max_seconds!r}.")
        self.model, engine = open_engine(model, precision)
        self.batch_size, self.max_seconds = batch_size, min(max_seconds, engine.max_seconds or max_seconds)
        self._engine = engine.with_settings(beam_size=beam_size, **decoding)
        self._address = portable(model) if isinstance(model, str | os.PathLike) else None
        self._precision, self._choices = precision, portable_choices({"beam_size": beam_size, **decoding})

    def __getstate__(self) -> dict[str, Any]:
        if self._address is None:
            raise ConfigError("A Recognizer pickles as its model's address. Save the model, and pass its path instead.")
        return {key: value for key, value in vars(self).items() if key not in ("model", "_engine")}

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    # After unpickling, these two load the model at its first use, so a scheduler that only passes it on never does.
    @functools.cached_property
    def model(self) -> Any:
        """The model or export."""
        assert self._address is not None
        return open_once(self._address, self._precision)[0]

    @functools.cached_property
    def _engine(self) -> Engine:
        assert self._address is not None
        return open_once(self._address, self._precision)[1].with_settings(**self._choices)

    @property
    def settings(self) -> DecodingSettings:
        return self._engine.settings

    @property
    def has_word_times(self) -> bool:
        return self._engine.frame_seconds is not None

    @overload
    def transcribe(
        self,
        recordings: Recording,
        *,
        sample_rate: int | None = ...,
        channel: Channel = ...,
        track: int | None = ...,
        **decoding: Any,
    ) -> Transcript: ...

    @overload
    def transcribe(
        self,
        recordings: Iterable[Any],
        *,
        sample_rate: int | None = ...,
        channel: Channel = ...,
        track: int | None = ...,
        **decoding: Any,
    ) -> list[Transcript]: ...

    def transcribe(
        self,
        recordings: Any,
        *,
        sample_rate: int | None = None,
        channel: Channel = None,
        track: int | None = None,
        **decoding: Any,
    ) -> Transcript | list[Transcript]:
        """Transcribes one recording, or several in batches.

        Args:
            recordings: a path, URL, bytes, binary file, array or `Utterance`; or a list of them, or a `Manifest`.
            sample_rate: that of the arrays.
            channel: the one channel to read, counting from 0. By default they are mixed. "each" transcribes the
                channels apart, as for a call, and merges their words by time.
            track: the audio track of a file, counting from 0. By default it is the file's default track.
            **decoding: decoding settings for this call alone, such as `phrases=["Keras"]`.

        Returns:
            The transcript, or a list of them in order.
        """
        single = _is_one(recordings)
        transcripts: list[Transcript] = []
        for result in self.transcribe_each(
            [recordings] if single else recordings, sample_rate=sample_rate, channel=channel, track=track, **decoding
        ):
            if isinstance(result, AudioError):
                raise result if single else AudioError(f"Recording {len(transcripts) + 1} of the list: {result}")
            transcripts.append(result)
        return transcripts[0] if single else transcripts

    def transcribe_each(
        self,
        recordings: Iterable[Any],
        *,
        sample_rate: int | None = None,
        channel: Channel = None,
        track: int | None = None,
        **decoding: Any,
    ) -> Iterator[Transcript | AudioError]:
        """Transcribes a bulk job, reading only a little ahead. The arguments are those of `transcribe`.

        Returns:
            An iterator over the results, in order. An unreadable recording gives its error, and the job goes on.
        """
        groups = self.transcribe_groups(recordings, sample_rate=sample_rate, channel=channel, track=track, **decoding)
        for group in groups:
            yield from group

    def transcribe_groups(
        self,
        recordings: Iterable[Any],
        *,
        sample_rate: int | None = None,
        channel: Channel = None,
        track: int | None = None,
        progress: Callable[[float], None] | None = None,
        **decoding: Any,
    ) -> Iterator[list[Transcript | AudioError]]:
        """`transcribe_each`, with the results that were batched together in one list, for a job that saves its place.

        Batching changes the last digits of a confidence. A job that starts again after a whole group forms the same
        batches, and so gives exactly the results of an unbroken one.

        Args:
            progress: is called with the seconds of audio that have been transcribed since its last call.

        Returns:
            An iterator over the groups, each of about five minutes of audio or with one longer recording at its end.
        """
        if _is_one(recordings):
            raise ConfigError("transcribe_each takes a list of recordings. For one, call transcribe.")
        asr = self._with(decoding)
        pools = asr._reader(sample_rate, channel, track).pools(
            recordings,
            max_seconds=asr.max_seconds,
            batch_size=asr.batch_size,
            overlap=asr.has_word_times,
            streams=asr._decodes_as_it_goes(asr._engine.chunk_decoder()),
        )
        heard: dict[Job, _Heard] = collections.defaultdict(dict)
        # Another iterable may be tied to its thread, as a database's cursor is.
        for pool in read_ahead(pools) if isinstance(recordings, Sequence) else pools:
            asr._decode(pool.pieces, heard)
            if progress:
                progress(sum((piece.window.end - piece.window.start) / job.channels for job, piece in pool.pieces))
            if pool.finished:
                yield [job.error or asr._result(heard[job]) for job in pool.finished]
                heard.clear()

    def stream(
        self,
        *,
        sample_rate: int,
        channel: int | None = None,
        pause_seconds: float = 0.8,
        live: bool = False,
        **decoding: Any,
    ) -> Stream:
        """Starts a stream for one recording that arrives in pieces.

        Args:
            sample_rate: of the pieces.
            channel: the one channel to read, counting from 0. By default they are mixed.
            pause_seconds: an utterance ends after this long with no token, or with `live` no voice.
            live: whether a full-context model gives final text at each pause and a `draft`
                between. Otherwise `finish` gives exactly what `transcribe` would.
            **decoding: decoding settings for this stream alone.

        Returns:
            The stream to feed.
        """
        if decoding:
            return self._with(decoding).stream(
                sample_rate=sample_rate, channel=channel, pause_seconds=pause_seconds, live=live
            )
        rate = check_rate(sample_rate)
        if isinstance(channel, str):
            raise ConfigError("A stream takes one channel, counted from 0. For a call, start one for each channel.")
        if not (isinstance(pause_seconds, numbers.Real) and pause_seconds > 0):
            raise ConfigError(f"pause_seconds must be a number above 0, not {pause_seconds!r}.")
        decoder = self._engine.chunk_decoder()
        growing = LiveText(self.model, decoder, rate, pause_seconds, self.max_seconds) if decoder else None
        if self._decodes_as_it_goes(decoder):
            return Stream(rate, channel, growing, None)
        if live:
            text = TextAtPauses(self._transcribe_window, rate, self.model.sample_rate, pause_seconds, self.max_seconds)
            return Stream(rate, channel, text, None)
        return Stream(rate, channel, growing, lambda samples: self.transcribe(samples, sample_rate=rate))

    def align(
        self,
        recording: Any,
        text: str,
        *,
        sample_rate: int | None = None,
        channel: int | None = None,
        track: int | None = None,
    ) -> Transcript:
        """Finds the time of each word of a known transcript. The other arguments are those of `transcribe`.

        Args:
            recording: one recording.
            text: what is said in it.

        Returns:
            The transcript, whose words keep their case and punctuation.
        """
        self._engine.require("align")
        blocks = self._reader(sample_rate, channel, track).blocks(recording)
        windows = list(cut_windows(blocks, self.model.sample_rate, self.max_seconds, overlap=False))
        try:
            return forced.align(self._engine, windows, text, self.max_seconds)
        except DataError as error:
            raise DataError(f"Cannot align {describe(recording)}. {error}") from error

    def log_probs(
        self, recording: Any, *, sample_rate: int | None = None, channel: int | None = None, track: int | None = None
    ) -> np.ndarray:
        """Scores every frame, for a model with CTC logits. The arguments are those of `transcribe`.

        Returns:
            Log-probabilities, float32 [T,V]. Row `t` starts at `t * model.frame_seconds`.
        """
        self._engine.require("log_probs")
        blocks = self._reader(sample_rate, channel, track).blocks(recording)
        samples = np.concatenate([np.zeros(0, np.float32), *blocks])
        hop = round(self.model.frame_seconds * self.model.sample_rate)
        limit = round(self.max_seconds * self.model.sample_rate)
        # Here no frame may be skipped, so long audio is cut at fixed frames, with some context on either side.
        step, context = (limit // hop + 1, 0) if len(samples) <= limit else (limit // hop // 2, limit // hop // 8)
        parts = []
        for first in range(0, len(samples) // hop + 1, step):
            before = min(first, context)
            window = samples[(first - before) * hop : (first + step + context) * hop]
            parts.append(self._engine.log_probs(window)[before : before + step])
        return np.concatenate(parts)

    def _with(self, decoding: dict[str, Any]) -> Self:
        """A recognizer with other settings. It shares the model and its traced graphs."""
        if not decoding:
            return self
        other = copy.copy(self)
        other.model, other._engine = self.model, self._engine.with_settings(**decoding)
        other._choices = self._choices | portable_choices(decoding)
        return other

    def _decodes_as_it_goes(self, decoder: ChunkDecoder | None) -> bool:
        return decoder is not None and (decoder.search is not None or not self.settings.beam_size)

    def _reader(self, sample_rate: int | None, channel: Channel, track: int | None) -> Reader:
        return Reader(self.model.sample_rate, sample_rate, channel, track)

    def _decode(self, pieces: list[tuple[Job, Piece]], heard: dict[Job, _Heard]) -> None:
        clips = [piece.window.samples[: 0 if job.error or piece.streamed else None] for job, piece in pieces]
        results = decode_clips(self._engine, clips, self.batch_size, self.max_seconds)
        for (job, (channel, window, streamed)), decoded in zip(pieces, results, strict=True):
            if channel not in heard[job]:
                heard[job][channel] = self.stream(sample_rate=self.model.sample_rate) if streamed else []
            if isinstance(so_far := heard[job][channel], Stream):
                so_far.feed(window.samples)
            else:
                so_far += self._with_skipped_speech(window, decoded)

    def _with_skipped_speech(self, window: Window, decoded: Decoded) -> _Results:
        """The window's result or, if that lacks some of its speech, the results of its parts."""
        parts = []
        if len(window.phrases) > 1 and self.has_word_times:
            words = timed_words(decoded, self.model.tokenizer, window.start, window.end)
            parts = split_at_skipped(window, words, self.model.sample_rate)
        if not parts:
            return [(window.start, window.end, decoded)]
        results = decode_clips(self._engine, [part.samples for part in parts], self.batch_size, self.max_seconds)
        return list(itertools.chain(*map(self._with_skipped_speech, parts, results)))

    def _result(self, heard: _Heard) -> Transcript:
        channels = [
            on_channel(results.finish() if isinstance(results, Stream) else self._best(results), channel)
            for channel, results in heard.items()
        ]
        if len(channels) == 1:
            return channels[0]
        merged = merge_channels(channels)
        windows = [results for results in heard.values() if not isinstance(results, Stream)]
        if not self.has_word_times:  # then whole windows are put in order
            in_order = sorted(itertools.chain(*windows), key=lambda result: result[0])
            merged = dataclasses.replace(merged, text=self._transcript(in_order).text)
        return dataclasses.replace(merged, n_best=(merged,))

    def _best(self, results: _Results) -> Transcript:
        if len(results) == 1:
            _, end, decoded = results[0]
            n_best = tuple(self._transcript([(0.0, end, hypothesis)]) for hypothesis in decoded.n_best or [decoded])
        else:
            n_best = (self._transcript(results),)
        return dataclasses.replace(n_best[0], n_best=n_best)

    def _transcribe_window(self, window: Window) -> Transcript:
        (decoded,) = decode_clips(self._engine, [window.samples], 1, self.max_seconds)
        return self._transcript(self._with_skipped_speech(window, decoded))

    def _transcript(self, results: _Results) -> Transcript:
        duration, score = results[-1][1], sum(decoded.score for _, _, decoded in results)
        # Each window's language counts by its tokens.
        languages = collections.Counter(
            decoded.language for _, _, decoded in results if decoded.language for _ in decoded.tokens
        )
        language = languages.most_common(1)[0][0] if languages else self.settings.language
        if not self.has_word_times:
            text = " ".join(decoded.text for _, _, decoded in results if decoded.text)
            return Transcript(text, (), duration, language=language)
        words: list[Word] = []
        previous_end = 0.0
        for start, end, decoded in results:
            append_words(words, timed_words(decoded, self.model.tokenizer, start, end), start, previous_end)
            previous_end = end
        return Transcript(join_words(words), tuple(words), duration, score, language=language)


def _is_one(recordings: Any) -> bool:
    """Whether this is one recording and not several. An array is one, unless it holds paths or other arrays."""
    if isinstance(recordings, list | tuple | Manifest):
        return bool(recordings) and isinstance(recordings[0], numbers.Number)
    if hasattr(recordings, "__array__"):
        return np.asarray(recordings).dtype.kind not in "OU"
    return is_file(recordings) or not isinstance(recordings, Iterable)
