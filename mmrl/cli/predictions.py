"""What the commands that read a ``predict`` run have in common."""

import json
import sys
from argparse import ArgumentError, ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from mmrl.utils.errors import ConfigError, require


def add_paths(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, help="the run folder of `mmrl predict`; its config's rewards are imported")
    parser.add_argument("out", type=Path, help="a new .jsonl file")


def open_run(run: Path, out: Path) -> tuple[Any, Any, list[dict[str, Any]]]:
    """The run's module, without weights, its DataModule and its predictions. The paths are checked first."""
    folder = run.parent if run.name == "predictions.jsonl" else run
    for name in ("predictions.jsonl", "config.yaml"):
        require((folder / name).is_file(), f"{folder} has no {name}. Give the run folder that `mmrl predict` printed.")
    require(out.suffix == ".jsonl", f"{out} must end in .jsonl.")
    require(not out.exists(), f"{out} exists. Choose a new name; nothing was overwritten.")

    from mmrl.cli.messages import one_line
    from mmrl.cli.trainer import TrainerCLI
    from mmrl.datamodules import ImageDataModule
    from mmrl.datamodules.predictions import read_predictions

    predictions, config = read_predictions(folder / "predictions.jsonl"), folder / "config.yaml"
    saved = yaml.safe_load(config.read_bytes())
    parts = [f"--{key}={json.dumps(saved[key])}" for key in ("format_version", "model", "data") if key in saved]
    try:
        with redirect_stdout(sys.stderr):
            cli = TrainerCLI(None, [*parts, "--trainer.accelerator=cpu", "--trainer.logger=false"])
    except ArgumentError as error:
        raise ConfigError(f"{config}: {one_line(str(error))} Run this where `mmrl predict` ran.") from error
    require(isinstance(cli.datamodule, ImageDataModule), "This command knows only mmrl's own DataModules.")
    return cli.model, cli.datamodule, predictions
