"""The suite that checks tfasr's five guarantees on any model, your own included."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfasr import keras_private, registry, training
from tfasr.config.keywords import accepted
from tfasr.config.training import TrainingSettings
from tfasr.errors import ConfigError, suggest
from tfasr.inference import Recognizer
from tfasr.layers import Dropout
from tfasr.loading import load
from tfasr.models import BaseModel, SpeechModel, saving, signatures
from tfasr.models.engine import LiveEngine
from tfasr.models.precision import precision_scope
from tfasr.optimization.update import strategy_scope
from tfasr.runtime import load_export
from tfasr.runtime.formats import SUFFIXES
from tfasr.training.devices import make_strategy

__all__ = ["check_model"]

_FRAME_TOLERANCE, _WEIGHT_TOLERANCE = 1e-4, 1e-5  # as a share of the largest value, where that is above 1
_ROW_SHARES = (1.0, 0.83, 0.61, 0.97, 0.52)  # of the batch's width


class _Batch(NamedTuple):
    inputs: dict[str, np.ndarray]
    y_true: dict[str, np.ndarray]


def check_model(
    model: BaseModel, *, guarantees: Iterable[str] | None = None, formats: Iterable[str] = ("savedmodel",)
) -> None:
    """Checks the guarantees on made-up audio, and raises an `AssertionError` that names the one that is broken.

    It works on float32 copies, so the model is left as it is. Small settings make it quick.

    Args:
        model: any model, trained or not.
        guarantees: some of "batched", "resumed", "distributed", "streamed" and "exported". By default all.
        formats: the exports to check, of "savedmodel", "litert" and "onnx".
    """
    checks: dict[str, tuple[str, Callable[[BaseModel], None]]] = {
        "batched": ("batched = single", _check_batched),
        "resumed": ("resumed = unbroken", _check_resumed),
        "distributed": ("distributed = one device", _check_distributed),
        "streamed": ("streamed = whole", _check_streamed),
        "exported": ("exported = live", functools.partial(_check_exported, formats=_as_list(formats))),
    }
    if not isinstance(model, BaseModel):
        raise ConfigError(f"check_model takes an instance of tfasr.BaseModel, not {model!r}.")
    chosen = _as_list(checks if guarantees is None else guarantees)
    for name in set(chosen) - checks.keys():
        raise ConfigError(f"Unknown guarantee '{name}'. {suggest(name, checks)}")
    subject, random = _copy(model), np.random.default_rng(0)
    for weight in subject.trainable_weights:
        if not np.any(weight.numpy()):  # with biases of zero, padding would stay zero by luck
            weight.assign(random.normal(0, 0.1, weight.shape))
    for title, check in (checks[name] for name in chosen):
        try:
            check(subject)
        except Exception as error:
            cause = error if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            raise AssertionError(f'{type(model).__name__} breaks "{title}": {cause}') from error


def _check_batched(model: BaseModel) -> None:
    """Each row alone, against all rows in a batch that is padded with noise."""
    advice = "Mask the padding, and let no row see another."
    batch = _batch(model)
    rows = [_rows(model, batch, slice(index, index + 1), trim=True) for index in range(len(_ROW_SHARES))]
    for engine in _engines(model):
        if not engine.own_method:
            together, counts = engine.encode(batch.inputs)
            for index, row in enumerate(rows):
                (alone,), (count,) = engine.encode(row.inputs)
                _require(count == counts[index], f"a clip has {count} frames alone, {counts[index]} in a batch.")
                what = "a clip's frames alone and in a batch"
                _require_close([together[index, :count]], [alone[:count]], _FRAME_TOLERANCE, what, advice)
        has_beam = model._overrides("recognize_beam") or (engine.head.provides("search") and not engine.own_method)
        for beam_size in (0, 2) if has_beam else (0,):
            decode = engine.with_settings(beam_size=beam_size).decode
            in_batch = [(result.text, result.times) for result in decode(batch.inputs)]
            singly = [(result.text, result.times) for row in rows for result in decode(row.inputs)]
            _require(in_batch == singly, f"a batch gives {in_batch}, and its clips alone {singly}. {advice}")
    together, *losses = (model.test_on_batch(*part, return_dict=True)["loss"] for part in (batch, *rows))
    _require_close([together], [np.mean(losses)], _FRAME_TOLERANCE, "the losses alone and in a batch", advice)


def _check_resumed(model: BaseModel) -> None:
    """Two steps, against a new model that takes the second from the first one's checkpoint."""
    data = _dataset([_batch(model)])
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (_copy(model, keras.optimizers.Adam(0.01)) for _ in range(2))
        unbroken.fit(data, epochs=2, verbose=0, callbacks=[training.Checkpoints(folder)])
        _require(unbroken.step == 2, "its loss or gradient is not finite, so it skips its steps.")
        first_checkpoint = os.path.join(folder, "checkpoints", min(os.listdir(os.path.join(folder, "checkpoints"))))
        training.Checkpoints(folder).restore(resumed, first_checkpoint)
        resumed.fit(data, verbose=0)
        advice = "Draw random numbers with a keras.random.SeedGenerator, and keep all other state in weights."
        _require_close(resumed.get_weights(), unbroken.get_weights(), _WEIGHT_TOLERANCE, "the weights", advice)
        if registry.name_of(type(model)):
            loaded = load(os.path.join(folder, "last.keras")).get_weights()
            _require_close(loaded, unbroken.get_weights(), 0, "the saved and the loaded weights", "")


