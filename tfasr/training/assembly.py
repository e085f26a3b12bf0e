"""From a recipe's settings to a tokenizer, a model and an optimizer."""

import logging
from typing import Any

import keras

from tfasr import optimization
from tfasr.config import training as settings
from tfasr.config.recipe import Recipe, TokenizerSection
from tfasr.corpora import Manifest
from tfasr.errors import ConfigError
from tfasr.loading import load, pretrained
from tfasr.models import BaseModel, SpeechModel
from tfasr.models.precision import precision_scope
from tfasr.tokenizers import CharacterTokenizer, SentencePieceTokenizer, Tokenizer
from tfasr.training.transfer import copy_weights

logger = logging.getLogger(__name__)

_schedules = keras.optimizers.schedules
_DEFAULT_RATE = settings.TransformerRate(peak=1e-3, warmup_steps=300)
_WARM_UPS = {
    "transformer": optimization.Transformer,
    "exponential": optimization.Exponential,
    "cosine": optimization.Cosine,
}
_KERAS_OWN = {
    "piecewise": _schedules.PiecewiseConstantDecay,
    "cosine_restarts": _schedules.CosineDecayRestarts,
    "polynomial": _schedules.PolynomialDecay,
}


def build_model(recipe: Recipe, train: Manifest | None = None) -> SpeechModel:
    """The model as a new run starts with it: built, with a tokenizer of `data.train`, and not compiled."""
    start, tokenizer = recipe.model.init_from, None
    if recipe.tokenizer or not start:
        tokenizer = _train_tokenizer(recipe.tokenizer or TokenizerSection(), train or Manifest.read(recipe.data.train))
    keras.utils.set_random_seed(recipe.seed)
    is_pretrained = bool(start and pretrained.is_pretrained(start))
    if start and is_pretrained:  # it may have no vocabulary of its own, as XLS-R has not
        source: BaseModel | None = pretrained.load_pretrained(start, tokenizer=tokenizer)
    else:
        source = load(start) if start else None
    if source is not None and not isinstance(source, SpeechModel):
        raise ConfigError(f"model.init_from holds a {type(source).__name__}. A recipe can train only a SpeechModel.")
    chosen = recipe.model.resolve(source.settings if source else None)
    if source and source.sample_rate != chosen.sample_rate:
        raise ConfigError(
            f"model.sample_rate is {chosen.sample_rate}, but model.init_from was trained at {source.sample_rate}. "
            "Set it to null: the audio is resampled as it is read."
        )
    arguments = chosen.to_dict()
    if chosen.heads.transducer and "noise_seed" not in chosen.heads.transducer.model_fields_set:
        arguments["heads"]["transducer"]["noise_seed"] = recipe.seed
    with precision_scope(recipe.training.precision):
        model = SpeechModel(tokenizer or source.tokenizer, **arguments)  # type: ignore[union-attr]
        model.make()
    if source:
        copy_weights(source, model, encoder_only=is_pretrained and recipe.tokenizer is not None)
    return model


def _train_tokenizer(section: TokenizerSection, train: Manifest) -> Tokenizer:
    if section.type == "characters":
        return CharacterTokenizer.train(train.texts, normalization=section.normalization)
    return SentencePieceTokenizer.train(train.texts, **section.model_dump(exclude={"type"}))


def has_groups(training: settings.TrainingSettings) -> bool:
    return bool(training.encoder_optimizer or training.freeze_encoder_steps)


def build_optimizer(
    training: settings.TrainingSettings, *, width: int, last_step: int | None
) -> keras.optimizers.Optimizer:
    """`width` and `last_step` stand in where a schedule names no width or end of its own."""
    heads = _optimizer(training.optimizer, _schedule(training.optimizer, width, last_step))
    if not has_groups(training):
        return heads
    own = training.encoder_optimizer or training.optimizer
    rate = optimization.FrozenAtFirst(_schedule(own, width, last_step), steps=training.freeze_encoder_steps)
    return optimization.with_encoder_optimizer(encoder=_optimizer(own, rate), heads=heads)


def _optimizer(chosen: settings.OptimizerSettings, rate: Any) -> keras.optimizers.Optimizer:
    decay, clip = chosen.weight_decay, chosen.clip_norm
    if chosen.type == "sgd":
        return keras.optimizers.SGD(rate, momentum=chosen.momentum, weight_decay=decay or None, global_clipnorm=clip)
    shared = {"global_clipnorm": clip, **chosen.model_dump(include={"beta_1", "beta_2", "epsilon"})}
    if chosen.type == "adam":
        return optimization.Adam(rate, l2=decay or 0.0, **shared)
    kind = optimization.Muon if chosen.type == "muon" else optimization.AdamW
    return kind(rate, weight_decay=0.01 if decay is None else decay, **shared)


def _schedule(optimizer: settings.OptimizerSettings, width: int, last_step: int | None) -> Any:
    rate = settings.ConstantRate(value=optimizer.learning_rate) if optimizer.learning_rate else optimizer.schedule
    rate = rate or _DEFAULT_RATE
    if isinstance(rate, settings.ConstantRate):
        # As a plain number it would be a variable, and a checkpoint would undo a change to it.
        return _schedules.ExponentialDecay(rate.value, decay_steps=1, decay_rate=1.0)
    if not isinstance(rate, settings.WarmUpRate):
        return _KERAS_OWN[rate.type](**rate.model_dump(mode="json", exclude={"type"}))
    arguments = rate.model_dump(exclude={"type", "factor", "width"})
    arguments["peak"] = rate.peak or rate.factor * ((rate.width or width) * rate.warmup_steps) ** -0.5
    if "end_step" in arguments:
        arguments["end_step"] = arguments["end_step"] or last_step
        if not arguments["end_step"]:
            raise ConfigError(
                f"The {rate.type} schedule needs an end: set its 'end_step', or training.epochs or steps."
            )
    return _WARM_UPS[rate.type](**arguments)
