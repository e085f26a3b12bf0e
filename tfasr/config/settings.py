"""The base of all settings: frozen, with unknown keys refused and errors in plain words."""

import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Self

import pydantic

from tfasr.errors import ConfigError, suggest

if typing.TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(pydantic.BaseModel)


class _ParsedOnCall(ModelMetaclass):
    """Gives `Settings(...)` the errors of `parse`. An `__init__` would also run for each nested section."""

    def __call__(cls: Any, **values: Any) -> Any:
        return cls.parse(values)


class Settings(pydantic.BaseModel, metaclass=_ParsedOnCall):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | Self, *, source: str = "") -> Self:
        """Validates `values`. `source` names where they came from, for the error."""
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(_describe(cls, problem) for problem in error.errors())
            raise ConfigError("\n".join(f"{source}: {line}" if source else line for line in problems)) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with `changes`."""
        return self.parse({**self.model_dump(), **changes})

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def _describe(root: type[Settings], problem: Mapping[str, Any]) -> str:
    keys, siblings = _locate(root, problem["loc"])
    key = ".".join(keys)
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {suggest(keys[-1], siblings)}"
    if problem["type"] == "missing":
        return f"'{key}' is required."
    if problem["type"] == "union_tag_invalid":
        valid = problem["ctx"]["expected_tags"].replace("'", "").split(", ")
        return f"unknown '{key}.type': '{problem['ctx']['tag']}'. {suggest(problem['ctx']['tag'], valid)}"
    if problem["type"] == "union_tag_not_found":
        return f"'{key}' needs a 'type'."
    if problem["type"] == "value_error":
        return f"'{key}': {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    wanted = "should hold keys and values" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"'{key}' {wanted[0].lower()}{wanted[1:]}, but is {problem['input']!r:.80}."


def _locate(root: type[Settings], location: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    """The keys as the user wrote them, without pydantic's union tags, and the valid keys beside the last."""
    keys: list[str] = []
    siblings: list[str] = []
    candidates = [root]
    for part in map(str, location):
        tagged = [each for each in candidates if getattr(each.model_fields.get("type"), "default", None) == part]
        if tagged:
            candidates = tagged
            continue
        keys.append(part)
        siblings = [name for each in candidates for name in each.model_fields]
        fields = [each.model_fields[part].annotation for each in candidates if part in each.model_fields]
        if fields:
            candidates = [found for annotation in fields for found in _settings_in(annotation)]
    return keys, siblings


def _settings_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        if issubclass(annotation, Settings):
            yield annotation
        return
    for argument in typing.get_args(annotation):
        yield from _settings_in(argument)
