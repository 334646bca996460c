"""``mmrl keep``: the correct completions of a ``predict`` run, as data for SFT."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from mmrl.utils.errors import ConfigError, MMRLError, require
from mmrl.utils.files import atomic_write


def run(words: list[str]) -> None:
    """Parse the rest of the command line, and write the file."""
    parser = argparse.ArgumentParser("mmrl keep", description=__doc__.partition(": ")[2], allow_abbrev=False)
    parser.add_argument("run", type=Path, help="the run folder of `mmrl predict`; its config's rewards are imported")
    parser.add_argument("out", type=Path, help="a new .jsonl file")
    parser.add_argument("--max_per_record", type=int, metavar="N", help="default: every distinct correct completion")
    args = parser.parse_args(words)
    folder = args.run.parent if args.run.name == "predictions.jsonl" else args.run
    for name in ("predictions.jsonl", "config.yaml"):
        require((folder / name).is_file(), f"{folder} has no {name}. Give the run folder that `mmrl predict` printed.")
    require(args.out.suffix == ".jsonl", f"{args.out} must end in .jsonl.")
    require(not args.out.exists(), f"{args.out} exists. Choose a new name; nothing was overwritten.")
    require(args.max_per_record is None or args.max_per_record > 0, "--max_per_record must be at least 1.")

    from mmrl.datamodules import ImageDataModule
    from mmrl.datamodules.keep import Keeper, read_predictions

    predictions = read_predictions(folder / "predictions.jsonl")
    module, data = _rebuild(folder / "config.yaml")
    require(isinstance(data, ImageDataModule), "mmrl keep knows only mmrl's own DataModules.")
    keeper, kept = Keeper(module, data, args.out.with_name(f"{args.out.stem}-media"), args.max_per_record), 0
    with atomic_write(args.out) as path, path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for record in keeper.records(predictions):
            print(json.dumps(record, ensure_ascii=False), file=file)
            kept += 1
        fates = ", ".join(f"{count:,} {fate}" for fate, count in keeper.counts.most_common()) or "none"
        if not kept:
            raise MMRLError(f"There is nothing to keep (completions: {fates}). Check the rewards and max_new_tokens.")
    print(f"Wrote {kept:,} of {len(predictions):,} records to {args.out}. Completions: {fates}.")
    if data.formatter.template or data.formatter.system_prompt:
        print("The prompts are as the records had them, so train with the same prompt_template and system_prompt.")


def _rebuild(config: Path) -> tuple[Any, Any]:
    from mmrl.cli.messages import one_line
    from mmrl.cli.trainer import TrainerCLI

    saved = yaml.safe_load(config.read_bytes())
    parts = [f"--{key}={json.dumps(saved[key])}" for key in ("format_version", "model", "data") if key in saved]
    try:
        with redirect_stdout(sys.stderr):
            cli = TrainerCLI(None, [*parts, "--trainer.accelerator=cpu", "--trainer.logger=false"])
    except argparse.ArgumentError as error:
        raise ConfigError(f"{config}: {one_line(str(error))} Run this where `mmrl predict` ran.") from error
    return cli.model, cli.datamodule
