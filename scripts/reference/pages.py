"""Writes docs/reference-*.md from the code: `python -m scripts.reference.pages`."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

import tfasr
from scripts.reference import surface
from tfasr.cli.decoding_flags import FLAGS

ROOT = Path(__file__).parents[2]
MEANINGS = ROOT / "scripts/reference/config_meanings.yaml"
NOTICE = "<!-- Written by `python -m scripts.reference.pages`. Change the code, not this page. -->"

API = """\
This page is the public surface: later versions keep every name, argument and member on it working. Anything else that
can be imported or reached is internal, and may change. A class is shown with its arguments only if you may construct
it. What a class inherits from Keras is public as far as Keras keeps it, and `**kwargs` go to Keras.
A default of `...` is a function or an empty container."""
COMMANDS = """\
`tfasr` and `python -m tfasr` are the same. Results go to standard output, and progress and logs to standard error.
Bad input gives one message and a status other than 0. Any path may be [a URL](storage.md), and `DATA` is any
[corpus](corpora.md). A flag with `...` may be repeated. `tfasr --version` prints the version."""
# For names whose docstring is missing, or speaks of what users cannot reach.
SUMMARIES = {
    "CharacterTokenizer": "One id for each character.",
    "DecodingSettings": "What `model.decoding` holds: the [decoding settings](reference-config.md#decoding), frozen.",
    "Evaluation": "What `evaluate` returns. `utterances` and `hypotheses` have an entry for each readable clip.",
    "ExportReport": "What `export` returns: the size in bytes and, given `data`, both models' WER.",
    "ExportedModel": "The `model` of a `Recognizer` that was given an export.",
    "Head": "What `SpeechModel.head` returns.",
    "Hypothesis": "One path of a search: each token with its frames and log-probability, and the path's score.",
    "SentencePieceTokenizer": "Subwords.",
    "SpeechModel": "An encoder with one or more heads. Only wav2vec 2.0 has an extractor.",
    "Transcript": "[What a recording says](recognizer.md#transcript).",
    "Word": "A word of a `Transcript`, with times in seconds.",
    "load_pretrained": "A [pretrained model](pretrained.md). With another `tokenizer`, its head is new.",
}
DECODING_FLAGS = [f"--{name.replace('_', '-')}" for name in FLAGS]


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def code(text: str) -> str:
    return f"`{text}`" if text else ""


def header(*cells: str) -> str:
    return f"\n{row(*cells)}\n{'|---' * len(cells)}|"


def config_page() -> Iterator[str]:
    yield f"# Config reference\n\n{NOTICE}"
    tables, keys = yaml.safe_load(MEANINGS.read_text(encoding="utf-8")), list(surface.config_keys())
    described = {(table, name) for table, entry in tables.items() for name in entry["keys"]}
    if odd := described ^ {(key.table, key.name) for key in keys}:
        raise SystemExit(f"Add or remove these keys in {MEANINGS.name}: {sorted(odd)}")
    for table, entry in tables.items():
        path, _, kind = table.removesuffix(")").partition(" (")
        if table:
            yield f"\n## `{path}`" + (f" with `type: {kind}`" if kind else "")
        if "about" in entry:
            yield f"\n{entry['about']}"
        yield header("Key", "Type", "Default", "Meaning")
        for key in keys:
            if key.table == table:
                default = key.default if key.default == "required" else code(key.default)
                yield row(code(key.name), key.type, default, entry["keys"][key.name])


def flag_row(each: surface.Parameter) -> str:
    takes = "" if each.is_argument else f" {each.placeholder or each.takes}".rstrip() + " ..." * each.repeats
    default = "required" if each.required and not each.is_argument else code(each.default)
    return row(code(each.spelling + takes), default, each.help)


def commands_page() -> Iterator[str]:
    yield f"# Command reference\n\n{NOTICE}\n\n{COMMANDS}"
    shared = []
    for name, help, parameters in surface.commands():
        usage = [name]
        for each in parameters:
            if each.is_argument:
                word = each.spelling + "..." * each.repeats
                usage.append(word if each.required else f"[{word}]")
        decoding = [each for each in parameters if each.spelling in DECODING_FLAGS]
        decodes = len(decoding) == len(DECODING_FLAGS)
        shared = decoding if decodes else shared
        yield f"\n## `{' '.join(usage)}`\n\n{help}" + " It takes the [decoding flags](#decoding-flags)." * decodes
        yield header("Argument", "Default", "Meaning")
        yield from (flag_row(each) for each in parameters if not (decodes and each in decoding))
    yield "\n## Decoding flags\n\nEach defaults to the model's stored [setting](reference-config.md#decoding)."
    yield header("Argument", "Default", "Meaning")
    yield from map(flag_row, shared)


def summary(value: Any) -> str:
    """The first paragraph of its own docstring. An inherited one may be Keras', and a dataclass makes one up."""
    text = inspect.cleandoc(value.__doc__ or "").split("\n\n")[0]
    return "" if text.startswith(f"{value.__name__}(") else " ".join(text.split())


def api_entry(name: str, value: Any) -> Iterator[str]:
    short = name.rpartition(".")[2]
    description = SUMMARIES.get(name) or summary(value)
    if not inspect.isclass(value):
        yield f"\n**`{short}`**`{surface.signature(value)}`\\\n{description}".removesuffix("\\\n")
        return
    members, bases = surface.members(name, value), surface.bases(value)
    constructor = members.pop("__init__", None)
    title = f"**`{short}`**" + (code(surface.signature(constructor, value)) if constructor else "")
    attributes = [code(member) for member, function in members.items() if not function]
    about = [
        description,
        f"Derives from {' and '.join(map(code, bases))}." * bool(bases),
        f"Attributes: {', '.join(attributes)}." * bool(attributes),
    ]
    yield f"\n{title}\\\n{' '.join(filter(None, about))}".removesuffix("\\\n")
    methods = [
        f"- `{member}{surface.signature(function, value)}` {summary(function)}".rstrip()
        for member, function in members.items()
        if function
    ]
    if methods:
        yield "\n" + "\n".join(methods)


def api_page() -> Iterator[str]:
    yield f"# API reference\n\n{NOTICE}\n\n{API}\n\n## `tfasr`\n\n`tfasr.__version__` is the version, as text."
    package = ""
    for name, value in surface.public_names():
        if (parent := name.rpartition(".")[0]) != package:
            package = parent
            yield f"\n## `tfasr.{package}`\n\n{summary(getattr(tfasr, package))}"
        if name in surface.ALIASES:
            yield f"\n**`{name.rpartition('.')[2]}`** is `tfasr.{surface.ALIASES[name]}`."
        else:
            yield from api_entry(name, value)


def render() -> dict[Path, str]:
    made = {"config": config_page(), "commands": commands_page(), "api": api_page()}
    return {ROOT / f"docs/reference-{name}.md": "\n".join(lines) + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text, encoding="utf-8")