def _check_distributed(model: BaseModel) -> None:
    """One update from a whole batch, against one from its parts: accumulated, and on two devices if there are two."""
    pairs = [found[:2] for found in map(tf.config.list_logical_devices, ("GPU", "CPU")) if len(found) > 1]
    names = [device.name for device in pairs[0]] if pairs else []
    strategy = make_strategy(TrainingSettings(epochs=1, devices=names)) if names else tf.distribute.get_strategy()
    # Batch statistics are shared among replicas, but cannot be among accumulated batches.
    accumulates = not (names and model._step_runner.statistics())
    parts = [slice(0, 4), slice(4, 5)] if accumulates else [slice(0, 5)]

    def updated(parts: list[slice], **options: Any) -> list[np.ndarray]:
        # Adam would hide a wrong factor in the gradient.
        copy = _copy(model, keras.optimizers.SGD(0.01), accumulate_steps=len(parts), **options)
        _switch_off_randomness(copy, and_statistics=accumulates)
        copy.fit(_dataset([_rows(model, _batch(model), part) for part in parts]), verbose=0)
        _require(copy.step == 1, "its loss or gradient is not finite, so it skips its step.")
        return copy.get_weights()

    whole = updated([slice(0, 5)])
    with strategy_scope(strategy):
        divided = updated(parts, run_eagerly=False)
    advice = "Give one loss for each row, and use tfasr.layers.MaskedBatchNorm for batch statistics."
    _require_close(divided, whole, _WEIGHT_TOLERANCE, "the weights after one update", advice)


