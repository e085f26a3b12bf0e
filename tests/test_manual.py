"""The manual's examples run as they are written."""

import re

import pytest

import tfasr
from tests.support import ROOT


@pytest.mark.parametrize("page", ["../README.md", "own-model.md", "models.md", "training.md"])
def test_the_python_on_a_page_runs(page, tones, tmp_path, monkeypatch):
    for name in ("train.jsonl", "dev.jsonl"):
        tfasr.Manifest.read(tones).write(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(example, names)
    assert names["model"].compiled


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub("```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
