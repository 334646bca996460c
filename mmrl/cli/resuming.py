"""``--ckpt_path last``: finds the run folder that the same command wrote before, and its newest checkpoint."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mmrl.scaling.checkpoints import read_index

# Options that say how a run is scored, or how fast it goes, and not what it learns.
_INCIDENTAL = re.compile(
    r"data\.(val|test|predict|group_by|num_workers|val_\w+)"
    r"|model\.(val_\w+|pass_reward|micro_batch_tokens|gradient_checkpointing|feature_cache_gb|speedups)"
)
_LENGTH = ("max_steps", "max_epochs", "max_time")


@dataclass
class Search:
    """What was found. Without a checkpoint, ``note`` says why."""

    checkpoint: Path | None = None
    seed: int | bool = False
    note: str = ""


def find_last(root: Path, config: dict[str, Any], weights_only: bool | None) -> Search:
    """The newest run under ``root`` with this config's seed, method and training data, and of its length if any is."""
    numbered = [path for path in root.glob("version_*") if path.name.removeprefix("version_").isdecimal()]
    numbered.sort(key=lambda path: -int(path.name.removeprefix("version_")))
    runs = [(folder, _config_of(folder)) for folder in numbered if _checkpoints(folder)]
    runs.sort(key=lambda run: any(run[1].get("trainer", {}).get(key) != config["trainer"][key] for key in _LENGTH))
    wanted, note = _identity(config), ""
    if config["seed_everything"] is True:  # a seed drawn at random
        del wanted["seed_everything"]
    for folder, stored in runs:
        before = _identity(stored)
        changed = sorted({name for key in wanted for name in _differences(before[key], wanted[key], key)})
        if changed:
            note = note or f" {folder} is another run, which differs in {', '.join(changed[:5])}."
            continue
        indices = {path: read_index(path, weights_only) for path in _checkpoints(folder)}
        whole = [path for path, index in indices.items() if "optimizer_states" in index]
        if whole:
            newest = max(whole, key=lambda path: (indices[path]["global_step"], path.stat().st_mtime))
            return Search(newest, stored["seed_everything"])
    return Search(note=f"This run has no checkpoint in {root} yet.{note}")


def _checkpoints(folder: Path) -> list[Path]:
    """Those that were finished. A sharded one is a folder, whose index is written last."""
    return [path for path in folder.glob("checkpoints/*.ckpt") if path.is_file() or (path / "meta.pt").is_file()]


def _config_of(folder: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def _identity(config: dict[str, Any]) -> dict[str, Any]:
    trainer = config.get("trainer", {})
    given = trainer.get("callbacks") or []
    callbacks = [each for each in (given if isinstance(given, list) else [given]) if _changes_training(each)]
    kept = {name: config.get(name) for name in ("seed_everything", "model", "data")}
    return {**kept, "trainer.precision": trainer.get("precision"), "trainer.callbacks": callbacks}


def _changes_training(callback: dict[str, Any]) -> bool:
    # Only modules that this command has imported are looked in, so a stored config cannot have one imported.
    module, _, name = callback["class_path"].rpartition(".")
    kind = getattr(sys.modules.get(module), name, None)
    return any(hasattr(kind, hook) for hook in ("on_after_credit", "loss_term"))


def _differences(stored: Any, given: Any, name: str) -> Iterator[str]:
    if _INCIDENTAL.fullmatch(name) or stored == given:
        return
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        for before, now in zip(stored, given, strict=True):
            yield from _differences(before, now, name)
    elif _class_of(stored) and _class_of(stored) == _class_of(given):
        before, now = stored.get("init_args", {}), given.get("init_args", {})
        for key in before.keys() & now.keys():  # a later release may have added options
            yield from _differences(before[key], now[key], f"{name}.{key}")
        yield from _differences(stored.get("dict_kwargs"), given.get("dict_kwargs"), name)
    else:
        yield name


def _class_of(value: Any) -> str | None:
    return value.get("class_path") if isinstance(value, dict) else None
