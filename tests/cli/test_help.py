from tests import support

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
