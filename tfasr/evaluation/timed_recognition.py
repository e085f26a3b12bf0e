"""The calls that time recognition, whole and in its two halves."""

import functools

import numpy as np
import tensorflow as tf

from tfasr.evaluation.timing import NoSuchPart, Prepare, samples_of
from tfasr.inference import Recognizer
from tfasr.inference.runner import pad
from tfasr.models import BaseModel, SpeechModel, beams


def whole(recognizer: Recognizer) -> Prepare:
    model = recognizer.model
    return lambda batch: functools.partial(
        recognizer.transcribe, samples_of(batch, model), sample_rate=model.sample_rate
    )


def encoder(recognizer: Recognizer) -> Prepare:
    model = _speech_model(recognizer)
    return lambda batch: functools.partial(model.encode, pad(samples_of(batch, model)))


def decoder(recognizer: Recognizer) -> Prepare:
    model, settings = _speech_model(recognizer), recognizer.settings
    if not recognizer.has_word_times:
        raise NoSuchPart(f"{type(model).__name__} decodes inside its own recognize()")
    head = model.head(settings)
    # Not the model's scorers, which remember these very clips from recognition.
    scorers = beams.ScorerCache(model.tokenizer)

    @tf.function(
        input_signature=[tf.TensorSpec([None, None, model.encoder.width]), tf.TensorSpec([None], tf.int32)],
        autograph=False,
    )
    def texts(frames: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        if settings.beam_size:
            return beams.texts(head.search, frames, counts, settings, scorers)
        return model.tokenizer.detokenize(head.greedy(frames, counts, settings).tokens)

    def decode(frames: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return texts(frames, counts).numpy()

    return lambda batch: functools.partial(decode, *model.encode(pad(samples_of(batch, model))))


def _speech_model(recognizer: Recognizer) -> SpeechModel:
    if not isinstance(recognizer.model, SpeechModel):
        kind = type(recognizer.model).__name__ if isinstance(recognizer.model, BaseModel) else "an export"
        raise NoSuchPart(f"{kind} has no separate encoder and decoder")
    return recognizer.model
