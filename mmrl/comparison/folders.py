"""Finds run folders, and reads one."""

import csv
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import yaml
from jaxtyping import Float

from mmrl.comparison.evaluations import Evaluation, read_evaluations
from mmrl.comparison.options import Options, options_of
from mmrl.utils.errors import MMRLError, brief, require
from mmrl.utils.formats import check_format

_TRAINING = ("train/reward", "train/loss", "train/entropy", "train/length")
Series = tuple[Float[np.ndarray, "point"], Float[np.ndarray, "point"]]


@dataclass
class Run:
    """What a run folder holds.

    Attributes:
        folder: As it was given.
        made_in: The folder that its config had it write to, from which it may have been moved.
        options: Those that tell experiments apart.
        seed: None if it had none.
        name: Its ``run_name``.
        checkpoint: The one that it resumed or scored.
        curves: The steps and values of some metrics, by name.
        evaluations: The last of each benchmark, by a name such as ``val`` or ``test/mmmu``.
        unfinished: Where it stopped, if that was before its end.
        continued_in: The other folders whose results it has taken.
        rescored: The metrics of those that scored it, which stand in place of its curves' last values.
    """

    folder: Path
    made_in: Path
    options: Options
    seed: int | None
    name: str | None
    checkpoint: Path | None
    curves: dict[str, Series]
    evaluations: dict[str, Evaluation]
    unfinished: str | None
    continued_in: list[Path] = field(default_factory=list)
    rescored: dict[str, float] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return _last_step(self.curves)

    @property
    def trains(self) -> bool:
        return _trains(self.curves)


def find_folders(paths: Sequence[Path]) -> list[Path]:
    """The run folders at or under some paths, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        require(
            path.is_dir(), f"{path} is not a folder. Give run folders, such as runs/version_0, or one that holds them."
        )
        under = list(_walk(path))
        require(bool(under), f"There is no run folder in {path}. Each has a config.yaml, as runs/version_0 does.")
        for folder in under:
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def _walk(root: Path) -> Iterator[Path]:
    seen = set()
    for here, folders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(here)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders.sort(key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(12), name))
        is_run = "metrics.csv" in files or ("config.yaml" in files and Path(here).name.startswith("version_"))
        if is_run:
            folders.clear()
            yield Path(here)


def read_run(folder: Path, metric: str) -> Run:
    """Raises MMRLError if the folder cannot be read as a run."""
    config = _read_config(folder / "config.yaml")
    curves = _read_metrics(folder / "metrics.csv")
    options, seed = options_of(config), config.get("seed_everything")
    checkpoint = config.get("ckpt_path")
    if checkpoint in (None, "last"):  # the config of a requeued job names none either
        checkpoint = _checkpoint_used(folder)
    if not (checkpoint or _trains(curves)) and Path(str(options.get("model.model_name"))).suffix == ".ckpt":
        checkpoint = options.pop("model.model_name")
    evaluations = read_evaluations(folder, curves, options, metric)
    for each in evaluations.values():
        each.in_training = _trains(curves)
    root = config["trainer"].get("default_root_dir") or ""
    return Run(
        folder,
        Path(str(root), str(config.get("run_name") or ""), folder.resolve().name),
        options,
        seed if type(seed) is int else None,
        config.get("run_name"),
        Path(checkpoint) if checkpoint else None,
        curves,
        evaluations,
        _unfinished(folder, options, curves),
    )


def trained_with(checkpoint: Path) -> Options:
    """The options of the run that saved a checkpoint. Empty if its folder is not at hand."""
    with suppress(MMRLError):
        return options_of(_read_config(checkpoint.parent.parent / "config.yaml"))
    return {}


def _checkpoint_used(folder: Path) -> str | None:
    with suppress(OSError, ValueError):
        return json.loads((folder / "scores.json").read_bytes()).get("checkpoint")
    return None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except (OSError, yaml.YAMLError) as error:
        raise MMRLError(f"{path} cannot be read ({brief(error)}).") from error
    has_parts = isinstance(config, dict) and all(isinstance(config.get(part), dict) for part in ("model", "trainer"))
    require(has_parts and "class_path" in config["model"], f"{path} is not the config of a run.")
    check_format(config.get("format_version", 1), str(path))
    return config


def _read_metrics(path: Path) -> dict[str, Series]:
    data = path.read_bytes() if path.is_file() else b""
    end = data.rfind(b"\n") + 1  # a run that was killed may have left half a row
    require(end > 0, f"{path.parent} has logged no metrics.")
    try:
        header = next(csv.reader([data[: data.index(b"\n")].decode("utf-8-sig")]))
        names = [name for name in header if name in _TRAINING or name.startswith(("val/", "test/"))]
        types = dict.fromkeys(["step", *names], pa.float64())
        wanted = pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types)
        table = pyarrow.csv.read_csv(pa.BufferReader(memoryview(data)[:end]), convert_options=wanted)
    except (ValueError, KeyError) as error:
        raise MMRLError(f"{path} cannot be read ({brief(error)}).") from error
    steps, curves = table["step"].to_numpy(), {}
    for name in names:
        values = table[name].to_numpy()
        if (logged := np.isfinite(values) & np.isfinite(steps)).any():
            curves[name] = steps[logged], values[logged]
    require(bool(curves), f"{path.parent} has logged neither training nor scores.")
    return curves


def _trains(curves: dict[str, Series]) -> bool:
    return any(name in curves for name in _TRAINING)


def _last_step(curves: dict[str, Series]) -> int:
    return int(max(steps[-1] for steps, _ in curves.values()))


def _unfinished(folder: Path, options: Options, curves: dict[str, Series]) -> str | None:
    report, step, total = folder / "report.html", _last_step(curves), options.get("trainer.max_steps") or -1
    status = re.search(rb'<span class="status (\w+)">', report.read_bytes()) if report.is_file() else None
    may_end_early = any(options.get(f"trainer.{name}") for name in ("max_epochs", "max_time")) or any(
        "EarlyStopping" in str(name) for name in options["trainer.callbacks"]
    )
    is_short = step < total and _trains(curves)
    if (status and status[1] != b"finished") or (is_short and not (status and may_end_early)):
        return f"step {step:,}" + (f" of {total:,}" if total > 0 else "")
    return None
