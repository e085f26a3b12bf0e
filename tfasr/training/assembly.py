"""From a recipe's settings to a tokenizer, a model and an optimizer."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import keras

from tfasr import language_models, optimization, registry, storage
from tfasr.config import training as settings
from tfasr.config.decoding import DecodingSettings
from tfasr.config.keywords import given_keywords
from tfasr.config.model import DEFAULT_MODEL, model_settings
from tfasr.config.recipe import Recipe, TokenizerSection, differences
from tfasr.config.settings import Settings
from tfasr.corpora import Manifest
from tfasr.corpora.mixing import read_corpora
from tfasr.errors import ConfigError, ModelError, excerpt, without_secrets
from tfasr.loading import load, pretrained
from tfasr.models import BaseModel, SpeechModel, lora, saving
from tfasr.models.engine import LiveEngine
from tfasr.models.precision import precision_scope
from tfasr.tokenizers import ExtendedTokenizer, SentencePieceTokenizer, Tokenizer
from tfasr.tokenizers.extended import with_normalization
from tfasr.training import checkpoint_files
from tfasr.training.transfer import copy_weights

logger = logging.getLogger(__name__)

_FIXED_KEYS = ("seed", "model", "tokenizer", "training.optimizer.type", "training.encoder_optimizer.type")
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


def build_model(recipe: Recipe, train: Manifest | None = None) -> BaseModel:
    """The model as a new run starts with it: built, with a tokenizer of `data.train`, and not compiled."""
    start, section, tokenizer = recipe.model.init_from, recipe.tokenizer or TokenizerSection(), None
    keeps_vocabulary = bool(start) and (section.extend or not recipe.tokenizer)

    def texts() -> list[str]:
        return (train or read_corpora(recipe.data.train)).texts

    if not keeps_vocabulary:
        tokenizer = _make_tokenizer(section, texts)
    keras.utils.set_random_seed(recipe.seed)
    is_pretrained = bool(start and pretrained.is_pretrained(start))
    if start and is_pretrained:  # it may have no vocabulary of its own, as XLS-R has not
        source: BaseModel | None = pretrained.load_pretrained(start, tokenizer=tokenizer)
    else:
        source = load(start) if start else None
    if source:
        source.merge_lora()
        if keeps_vocabulary:
            tokenizer = _extended(source.tokenizer, section, texts()) if section.extend else source.tokenizer
    chosen = recipe.model.resolve(source and settings_of(source))
    arguments = given_keywords(chosen)
    if "heads" in arguments:
        arguments["heads"] = {name: _seeded(head, recipe.seed) for name, head in chosen.heads if head}
    with precision_scope(recipe.training.precision):
        model = registry.find("model", chosen.type)(tokenizer, **arguments)
        model.make()
    untrained: list[str] = []
    if source:
        if source.sample_rate != model.sample_rate:
            raise ConfigError(
                f"model.sample_rate is {model.sample_rate}, but model.init_from was trained at {source.sample_rate}. "
                "Set it to null: the audio is resampled as it is read."
            )
        report = copy_weights(source, model, encoder_only=is_pretrained and not keeps_vocabulary)
        untrained = [line.split(" ")[0].rpartition("/")[0] for line in report.missing + report.misshapen]
        _inherit_decoding(model, source)
        del source
        gc.collect()  # a model refers to itself, and would hold its gigabytes until Python's next full collection
    if recipe.model.lora:  # an adapter cannot stand in for weights that were never trained
        model._add_adapters(lora.choose_layers(model, recipe.model.lora, also_train=untrained))
    return model


def settings_of(model: BaseModel) -> dict[str, Any]:
    """A model's type and settings, as a recipe's `model` section would give them."""
    kind, values = registry.name_of(type(model)), model._arguments.values
    if not kind and isinstance(model, SpeechModel):
        kind, values = DEFAULT_MODEL, model.settings.to_dict()
    if not kind:
        raise ConfigError(f'To train a {type(model).__name__} by a recipe, decorate it with @tfasr.register("a_name").')
    known = model_settings(kind).model_fields
    return {"type": kind, **{key: value for key, value in values.items() if key in known}}


def _seeded(head: Settings, seed: int) -> dict[str, Any]:
    """A head's `noise_seed`, if it has one and the recipe gives none, is the run's seed."""
    unset = "noise_seed" in type(head).model_fields.keys() - head.model_fields_set
    return head.to_dict() | ({"noise_seed": seed} if unset else {})


def _extended(tokenizer: Tokenizer, section: TokenizerSection, texts: list[str]) -> Tokenizer:
    kept = with_normalization(tokenizer, section.normalization or tokenizer.normalization)
    extended = ExtendedTokenizer.extend(kept, texts)
    added = b"".join(extended.piece_bytes[kept.vocab_size :]).decode()
    logger.info("Added %d characters to the vocabulary%s", len(added), f": {excerpt(added)}." if added else ".")
    return extended


def _make_tokenizer(section: TokenizerSection, texts: Callable[[], list[str]]) -> Tokenizer:
    if section.path and section.type == "sentencepiece":
        model = storage.read_bytes(section.path)
        try:
            return SentencePieceTokenizer(model, normalization=section.normalization)
        except ModelError as error:
            raise ConfigError(f"tokenizer.path, {section.path}: {error}") from error
    cls, keywords = registry.find("tokenizer", section.type), given_keywords(section.resolve())
    return cls.train(texts(), **keywords) if hasattr(cls, "train") else cls(**keywords)


def _inherit_decoding(model: BaseModel, source: BaseModel) -> None:
    """Takes over the stored beam and language models, as far as they still fit."""
    values = source.decoding.model_dump()
    if values["head"] not in getattr(model, "heads", ()):
        values["head"] = None
    same_tokens = model.tokenizer.piece_bytes == source.tokenizer.piece_bytes
    for field in DecodingSettings.FILE_FIELDS:
        if values[field] and not same_tokens:
            logger.warning("The %s of model.init_from is left behind, because the vocabulary is new.", field)
        values[field] = (
            saving.adopt_language_model(model, field, values[field]) if values[field] and same_tokens else None
        )
    model.decoding = DecodingSettings.parse(values)


def set_decoding(model: BaseModel, recipe: Recipe, manifest: Manifest) -> None:
    """The recipe's `decoding`, on top of what the model took over from `init_from`."""
    given = recipe.decoding.model_dump(exclude={"train_lm"}, exclude_unset=True)
    if ngram := recipe.decoding.train_lm:
        given["lm"] = saving.scratch_path(model, "ngram.arpa")
        texts = [model.tokenizer.normalize(text) for text in manifest.texts]
        tokenizer = model.tokenizer if ngram.unit == "tokens" else None
        language_models.train_ngram(texts, given["lm"], order=ngram.order, tokenizer=tokenizer)
    inherited = model.decoding.model_dump(exclude_defaults=True) if recipe.model.init_from else {}
    model.decoding = DecodingSettings.parse({**inherited, **given})
    # A wrong head or language model should fail now, not when the finished model is first used.
    LiveEngine(model, model.decoding).with_settings()


