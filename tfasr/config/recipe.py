"""A recipe: everything that a training run needs, from one YAML file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, create_model, field_validator, model_validator

from tfasr import storage
from tfasr.config.data import Augmentation, Corpora, parse_corpora
from tfasr.config.decoding import DecodingSettings
from tfasr.config.lora import LoraSettings
from tfasr.config.model import DEFAULT_MODEL, merged, model_settings, preset, tokenizer_settings
from tfasr.config.settings import Settings, SettingsError
from tfasr.config.shipped import find_recipe
from tfasr.config.training import TrainingSettings
from tfasr.config.yaml_files import apply_overrides, read_yaml
from tfasr.errors import ConfigError

FORMAT_VERSION = 1
_SUBWORD_KEYS = ("vocab_size", "algorithm", "byte_fallback")


class ModelSection(Settings):
    """Holds the model's settings unparsed, since they are only changes to those of a preset or of `init_from`."""

    model_config = ConfigDict(extra="allow")  # the keywords of a user's own type

    type: str | None = None
    preset: str | None = None
    init_from: str | None = None
    lora: LoraSettings | None = None
    sample_rate: PositiveInt | None = None
    encoder: dict[str, Any] = Field(default_factory=dict)
    heads: Any = None
    _merges_heads: bool = False  # `heads` comes from dotted overrides alone, and so changes those of `init_from`

    @field_validator("encoder", mode="before")
    @classmethod
    def _type_alone(cls, encoder: Any) -> Any:
        return {"type": encoder} if isinstance(encoder, str) else encoder

    def resolve(self, source: Mapping[str, Any] | None = None) -> Any:
        """The validated settings. `source` holds the type and settings of the model in `init_from`."""
        kind = self.type or (source or {}).get("type", DEFAULT_MODEL)
        values: dict[str, Any] = dict(source if source and source["type"] == kind else {"type": kind})
        if self.preset or self.encoder:
            encoder = preset(self.preset, {}) if self.preset else values.get("encoder", {})
            is_other = "type" in encoder and self.encoder.get("type", encoder["type"]) != encoder["type"]
            values["encoder"] = merged({} if is_other else encoder, self.encoder)
        if self.heads is not None:
            values["heads"] = merged(values.get("heads", {}), self.heads) if self._merges_heads else self.heads
        values |= {"sample_rate": self.sample_rate} if self.sample_rate else {}
        return _parse_section("model", model_settings, kind, merged(values, self.model_extra or {}))


def _parse_section(key: str, settings_of: Callable[[str], type[Settings]], kind: str, values: Any) -> Any:
    """Validates a section whose keys depend on its type. Errors name the keys from the top of the recipe."""
    try:
        fields: dict[str, Any] = {key: settings_of(kind)}
    except ConfigError as error:
        raise SettingsError.of([(f"{key}.type", f"'{key}.type': {error}")]) from None
    return getattr(create_model("recipe", __base__=_Root, **fields).parse({key: values}), key)


class _Root(Settings):
    @classmethod
    def _dotted_keys(cls) -> Iterator[str]:
        yield from super()._dotted_keys()
        yield from Recipe._dotted_keys()  # a misplaced key may belong to any section


class TokenizerSection(Settings):
    """The keys of tfasr's own tokenizers, and any that a user's own takes."""

    model_config = ConfigDict(extra="allow")

    type: str = "sentencepiece"
    extend: bool = False  # keeps the vocabulary of `model.init_from`, and adds the characters that it lacks
    path: str | None = None  # of a SentencePiece model to use, in place of training one
    vocab_size: PositiveInt = 256
    algorithm: Literal["bpe", "unigram"] = "bpe"
    byte_fallback: bool = False
    normalization: tuple[Literal["lower", "upper", "punctuation"], ...] = ()

    def resolve(self) -> Any:
        """The validated keywords for the type's `train`, or else for its constructor."""
        given = self.model_dump(exclude_unset=True, exclude={"extend", *(() if self.path else ("path",))})
        if self.type == "characters":  # a run's config.yaml lists the subword keys for it too
            given = {key: value for key, value in given.items() if key not in _SUBWORD_KEYS}
        return _parse_section("tokenizer", tokenizer_settings, self.type, given)

    def written_out(self) -> dict[str, Any]:
        """Every setting that counts. A vocabulary that exists already has only a normalization."""
        if not (self.extend or (self.path and self.type == "sentencepiece")):
            return self.resolve().to_dict()
        return self.model_dump(mode="json", include={"extend" if self.extend else "path", "normalization"})

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.extend or (self.path and self.type == "sentencepiece"):
            own = "extend" if self.extend else "path"
            if unused := sorted(self.model_dump(exclude_defaults=True).keys() - {own, "type", "normalization"}):
                raise ValueError(f"'{own}' takes a vocabulary that exists, so '{unused[0]}' has no use. Remove one.")
        return self

    @field_validator("normalization", mode="before")
    @classmethod
    def _joined_by_commas(cls, steps: Any) -> Any:
        """As `--normalize` takes them."""
        if not isinstance(steps, str):
            return steps
        return () if steps == "none" else steps.replace(",", " ").split()


