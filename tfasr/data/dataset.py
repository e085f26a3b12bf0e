"""The `tf.data` pipeline."""

import functools
import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tfasr import keras_private, storage
from tfasr.config.data import Augmentation
from tfasr.cores import usable_cores
from tfasr.corpora import Manifest, Utterance
from tfasr.corpora.mixing import Mixture, read_corpora
from tfasr.data.augmentation import Augmenter
from tfasr.data.plans import OrderedPlan, Plan, ShardedPlan, ShuffledPlan
from tfasr.data.screening import MAX_VALIDATION_SECONDS, Dropped, check_spelling, screen
from tfasr.data.shards import ShardCache
from tfasr.errors import AudioError, ConfigError, DataError
from tfasr.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SECONDS = 120.0
_CLIPS_IN_A_GROUP = 1000
_INPUTS = {
    "audio": tf.TensorSpec([None, None], tf.float32),
    "audio_length": tf.TensorSpec([None], tf.int32),
    "sample_rate": tf.TensorSpec([None], tf.int32),
}
_TARGETS = {
    "labels": tf.TensorSpec([None, None], tf.int32),
    "labels_length": tf.TensorSpec([None], tf.int32),
    "vocabulary_checksum": tf.TensorSpec([None], tf.int32),
    "text": tf.TensorSpec([None], tf.string),
    "id": tf.TensorSpec([None], tf.string),
}
_LANGUAGE = {"language": tf.TensorSpec([None], tf.int32)}  # for a tokenizer that has languages
Clip = tuple[str, str, np.ndarray, int]  # its name, text, samples and language
Batch = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


class Aligner(Protocol):
    def can_align(self, samples: int, labels: Sequence[int]) -> bool: ...