def _check_streamed(model: BaseModel) -> None:
    """A clip in uneven pieces, against the clip as a whole."""
    if len(model.input_specs) > 2:  # a stream carries only audio
        return
    inputs = _rows(model, _batch(model), slice(0, 1)).inputs
    samples, rate = inputs["audio"][0], model.sample_rate
    for engine in _engines(model):
        recognizer = Recognizer(model, beam_size=0, head=engine.settings.head)
        stream = recognizer.stream(sample_rate=rate)
        for piece in np.split(samples, [1, 8, len(samples) // 3, len(samples) // 2]):
            stream.feed(piece)
        streamed, whole = (
            (transcript.text, [word.start for word in transcript.words])
            for transcript in (stream.finish(), recognizer.transcribe(samples, sample_rate=rate))
        )
        _require(streamed == whole, f"a stream gives {streamed}, and the whole clip {whole}.")
        if decoder := engine.chunk_decoder():  # an untrained model may say nothing, so its scores are compared too
            chunks = np.split(samples, range(decoder.chunk_samples, len(samples), decoder.chunk_samples))
            by_chunk = np.concatenate([decoder.decode(chunk).frame_scores for chunk in chunks])
            (at_once,) = signatures.whole(engine, inputs)["frame_scores"].numpy()
            count, advice = min(len(by_chunk), len(at_once)), "stream() must give the frames that call() gives."
            _require_close([by_chunk[:count]], [at_once[:count]], 10 * _FRAME_TOLERANCE, "the frame scores", advice)


def _check_exported(model: BaseModel, formats: list[str]) -> None:
    inputs = _batch(model).inputs
    for engine in _engines(model):
        model.decoding = engine.settings
        live = [result.text for result in engine.decode(inputs)]
        for format in formats:
            with tempfile.TemporaryDirectory() as folder:
                model.export(path := os.path.join(folder, f"model{SUFFIXES.get(format, '')}"), format)
                exported = [result.text for result in load_export(path).decode(inputs)]
            _require(exported == live, f"the {format} export gives {exported}, and the live model {live}.")


def _engines(model: BaseModel) -> Iterator[LiveEngine]:
    """A greedy engine for each way in which the model decodes."""
    for head in model.heads if isinstance(model, SpeechModel) else [None]:
        yield LiveEngine(model, model.decoding.for_greedy().replace(head=head))


def _copy(model: BaseModel, optimizer: Any = None, **options: Any) -> BaseModel:
    """A float32 copy, compiled with the model's own loss. Eager steps spare the time of tracing."""
    with precision_scope("float32"):
        copy = saving.copy_of(model)
    if model.compiled:
        options = {"loss": model.loss, "loss_weights": model._step_runner.objective.weights, **options}
    copy.compile(optimizer, **{"run_eagerly": True, **options})
    return copy


def _switch_off_randomness(model: BaseModel, *, and_statistics: bool) -> None:
    """Each replica draws its own dropout masks by design, so random layers are made to run as in inference."""

    def as_in_inference(call: Callable[..., Any]) -> Callable[..., Any]:
        return functools.wraps(call)(lambda *args, **kwargs: call(*args, **kwargs | accepted(call, training=False)))

    statistics = set(map(id, model._step_runner.statistics())) if and_statistics else set()
    for layer in keras_private.layers_by_key(model).values():
        attributes = list(vars(layer).values())
        if isinstance(layer, Dropout):  # the Conformer draws its masks without calling it
            layer.rate = 0.0
        if any(isinstance(value, keras.random.SeedGenerator) or id(value) in statistics for value in attributes):
            keras_private.set_untracked(layer, call=as_in_inference(layer.call))


def _batch(model: BaseModel) -> _Batch:
    """Rows of unequal lengths with one or two labels each. Each is a pulsing buzz, and its padding is loud noise."""
    random, rows, rate = np.random.default_rng(0), len(_ROW_SHARES), model.sample_rate
    width = model.input_specs["audio"].shape[1] or int(min(model._longest_seconds() or 1.2, 1.2) * rate)
    time = np.arange(width) / rate
    lengths = (np.array(_ROW_SHARES) * width).astype(np.int32)
    pitch = random.uniform(100, 300, (rows, 1)) * (time + 0.3 * time**2)
    buzz = 0.3 * (pitch % 1 - 0.5) * np.sin(np.pi * 3 * time) ** 2 + random.normal(0, 0.01, pitch.shape)
    audio = np.where(np.arange(width) < lengths[:, None], buzz, random.normal(0, 0.5, pitch.shape))
    inputs = {
        name: np.zeros([rows, *(size or 1 for size in spec.shape[1:])], spec.dtype.as_numpy_dtype)
        for name, spec in model.input_specs.items()
    }
    tokens = [token for token, piece in enumerate(model.tokenizer.piece_bytes) if token and piece.strip()]
    labels = random.choice(tokens, (rows, 2)).astype(np.int32)
    y_true = {"labels": labels, "labels_length": np.array([2, 1, 1, 2, 1], np.int32)}
    return _Batch({**inputs, "audio": audio.astype(np.float32), "audio_length": lengths}, y_true)


def _rows(model: BaseModel, batch: _Batch, rows: slice, *, trim: bool = False) -> _Batch:
    """Some rows, as plain NumPy dicts. With `trim`, one row loses its padding."""
    inputs, y_true = ({name: values[rows] for name, values in part.items()} for part in batch)
    if trim:
        audio = inputs["audio"][:, : inputs["audio_length"][0]]
        y_true["labels"] = y_true["labels"][:, : y_true["labels_length"][0]]
        fixed = model.input_specs["audio"].shape[1] or audio.shape[1]
        inputs["audio"] = np.pad(audio, [(0, 0), (0, fixed - audio.shape[1])])
    return _Batch(inputs, y_true)


def _dataset(batches: list[_Batch]) -> tf.data.Dataset:
    return functools.reduce(tf.data.Dataset.concatenate, (tf.data.Dataset.from_tensors(tuple(b)) for b in batches))


def _as_list(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _require_close(actual: Iterable[Any], expected: Iterable[Any], tolerance: float, what: str, advice: str) -> None:
    for one, other in zip(actual, expected, strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        gap = np.abs(np.subtract(one, other, where=one != other, out=np.zeros_like(one))).max(initial=0)
        scale = np.abs(other[np.isfinite(other)]).max(initial=1)
        _require(gap <= tolerance * scale, f"{what} differ by {gap:.3g}. {advice}")
