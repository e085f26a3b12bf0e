import pytest
from typer.testing import CliRunner

import tfasr
from tests import support
from tfasr.cli import app

# Not pydantic, which Typer itself imports.
HEAVY = "tensorflow keras numpy fsspec soundfile av sentencepiece huggingface_hub jinja2 yaml onnx"

PROGRAM = f"""
import sys
import typer
from tfasr.cli import app, main

def lines(command, words):
    yield words
    for name, child in getattr(command, "commands", {{}}).items():
        yield from lines(child, [*words, name])

for words in lines(typer.main.get_command(app), []):
    sys.argv = ["tfasr", *words, "--help"]
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, words
    heavy = set({HEAVY.split()}) & set(sys.modules)
    assert not heavy, f"{{sys.argv}} imports {{heavy}}"
"""


def test_help_imports_no_heavy_library():
    done = support.python("-c", PROGRAM)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Usage: tfasr lm tune" in done.stdout


@pytest.mark.parametrize("group", [[], ["data"], ["lm"]])
def test_no_summary_is_cut_off(group):
    printed = CliRunner().invoke(app, [*group, "--help"], terminal_width=78).stdout
    assert "..." not in printed.split("Commands:")[1]


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"tfasr {tfasr.__version__}\n")


def test_tflite_is_pointed_to_litert():
    result = CliRunner().invoke(app, ["export", "run", "m.tflite", "--format", "tflite"])
    assert result.exit_code == 2
    assert "use litert" in result.stderr and "Value error" not in result.stderr
