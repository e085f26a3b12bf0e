"""The public surface is pinned in surface.txt. After adding to it on purpose: `python -m tests.test_surface`."""

import ast
import difflib
import inspect
import json
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf

import tfasr
from scripts import make_reference, surface
from tests.support import TINY_TRANSDUCER, TOKENIZER, python, tiny_model
from tfasr.config.model import PRESETS, ModelSettings

PINNED = Path(__file__).with_name("surface.txt")
STREAMING = {"streaming": {}, "front_end": {"mels": 12, "normalization": "fixed"}}


def api_lines():
    for name, value in surface.public_names():
        if not inspect.isclass(value):
            yield f"tfasr.{name}{surface.signature(value)}"
            continue
        yield f"tfasr.{name}: class({', '.join(surface.bases(value))})"
        for member, function in surface.members(name, value).items():
            yield f"tfasr.{name}.{member}{surface.signature(function, value) if function else ''}"


def command_lines():
    for name, _, parameters in surface.commands():
        arguments = [each for each in parameters if each.is_argument]
        for each in parameters:
            spelling = f"argument {arguments.index(each) + 1}:" if each.is_argument else each.spelling
            notes = [each.takes, "..." * each.repeats, "required" * each.required, each.default and f"= {each.default}"]
            yield " ".join(filter(None, [name, spelling, *notes]))


def config_lines():
    for key in surface.config_keys():
        yield f"config {key.table}.{key.name}: {key.type.replace('`', '')} = {key.default}".replace(" .", " ")
    for name, changes in PRESETS.items():
        ModelSettings.parse({"encoder": changes})
        yield f"preset {name}: {json.dumps(changes, sort_keys=True)}"


def export_lines():
    """The SavedModel has every signature. The other formats are written from the same functions."""
    lstm = tiny_model(["transducer"], **STREAMING)
    with tempfile.TemporaryDirectory() as folder:
        lstm.export(f"{folder}/1")
        for name, signature in tf.saved_model.load(f"{folder}/1").signatures.items():
            sides = {"input": signature.structured_input_signature[1], "output": signature.structured_outputs}
            for side, specs in sides.items():
                yield from (f"export {name} {side} {key}: {spec.dtype.name}" for key, spec in specs.items())
        metadata = json.loads(Path(folder, "1/assets.extra/tfasr.json").read_text())
    yield from (f"export metadata {key}" for key in [*metadata, *(f"stream.{key}" for key in metadata["stream"])])
    for kind, heads in {
        "ctc": ["ctc"],
        "stateless": {"transducer": {**TINY_TRANSDUCER, "prediction": "stateless"}},
    }.items():
        model = tfasr.SpeechModel(TOKENIZER, encoder=lstm.settings.encoder.to_dict(), heads=heads)
        model.make()
        yield f"export stream inputs, {kind}: {', '.join(sorted(model._servable().signatures['stream'].specs))}"


def surface_text():
    parts = [api_lines(), command_lines(), config_lines(), export_lines()]
    return "\n\n".join("\n".join(sorted(lines)) for lines in parts) + "\n"


def assert_same(path, text, advice):
    stored = path.read_text(encoding="utf-8")
    if stored != text:
        diff = difflib.unified_diff(stored.splitlines(), text.splitlines(), path.name, "the code", n=0, lineterm="")
        pytest.fail("\n".join([advice, *diff]), pytrace=False)


def test_the_surface_is_the_pinned_one():
    advice = "A line with - breaks users' programs. To promise the lines with +, run `python -m tests.test_surface`."
    assert_same(PINNED, surface_text(), advice)


def test_the_reference_is_current():
    for path, text in make_reference.pages().items():
        assert_same(path, text, "Run `python -m scripts.make_reference`.")


def test_members_are_promised_for_public_classes_only():
    assert set(surface.MEMBERS) <= dict(surface.public_names()).keys()


def test_type_checkers_see_the_names_that_resolve_lazily():
    source = Path(tfasr.__file__)
    seen = {
        alias.name: node.module
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tfasr")
        for alias in node.names
    }
    assert seen == {name: f"tfasr.{tfasr._HOMES.get(name, '')}".rstrip(".") for name in tfasr.__all__}
    assert source.with_name("py.typed").exists()


def test_importing_tfasr_imports_nothing_else():
    code = (
        "import sys, tfasr; print([name for name in sys.modules if name.startswith(('tfasr.', 'numpy', 'pydantic'))])"
    )
    assert python("-c", code).stdout == "[]\n"


if __name__ == "__main__":
    PINNED.write_text(surface_text(), encoding="utf-8")
