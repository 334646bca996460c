"""The configs that ship with mmrl, and that ``--config`` finds by name."""

from importlib.resources import files
from pathlib import Path

from mmrl.utils.errors import require, suggestion


def recipes() -> dict[str, Path]:
    """Each recipe's file, by name."""
    return {path.stem: path for path in sorted(Path(str(files("mmrl.configs"))).glob("*.yaml"))}


def with_recipe_paths(words: list[str]) -> list[str]:
    """The command line with each recipe's name replaced by its path. A file of the same name wins."""
    joined = ("--config=", "--model=", "--data=")
    split = [part for word in words for part in (word.split("=", 1) if word.startswith(joined) else [word])]
    return [
        _path(word) if flag in ("-c", "--config") else word for flag, word in zip(["", *split], split, strict=False)
    ]


def _path(name: str) -> str:
    known = recipes()
    if Path(name).exists() and not Path(name).is_dir():
        return name
    require(
        name in known,
        f"--config {name!r} is neither a file nor a recipe.{suggestion(name, known)} "
        f"The recipes are {', '.join(known)}.",
    )
    return str(known[name])
