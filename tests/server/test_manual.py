"""Runs the examples of docs/serving.md against a server, with only its port changed."""

import re
import subprocess

from tests.server.conftest import pcm, wav
from tests.support import ROOT


def test_the_examples_print_what_is_said(server, say, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/serving.md").read_text(encoding="utf-8").replace(":8000", f":{server.port}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "talk.mp3").write_bytes(wav(say("cab")))
    upload, live = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    exec(upload, {})
    assert capsys.readouterr().out == "cab\n"
    exec(live, {"microphone": [pcm(say("cab", 16000))]})
    assert "{'type': 'done', 'text': 'cab'" in capsys.readouterr().out
    command = re.search("^curl .*", page, re.MULTILINE)[0]
    assert subprocess.run(command.split(), capture_output=True, text=True, check=True).stdout.endswith("\ncab\n\n")