def resumed_model(recipe: Recipe, checkpoint: storage.PathLike) -> BaseModel:
    """The checkpoint's model without its weights, once it is clear that the recipe still describes it."""
    state, description = checkpoint_files.read_state(checkpoint)
    if (stored := state["parts"].get("StoredRecipe")) is None:
        raise ConfigError(f"{checkpoint} was not written by a recipe. To start from its weights, use model.init_from.")
    before = Recipe.parse(stored, source=str(checkpoint))
    with precision_scope(recipe.training.precision):
        model = registry.find("model", before.model.type or DEFAULT_MODEL).from_config(description["config"])
        model.make()
    if adapters := description.get("build_config", {}).get("lora"):
        model._add_adapters(adapters)
    changes = differences(written_out(before, model), written_out(recipe, model))
    lines = {key: f"{key}: {old} -> {new}" for key, (old, new) in changes.items()}
    fixed = [line for key, line in lines.items() if f"{key}.".startswith(tuple(f"{name}." for name in _FIXED_KEYS))]
    if has_groups(before.training) != has_groups(recipe.training):
        fixed.append("training.encoder_optimizer and freeze_encoder_steps: whether the encoder has its own optimizer")
    old, new = ((run.training.encoder_optimizer or run.training.optimizer).type for run in (before, recipe))
    if old != new and not fixed:
        fixed.append(f"training.encoder_optimizer.type: {old} -> {new}")
    if fixed:
        raise ConfigError(
            f"{recipe.run_dir} holds a run in which these cannot change: {'; '.join(fixed)}. "
            "Use another run_dir, with model.init_from to start from this one's weights."
        )
    if lines:
        logger.warning("Changed since the checkpoint: %s.", "; ".join(lines.values()))
    if recipe.model.init_from and model._lm_files.awaited:
        _inherit_decoding(model, load(checkpoint))
    return model


def written_out(recipe: Recipe, model: BaseModel) -> dict[str, Any]:
    """The recipe with its model written out, so that a run's own config.yaml equals the recipe that it came from."""
    chosen = recipe.model.resolve(settings_of(model) if recipe.model.init_from else None).to_dict()
    adapters = {"lora": recipe.model.lora.to_dict()} if recipe.model.lora else {}
    return without_secrets({**recipe.resolved(), "model": {"init_from": recipe.model.init_from, **adapters, **chosen}})


def has_groups(training: settings.TrainingSettings) -> bool:
    return bool(training.encoder_optimizer or training.freeze_encoder_steps)


def build_optimizer(
    training: settings.TrainingSettings, *, width: int | None, last_step: int | None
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


def _schedule(optimizer: settings.OptimizerSettings, width: int | None, last_step: int | None) -> Any:
    rate = settings.ConstantRate(value=optimizer.learning_rate) if optimizer.learning_rate else optimizer.schedule
    rate = rate or _DEFAULT_RATE
    if isinstance(rate, settings.ConstantRate):
        # As a plain number it would be a variable, and a checkpoint would undo a change to it.
        return _schedules.ExponentialDecay(rate.value, decay_steps=1, decay_rate=1.0)
    if not isinstance(rate, settings.WarmUpRate):
        return _KERAS_OWN[rate.type](**rate.model_dump(mode="json", exclude={"type"}))
    arguments = rate.model_dump(exclude={"type", "factor", "width"})
    if not (width := rate.width or width) and not rate.peak:
        raise ConfigError(f"This model has no encoder width, so give the {rate.type} schedule a 'peak' or a 'width'.")
    arguments["peak"] = rate.peak or rate.factor * ((width or 1) * rate.warmup_steps) ** -0.5
    if "end_step" in arguments:
        arguments["end_step"] = arguments["end_step"] or last_step
        if not arguments["end_step"]:
            raise ConfigError(
                f"The {rate.type} schedule needs an end: set its 'end_step', or training.epochs or steps."
            )
    return _WARM_UPS[rate.type](**arguments)
