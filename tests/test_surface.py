"""The public surface is pinned in surface.txt, which only grows. `python -m tests.test_surface` pins additions."""

import ast
import contextlib
import difflib
import inspect
import itertools
import json
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf

import tfasr
from scripts.reference import pages, surface
from scripts.reference.compatibility import broken_lines
from tests.support import ROOT, TINY_TRANSDUCER, TOKENIZER, mine, python, servable_of, tiny_model
from tfasr.config.model import PRESETS, model_settings
from tfasr.server import live, uploads
from tfasr.server.app import make_app
from tfasr.server.jobs import Service
from tfasr.server.settings import ServerSettings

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
        model_settings().parse({"encoder": changes})
        yield f"preset {name}: {json.dumps(changes, sort_keys=True)}"


def export_lines():
    """The SavedModel has every signature. The other formats are written from the same functions."""
    lstm = tiny_model(["transducer"], **STREAMING)
    with tempfile.TemporaryDirectory() as folder:
        lstm.export(f"{folder}/1", beam_size=2)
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
        yield f"export stream inputs, {kind}: {', '.join(sorted(servable_of(model).signatures['stream'].specs))}"
    prompted = servable_of(tfasr.load(ROOT / "tests/pretrained/whisper/multilingual")).signatures["prompted"]
    yield from (f"export prompted input {key}: {spec.dtype.name}" for key, spec in prompted.specs.items())


def route_lines():
    service = Service(tfasr.Recognizer(mine()), ServerSettings())
    with contextlib.closing(service):
        routes = [*make_app(service, "mine").routes, *uploads.router.routes, *live.router.routes]
        metrics = [family.name for family in service.metrics.registry.collect()]
    for route in routes:
        if hasattr(route, "path") and not route.path.endswith((".css", ".js")):
            yield from (f"route {method} {route.path}" for method in getattr(route, "methods", ["WebSocket"]))
    yield from (f"metric {name}" for name in metrics if name.startswith("tfasr_") and not name.endswith("_created"))


def current_sections():
    return [list(lines) for lines in (api_lines(), command_lines(), config_lines(), export_lines(), route_lines())]


def pinned_sections():
    return [section.splitlines() for section in PINNED.read_text(encoding="utf-8").split("\n\n")]


def breaks(pinned, current):
    broken = broken_lines(itertools.chain(*pinned), itertools.chain(*current))
    return "\n".join(["Users' programs would break. These were removed, changed or made required:", *broken]) * bool(
        broken
    )


def pin_additions():
    pinned, current = pinned_sections(), current_sections()
    if message := breaks(pinned, current):
        raise SystemExit(message)
    sections = ["\n".join(sorted({*old, *new})) for old, new in itertools.zip_longest(pinned, current, fillvalue=[])]
    PINNED.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def assert_same(path, text, advice):
    stored = path.read_text(encoding="utf-8")
    if stored != text:
        diff = difflib.unified_diff(stored.splitlines(), text.splitlines(), path.name, "the code", n=0, lineterm="")
        pytest.fail("\n".join([advice, *diff]), pytrace=False)


def test_the_pinned_surface_is_kept():
    if message := breaks(pinned_sections(), current_sections()):
        pytest.fail(message, pytrace=False)


# A pinned line, then lines that only add to it, then lines that break it.
EDITS = [
    (
        "tfasr.f(a, b=1, *, c=None, **options)",
        ["tfasr.f(a, b=1, *, d=2, c=None, **options)", "tfasr.f(a=0, b=1, d=2, *, c=None, **options)"],
        [
            "tfasr.f(a, b=2, *, c=None, **options)",
            "tfasr.f(a, b=1, *, c, **options)",
            "tfasr.f(a, b=1, *, c=None, d, **options)",
            "tfasr.f(a, d=2, b=1, *, c=None, **options)",
            "tfasr.f(a, *, b=1, c=None, **options)",
            "tfasr.f(a, b=1, **options)",
            "tfasr.f(a, b=1, *, c=None)",
            "tfasr.g(a, b=1, *, c=None, **options)",
            "tfasr.f",
        ],
    ),
    ("tfasr.f(x, *args)", ["tfasr.f(x, *args, y=1)"], ["tfasr.f(x, y=1, *args)", "tfasr.f(x)"]),
    ("tfasr.A: class(B)", ["tfasr.A: class(B, C)"], ["tfasr.A: class()", "tfasr.A: class(C)"]),
    (
        "tfasr lm train --type, -t a|b = a",
        ["tfasr lm train --type, -t a|c|b = a", "tfasr lm train --type, -t, -k TEXT ... = a"],
        [
            "tfasr lm train --type, -t a|c = a",
            "tfasr lm train --type, -t a|b = b",
            "tfasr lm train --type a|b = a",
            "tfasr lm train --type, -t a|b required",
            "tfasr lm tune --type, -t a|b = a",
        ],
    ),
    ("tfasr a --json", ["tfasr a --json, -j"], ["tfasr a --json TEXT", "tfasr a --json = true"]),
    ("tfasr a argument 1: TEXT ... required", ["tfasr a argument 1: TEXT ..."], ["tfasr a argument 1: TEXT required"]),
    (
        "config a.b: list of x, y = []",
        ["config a.b: list of w, x, y, null = []", "config a.b: list of str = []"],
        ["config a.b: list of x = []", "config a.b: x, y = []", "config a.b: list of x, y = null"],
    ),
    ("config a: str = required", ["config a: str, list of str = null"], ["config a: list of str = required"]),
    ("config a: 2, 4 = 4", ["config a: 2, 4, 8 = 4"], ["config a: str = 4"]),
    ("export wav input wav: string", [], ["export wav input wav: uint8"]),
]


@pytest.mark.parametrize(("pinned", "additions", "changes"), EDITS)
def test_the_pin_accepts_additions_only(pinned, additions, changes):
    assert [line for line in additions if broken_lines([pinned], [line, "tfasr.new()"])] == []
    assert [line for line in changes if pinned not in broken_lines([pinned], [line])] == []
    assert broken_lines([pinned], []) == [pinned]


def test_only_a_new_command_may_bring_a_required_flag():
    pinned, added = ["tfasr a --json"], ["tfasr a --to TEXT required", "tfasr b --to TEXT required"]
    assert broken_lines(pinned, pinned + added) == added[:1]


def test_the_reference_is_current():
    for path, text in pages.render().items():
        assert_same(path, text, "Run `python -m scripts.reference.pages`.")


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
    pin_additions()
