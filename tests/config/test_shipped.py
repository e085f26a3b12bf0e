import tomllib

from tests.support import ROOT
from tfasr.config import shipped

SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]


def test_the_wheel_lists_every_package():
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tfasr/**/*.py")}
    assert set(SETUP["packages"]) == found | {"tfasr.recipes"}


def test_recipes_are_found_where_the_wheel_puts_them(tmp_path, monkeypatch):
    (package,) = (name for name, folder in SETUP["package-dir"].items() if folder == "configs")
    (folder := tmp_path.joinpath(*package.split("."))).mkdir(parents=True)
    (folder / "one.yaml").touch()
    monkeypatch.setattr(shipped, "_PACKAGE", tmp_path / "tfasr")
    assert shipped.shipped_recipes() == {"one": folder / "one.yaml"}