class Batches:
    """A corpus as numbered batches, which go on from epoch to epoch. Each is a pure function of seed and number.

    Args:
        manifest: a corpus, its path, a list of utterances, or several corpora as a recipe's `data.train` gives them.
        tokenizer: turns the transcripts into labels. In training it must spell most of their characters.
        sample_rate: the rate that the audio is resampled to.
        batch_seconds: the most audio in a batch: its rows times its longest clip. Widths then round up by at most 1/8.
        batch_size: the most clips in a batch. With neither limit, a batch holds 120 seconds.
        training: shuffles, augments, and leaves out clips that `model` cannot align. Otherwise every usable clip
            comes once, in order.
        seed: fixes the order and the augmentation.
        augmentation: random changes to the audio, in training only.
        max_duration: longer clips are left out. Outside training, the limit is at least 120 seconds. None keeps all.
        on_bad_clip: "skip" names and counts a bad clip; "error" stops at it.
        model: tells which clips have enough frames for their labels.
        cache_megabytes: keeps this much decoded audio in memory, which pays for small compressed or remote corpora.
        replicas: for shards, lets each of this many replicas stream its own.
    """

    def __init__(
        self,
        manifest: Manifest | Sequence[Any] | Mapping[str, Any] | storage.PathLike,
        tokenizer: Tokenizer,
        *,
        sample_rate: int = 16000,
        batch_seconds: float | None = None,
        batch_size: int | None = None,
        training: bool = False,
        seed: int = 0,
        augmentation: Augmentation | Mapping[str, Any] | None = None,
        max_duration: float | None = 40.0,
        on_bad_clip: str = "skip",
        model: Aligner | None = None,
        cache_megabytes: float = 0,
        replicas: int = 1,
    ) -> None:
        for name, value in {
            "sample_rate": sample_rate,
            "batch_seconds": batch_seconds,
            "batch_size": batch_size,
        }.items():
            if value is not None and not value > 0:
                raise ConfigError(f"{name} must be above 0, not {value}.")
        if batch_seconds is None and batch_size is None:
            batch_seconds = DEFAULT_BATCH_SECONDS
        if not isinstance(manifest, Manifest):
            is_rows = isinstance(manifest, list | tuple) and all(isinstance(row, Utterance) for row in manifest)
            manifest = Manifest(manifest) if is_rows else read_corpora(manifest)  # type: ignore[arg-type]
        self.tokenizer, self.sample_rate, self.seed = tokenizer, sample_rate, seed
        self.dropped = Dropped(on_bad_clip)
        self._warn_once = functools.cache(lambda message: logger.warning("%s", message))
        self._cache: dict[int, np.ndarray] = {}
        self._cache_bytes_left = cache_megabytes * 1e6
        settings = Augmentation.parse(augmentation or {}, source="augmentation")
        self._augmenter = Augmenter(settings, sample_rate, self.dropped) if training and augmentation else None

        def can_align(utterance: Utterance, seconds: float) -> bool:
            return model is None or model.can_align(round(seconds * sample_rate), tokenizer.encode(utterance.text))

        if not training and max_duration is not None:
            max_duration = max(max_duration, MAX_VALIDATION_SECONDS)
        self.utterances, self.seconds = screen(
            manifest,
            self.dropped,
            max_duration=max_duration,
            model_seconds=getattr(model, "_longest_seconds", lambda: None)(),
            can_align=can_align if training else None,
        )
        self._targets = {**_TARGETS, **(_LANGUAGE if tokenizer.languages else {})}
        for utterance in self.utterances if tokenizer.languages else ():
            self._language_id(utterance)  # an unknown language is refused before the first step
        if training:
            check_spelling(self.utterances, tokenizer, manifest.source)
        if self._augmenter:
            # Clips without speech follow the real ones, with durations drawn from theirs.
            added = np.random.default_rng(seed).choice(self.seconds, round(settings.no_speech * len(self.seconds)))
            self.seconds = np.concatenate([self.seconds, added])
        self._longest = self._augmenter.longest(self.seconds) if self._augmenter else self.seconds
        limits = self._longest, batch_seconds, batch_size
        self._shards = ShardCache()
        self._plan: Plan
        repeats = manifest.repeats(self.utterances) if training and isinstance(manifest, Mixture) else None
        if repeats is not None:
            repeats = np.pad(repeats, (0, len(self.seconds) - len(repeats)), constant_values=1)
        self._has_repeats = repeats is not None
        if not training:
            self._plan = OrderedPlan(*limits)
        elif any(utterance.is_packed for utterance in self.utterances):
            shard_of = _shard_numbers(self.utterances, len(self.seconds))
            self._plan = ShardedPlan(*limits, seed, repeats, shard_of=shard_of, replicas=replicas)
        else:
            self._plan = ShuffledPlan(*limits, seed, repeats)

    def __len__(self) -> int:
        """Returns the number of batches in an epoch."""
        return len(self._plan)

    def costliest(self, first: int | None = None) -> list[int]:
        """Numbers of the batches that need the most memory for attention and for the loss, among the `first` or all."""

        def costs(rows: np.ndarray) -> tuple[float, float]:
            longest = self._longest[rows].max()
            characters = max(len(self.utterances[row].text) if row < len(self.utterances) else 0 for row in rows)
            return len(rows) * longest * (longest + 20), len(rows) * longest * characters

        return sorted(set(np.argmax([costs(rows) for rows in self._plan.epoch(0)[:first]], axis=0).tolist()))

    def describe(self, number: int) -> str:
        """Names a batch's clips, longest first."""
        epoch, position = divmod(number, len(self))
        rows = sorted(self._plan.epoch(epoch)[position], key=lambda row: -self.seconds[row])
        names = [self.utterances[row].id for row in rows if row < len(self.utterances)]
        shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        return f"{len(rows)} clips of up to {self._longest[rows].max():.1f} s ({shown})"

    def batch(self, number: int, *, part: int = 0, parts: int = 1) -> Batch:
        """Reads one batch, or one replica's part of it.

        Args:
            number: counts from 0, on through the epochs.
            part: which part to read. Only that part's files are opened.
            parts: the number of parts that the batch is divided into.

        Returns:
            `(inputs, y_true)`, two dicts of NumPy arrays.
        """
        epoch, position = divmod(number, len(self))
        rows = self._plan.part(epoch, position, part, parts)
        pad, join_count = False, 1
        if self._augmenter:
            random, settings = np.random.default_rng([self.seed, 1, number]), self._augmenter.settings
            pad, join_count = random.random() < settings.silence_probability, int(random.integers(settings.join)) + 1
        turn = number if self._has_repeats else epoch  # a clip is augmented anew each time that it comes
        clips = [clip for row in rows if (clip := self._load_clip(int(row), turn, pad)) is not None]
        if join_count > 1:
            clips = [_join_clips(clips[first : first + join_count]) for first in range(0, len(clips), join_count)]
        names, texts, recordings, languages = zip(*clips, strict=True) if clips else ((), (), (), ())
        labels = [self.tokenizer.encode(text) for text in texts]
        inputs = {
            "audio": _pad_rows(recordings, np.float32),
            "audio_length": np.array([len(samples) for samples in recordings], np.int32),
            "sample_rate": np.full(len(clips), self.sample_rate, np.int32),
        }
        y_true = {
            "labels": _pad_rows(labels, np.int32),
            "labels_length": np.array([len(ids) for ids in labels], np.int32),
            "vocabulary_checksum": np.full(len(clips), self.tokenizer.checksum, np.int32),
            "text": np.array([self.tokenizer.normalize(text).encode() for text in texts], object),
            "id": np.array([name.encode(errors="backslashreplace") for name in names], object),
        }
        if "language" in self._targets:
            y_true["language"] = np.array(languages, np.int32)
        return inputs, y_true

    def _language_id(self, utterance: Utterance) -> int:
        """The token of the row's `language`, or of Common Voice's `locale`. It is 0 for a row with neither."""
        if not self.tokenizer.languages:
            return 0
        fields = {key.strip().lower(): value for key, value in utterance.extra.items()}
        language = str(fields.get("language") or fields.get("locale") or "").strip()
        try:
            return self.tokenizer.languages[self.tokenizer.language_code(language)] if language else 0
        except ConfigError as error:
            raise DataError(f"{utterance.where}: {error}") from error

    def _load_clip(self, row: int, turn: int, pad: bool) -> Clip | None:
        random = np.random.default_rng([self.seed, 2, turn, row]) if self._augmenter else None
        if self._augmenter and random and row >= len(self.utterances):
            seconds = self._longest[row] if pad else self.seconds[row]
            return "(no speech)", "", self._augmenter.no_speech(int(seconds * self.sample_rate), random), 0
        utterance = self.utterances[row]
        # A shard that cannot be fetched ends the run, and is not skipped as a bad clip is.
        shard = self._shards.get(utterance.audio_filepath) if utterance.shard_range else None
        try:
            if (samples := self._cache.get(row)) is None:
                samples, _ = utterance.read(self.sample_rate, shard=shard, warn=self._warn_once)
        except AudioError as error:
            self.dropped.add(utterance, "unreadable", str(error))
            return None
        if row not in self._cache and samples.nbytes < self._cache_bytes_left:
            self._cache[row] = samples
            self._cache_bytes_left -= samples.nbytes
        if self._augmenter and random:
            samples = self._augmenter(samples, random, pad=pad)
        return utterance.id, utterance.text, samples, self._language_id(utterance)

    def epoch_numbers(self) -> tf.data.Dataset:
        """The numbers of an epoch's batches: those of the next epoch each time that it is iterated over."""
        counter = itertools.count()

        def numbers(_: tf.Tensor) -> tf.data.Dataset:
            first = tf.numpy_function(lambda: np.int64(next(counter) * len(self)), [], tf.int64)
            return tf.data.Dataset.range(len(self)).map(lambda position: position + tf.reshape(first, ()))

        return tf.data.Dataset.range(1).flat_map(numbers).apply(tf.data.experimental.assert_cardinality(len(self)))

    def spread(self, numbers: tf.data.Dataset, strategy: tf.distribute.Strategy) -> Any:
        """The batches with these numbers, divided among the replicas. Each worker reads only its own parts."""
        parts = strategy.num_replicas_in_sync
        if parts == 1:
            return self.read(numbers)

        def own_parts(context: tf.distribute.InputContext) -> tf.data.Dataset:
            # Round robin, as `tf.distribute` divides any other dataset.
            own = range(context.input_pipeline_id, parts, context.num_input_pipelines)
            return self.read(numbers, own=own, parts=parts)

        on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
        dataset = strategy.distribute_datasets_from_function(own_parts, on_host)
        keras_private.declare_steps(dataset, int(numbers.cardinality()))
        return dataset

    def read(self, numbers: tf.data.Dataset, *, own: range = range(1), parts: int = 1) -> tf.data.Dataset:
        """The batches with these numbers, in that order: each cut into `parts`, of which only `own` are given."""
        specs = tf.nest.flatten((_INPUTS, self._targets))

        def arrays(number: np.ndarray, part: np.ndarray) -> list[np.ndarray]:
            return tf.nest.flatten(self.batch(int(number), part=int(part), parts=parts))

        @tf.autograph.experimental.do_not_convert
        def load(number: tf.Tensor, part: tf.Tensor) -> Any:
            values = tf.numpy_function(arrays, [number, part], [spec.dtype for spec in specs])
            shaped = [tf.ensure_shape(value, spec.shape) for value, spec in zip(values, specs, strict=True)]
            return tf.nest.pack_sequence_as((_INPUTS, self._targets), shaped)

        self._shards.capacity = max(self._shards.capacity, 2 * len(own) + 1)
        if len(own) > 1:
            numbers = numbers.flat_map(lambda number: tf.data.Dataset.from_tensors(number).repeat(len(own)))
        pairs = tf.data.Dataset.zip(numbers, tf.data.Dataset.range(own.start, own.stop, own.step).repeat())
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
        # Keras makes iterators that it never uses; they must not use up an epoch.
        options.experimental_warm_start = False
        # Nothing here is tuned, and dropping an iterator waits for the tuner to wake: up to a minute an epoch.
        options.autotune.enabled = False
        remote = storage.is_remote(self.utterances[0].audio_filepath)
        readers = 16 if remote else min(max(usable_cores() // 2, 2), 16)
        return pairs.map(load, num_parallel_calls=readers, deterministic=True).prefetch(2).with_options(options)


def make_dataset(
    manifest: Manifest | Sequence[Any] | Mapping[str, Any] | storage.PathLike, tokenizer: Tokenizer, **options: Any
) -> tf.data.Dataset:
    """Makes the `tf.data` pipeline for `fit`, `evaluate` and `predict`.

    Args:
        manifest: a corpus, its path, a list of utterances, or several corpora as a recipe's `data.train` gives them.
        tokenizer: turns the transcripts into labels.
        **options: those of `Batches`.

    Returns:
        A dataset of `(inputs, y_true)`. Its `dropped` attribute lists the clips that were left out.
    """
    batches = Batches(manifest, tokenizer, **options)
    numbers = batches.epoch_numbers()
    dataset = batches.read(numbers)
    dataset.dropped, dataset.spread = batches.dropped.reasons, functools.partial(batches.spread, numbers)
    return dataset


def _shard_numbers(utterances: Sequence[Utterance], rows: int) -> np.ndarray:
    """For each row, the group that is read together: a shard, a part of a Parquet file, or some plain files."""
    numbers: dict[Any, int] = {}
    plain_groups = -(-sum(not clip.is_packed for clip in utterances) // _CLIPS_IN_A_GROUP)

    def group(index: int, clip: Utterance) -> Any:
        if cell := clip.parquet_cell:
            return clip.audio_filepath, cell[1] // _CLIPS_IN_A_GROUP
        return clip.audio_filepath if clip.shard_range else index % plain_groups

    shard_of = [numbers.setdefault(group(index, clip), len(numbers)) for index, clip in enumerate(utterances)]
    return np.array(shard_of + [row % len(numbers) for row in range(rows - len(shard_of))])


def _join_clips(clips: Sequence[Clip]) -> Clip:
    names, texts, recordings, languages = zip(*clips, strict=True)
    return "+".join(names), " ".join(filter(None, texts)), np.concatenate(recordings), next(filter(None, languages), 0)


def _pad_rows(rows: Sequence[Any], dtype: type) -> np.ndarray:
    """Rows padded with zeros to one of few widths, since kernels are cached, and XLA compiles, for each shape."""
    longest = max([1, *map(len, rows)])
    grid = 2 ** max(math.floor(math.log2(longest)) - 3, 0)
    stacked: np.ndarray = np.zeros([len(rows), -(-longest // grid) * grid], dtype)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return stacked
