"""Compares lines of tests/surface.txt, to tell an addition from a change that would break a user's program."""

import ast
import re
from collections.abc import Iterable

_CLASS = re.compile(r"(?P<name>tfasr\.[\w.]+): class\((?P<bases>.*)\)")
_FUNCTION = re.compile(r"(?P<name>tfasr\.[\w.]+)(?P<parameters>\(.*\))")
_CONFIG_KEY = re.compile(r"(?P<name>config [^:]+): (?P<types>.*?) = (?P<default>.*)")
_FLAG = re.compile(
    r"(?P<name>tfasr(?: [a-z][a-z-]*)*? (?:argument \d+:|--[\w-]+))(?P<aliases>(?:, -[\w-]+)*)"
    r"(?: (?!required\b)(?P<takes>[\w|-]+))?(?P<repeats> \.\.\.)?(?P<required> required)?(?: = (?P<default>.*))?"
)
_BUILT_IN_TYPES = {"bool", "float", "int", "null", "section", "str"}


def broken_lines(pinned: Iterable[str], current: Iterable[str]) -> list[str]:
    """Lists what would break programs written against the pin: each line that is gone or changed, and each new
    requirement of an old command."""
    pinned, current = set(pinned), set(current)
    added = current - pinned
    broken = [old for old in pinned - current if not any(_extends(old, new) for new in current)]
    old_flags = {match["name"] for match in map(_FLAG.fullmatch, pinned) if match}
    old_commands = set(map(_command, old_flags))
    for flag in filter(None, map(_FLAG.fullmatch, added)):
        if flag["required"] and flag["name"] not in old_flags and _command(flag["name"]) in old_commands:
            broken.append(flag.string)
    return sorted(broken)


def _command(flag: str) -> str:
    return re.split(" --| argument ", flag)[0]


def _extends(old_line: str, new_line: str) -> bool:
    """Whether `new_line` describes the same thing as `old_line`, and allows all that it allowed."""
    rules = {_CLASS: _keeps_bases, _FUNCTION: _keeps_parameters, _CONFIG_KEY: _keeps_types, _FLAG: _keeps_flag}
    for pattern, rule in rules.items():
        if (old := pattern.fullmatch(old_line)) and (new := pattern.fullmatch(new_line)):
            return old["name"] == new["name"] and rule(old, new)
    return False


def _keeps_bases(old: re.Match[str], new: re.Match[str]) -> bool:
    return set(old["bases"].split(", ")) <= {"", *new["bases"].split(", ")}


def _keeps_parameters(old: re.Match[str], new: re.Match[str]) -> bool:
    old_positions, old_defaults = _parameters(old["parameters"])
    new_positions, new_defaults = _parameters(new["parameters"])
    return (
        new_positions[: len(old_positions)] == old_positions
        and all(
            name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items()
        )
        and all(name in old_defaults or default is not None for name, default in new_defaults.items())
    )


def _parameters(signature: str) -> tuple[list[str], dict[str, str | None]]:
    """The positional names in order, and every name's default, which is None for a required parameter."""
    parsed = ast.parse(f"lambda {signature[1:-1]}: 0", mode="eval").body
    assert isinstance(parsed, ast.Lambda)
    args = parsed.args
    positions = [arg.arg for arg in args.args]
    values = [None] * (len(positions) - len(args.defaults)) + [*args.defaults, *args.kw_defaults]
    names = positions + [arg.arg for arg in args.kwonlyargs]
    defaults = {name: ast.unparse(value) if value else None for name, value in zip(names, values, strict=True)}
    defaults |= {stars: "" for stars, arg in {"*": args.vararg, "**": args.kwarg}.items() if arg}
    return positions + ["*"] * bool(args.vararg), defaults


def _keeps_types(old: re.Match[str], new: re.Match[str]) -> bool:
    allowed = _types(new["types"])
    return old["default"] in ("required", new["default"]) and all(
        (container, word) in allowed
        or (word not in _BUILT_IN_TYPES and word.isidentifier() and (container, "str") in allowed)
        for container, word in _types(old["types"])
    )


def _types(listed: str) -> set[tuple[str, str]]:
    """Each type or choice with its container: "list of a, b, null" has a and b in a list, and null alone."""
    found, container = set(), ""
    for item in listed.split(", "):
        prefix, _, word = item.rpartition(" of ")
        container = prefix or ("" if word in _BUILT_IN_TYPES else container)
        found.add((container, word))
    return found


def _keeps_flag(old: re.Match[str], new: re.Match[str]) -> bool:
    old_values, new_values = (set(match["takes"].split("|")) if match["takes"] else set() for match in (old, new))
    return (
        set(old["aliases"].split(", ")) <= set(new["aliases"].split(", "))
        and bool(old_values) == bool(new_values)
        and (old_values <= new_values or new_values == {"TEXT"})
        and bool(new["repeats"] or not old["repeats"])
        and bool(old["required"] or (not new["required"] and old["default"] == new["default"]))
    )
