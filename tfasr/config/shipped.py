"""The recipes that come with tfasr."""

from pathlib import Path

from tfasr import storage
from tfasr.errors import StorageError

_PACKAGE = Path(__file__).parents[1]


def shipped_recipes() -> dict[str, Path]:
    """Each recipe by name. A wheel holds the checkout's `configs/` as `tfasr/recipes/`."""
    paths = sorted(_PACKAGE.glob("recipes/*.yaml")) or sorted(_PACKAGE.parent.glob("configs/*.yaml"))
    return {path.stem: path for path in paths}


def find_recipe(path: storage.PathLike) -> storage.PathLike:
    """The file at `path`, or else the shipped recipe of that name."""
    if storage.is_remote(path):
        return path
    recipes = shipped_recipes()
    if storage.exists(path):
        return recipes.get(str(path), path) if storage.is_dir(path) else path  # a run's folder may share the name
    if str(path) in recipes:
        return recipes[str(path)]
    stem = Path(path).stem
    hint = f" Did you mean '{stem}'?" if stem in recipes else ""
    raise StorageError(
        f"There is no recipe at {path}.{hint} Give a YAML file, or the name of one of tfasr's: {', '.join(recipes)}."
    )
