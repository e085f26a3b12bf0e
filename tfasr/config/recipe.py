"""A recipe: everything that a training run needs, from one YAML file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from tfasr import storage
from tfasr.config.data import Augmentation
from tfasr.config.decoding import DEFAULT_BEAM_SIZE, DecodingSettings
from tfasr.config.model import ModelSettings, merged, preset
from tfasr.config.settings import Settings, SettingsError
from tfasr.config.shipped import find_recipe
from tfasr.config.training import TrainingSettings
from tfasr.config.yaml_files import apply_overrides, read_yaml
from tfasr.errors import ConfigError

FORMAT_VERSION = 1


class ModelSection(Settings):
    """`encoder` changes the settings of the preset or, without one, of the model in `init_from`."""

    preset: str | None = None
    init_from: str | None = None
    sample_rate: PositiveInt | None = None
    encoder: dict[str, Any] = Field(default_factory=dict)
    heads: Any = None

    def resolve(self, source: ModelSettings | None = None) -> ModelSettings:
        values = source.to_dict() if source else {}
        encoder = preset(self.preset, {}) if self.preset else values.get("encoder", {})
        own = {"encoder": merged(encoder, self.encoder), "heads": self.heads, "sample_rate": self.sample_rate}
        values.update({key: value for key, value in own.items() if value is not None})
        return _Rooted.parse({"model": values}).model


class _Rooted(Settings):
    """Makes errors name keys from the top of the recipe."""

    model: ModelSettings


class TokenizerSection(Settings):
    type: Literal["sentencepiece", "characters"] = "sentencepiece"
    vocab_size: PositiveInt = 256
    algorithm: Literal["bpe", "unigram"] = "bpe"
    byte_fallback: bool = False
    normalization: tuple[Literal["lower", "upper", "punctuation"], ...] = ()

    @field_validator("normalization", mode="before")
    @classmethod
    def _joined_by_commas(cls, steps: Any) -> Any:
        """As `--normalize` takes them."""
        if not isinstance(steps, str):
            return steps
        return () if steps == "none" else steps.replace(",", " ").split()


class DataSection(Settings):
    train: str = Field(min_length=1)
    validation: dict[str, str] = Field(default_factory=dict)  # a lone path is the set named ""
    batch_seconds: PositiveFloat | None = None
    batch_size: PositiveInt | None = None
    max_duration: PositiveFloat | None = 40.0
    on_bad_clip: Literal["skip", "error"] = "skip"
    cache_megabytes: float = Field(default=0, ge=0)
    augmentation: Augmentation | None = None

    @field_validator("validation", mode="before")
    @classmethod
    def _lone_path(cls, validation: Any) -> Any:
        return {"": validation} if isinstance(validation, str) and validation else validation or {}


class NgramSettings(Settings):
    order: int = Field(default=3, ge=1, le=10)
    unit: Literal["words", "tokens"] = "words"


class DecodingSection(DecodingSettings):
    train_lm: NgramSettings | None = None  # an n-gram of the training transcripts, which becomes `lm`

    @model_validator(mode="before")
    @classmethod
    def _beam_for_trained_lm(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and values.get("train_lm"):
            if values.get("lm"):
                raise ValueError("'train_lm' takes the place of 'lm'. Give the other one as 'second_lm'.")
            return {"beam_size": DEFAULT_BEAM_SIZE, **values}
        return values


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
    def _model_is_valid(self) -> Self:
        if not self.model.init_from:  # otherwise its settings are known only once it is loaded
            self.model.resolve()
        return self

    @classmethod
    def _dotted_keys(cls) -> Iterator[str]:
        yield from super()._dotted_keys()
        yield from _Rooted._dotted_keys()  # `ModelSection` leaves the encoder's and the heads' keys open

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included, as `read_recipe` would take it."""
        values = self.to_dict()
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
        return Recipe.parse({key: value for key, value in values.items() if value is not None})
    except SettingsError as error:
        lines = (f"{_origin(key, str(path), written, overrides)}: {line}" for key, line in error.problems)
        raise ConfigError("\n".join(lines)) from None


def _origin(key: str, path: str, written: Mapping[str, Any], overrides: list[str]) -> str:
    """What gave a dotted key its value: the file, an override, or for a whole section both."""
    given = [(each.partition("=")[0].strip(), each) for each in overrides]
    if whole := [each for name, each in given if f"{key}.".startswith(f"{name}.")]:
        return f"The override '{whole[-1]}'"
    if not (inside := [f"'{each}'" for name, each in given if name.startswith(f"{key}.")]):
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