class DataSection(Settings):
    train: Corpora
    validation: dict[str, str] = Field(default_factory=dict)  # a lone path is the set named ""
    batch_seconds: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    max_duration: PositiveFloat | None = 40.0
    on_bad_clip: Literal["skip", "error"] = "skip"
    cache_megabytes: float = Field(default=0, ge=0)
    augmentation: Augmentation | None = None

    @field_validator("train", mode="before")
    @classmethod
    def _corpora(cls, train: Any) -> Any:
        return parse_corpora(train)

    @field_validator("validation", mode="before")
    @classmethod
    def _lone_path(cls, validation: Any) -> Any:
        return {"": validation} if isinstance(validation, str) and validation else validation or {}


class NgramSettings(Settings):
    order: int = Field(default=3, ge=1, le=10)
    unit: Literal["words", "tokens"] = "words"


class DecodingSection(DecodingSettings):
    train_lm: NgramSettings | None = None  # an n-gram of the training transcripts, which becomes `lm`

    @model_validator(mode="after")
    def _one_first_lm(self) -> Self:
        if self.train_lm and self.lm:
            raise ValueError("'train_lm' takes the place of 'lm'. Give the other one as 'second_lm'.")
        return self


class Recipe(Settings):
    version: int = FORMAT_VERSION
    run_dir: str = Field(min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**31)
    model: ModelSection = ModelSection()
    tokenizer: TokenizerSection | None = None  # that of `model.init_from`, or else the defaults
    data: DataSection
    training: TrainingSettings
    decoding: DecodingSection = DecodingSection()

    @model_validator(mode="before")
    @classmethod
    def _known_version(cls, values: Any) -> Any:
        version = values.get("version", FORMAT_VERSION) if isinstance(values, Mapping) else FORMAT_VERSION
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ValueError(f"its version is {version}, but this tfasr reads up to {FORMAT_VERSION}. Upgrade tfasr.")
        return values

    @model_validator(mode="after")
    def _types_take_their_keys(self) -> Self:
        """Runs last, since finding a type imports TensorFlow."""
        if self.tokenizer:
            if self.tokenizer.extend and not self.model.init_from:
                raise ValueError("'tokenizer.extend' adds to the vocabulary of 'model.init_from'. Give that too.")
            self.tokenizer.written_out()
        if not self.model.init_from:  # otherwise its settings are known only once it is loaded
            self.model.resolve()
        return self

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included, as `read_recipe` would take it."""
        values = self.to_dict()
        if self.tokenizer:
            values["tokenizer"] = self.tokenizer.written_out()
        if self.model.init_from:  # what is left out comes from that model
            values["decoding"] = self.decoding.model_dump(mode="json", exclude_unset=True)
        if list(self.data.validation) == [""]:
            values["data"]["validation"] = self.data.validation[""]
        return values


def read_recipe(path: storage.PathLike, overrides: Iterable[str] = ()) -> Recipe:
    """Reads and validates a recipe, after `KEY=VALUE` overrides such as "training.epochs=10".

    `path` is a YAML file or, where there is no such file, the name of a shipped recipe, such as "fsdd_ctc".
    """
    written, overrides = read_yaml(find_recipe(path)), list(overrides)
    values = dict(written)
    apply_overrides(values, overrides)
    try:
        recipe = Recipe.parse({key: value for key, value in values.items() if value is not None})
    except SettingsError as error:
        lines = (f"{_origin(key, str(path), written, overrides)}: {line}" for key, line in error.problems)
        raise ConfigError("\n".join(lines)) from None
    in_file = isinstance(written.get("model"), Mapping) and written["model"].get("heads") is not None
    replaced = any(override.partition("=")[0].strip() in ("model", "model.heads") for override in overrides)
    recipe.model._merges_heads = bool(recipe.model.init_from and recipe.model.heads) and not (in_file or replaced)
    return recipe


def _origin(key: str, path: str, written: Mapping[str, Any], overrides: list[str]) -> str:
    """What gave a dotted key its value: the file, an override, or for a whole section both."""
    given = [(override.partition("=")[0].strip(), override) for override in overrides]
    if whole := [override for name, override in given if f"{key}.".startswith(f"{name}.")]:
        return f"The override '{whole[-1]}'"
    if not (inside := [f"'{override}'" for name, override in given if name.startswith(f"{key}.")]):
        return path
    section: Any = written
    for name in key.split("."):
        section = section.get(name) if isinstance(section, Mapping) else None
    named = f"override{'s' * (len(inside) > 1)} {', '.join(inside)}"
    return f"The {named}" if section is None else f"{path} with the {named}"


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """The old and new value of each dotted key that differs."""
    found = {}
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found.update(differences(before, after, f"{prefix}{key}."))
        elif before != after:
            found[f"{prefix}{key}"] = before, after
    return found
