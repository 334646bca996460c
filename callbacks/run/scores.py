"""The table of an evaluation's scores."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from mmrl.pages.writing import printable, write_whole
from mmrl.training.scores import Scores
from mmrl.utils.formats import FORMAT_VERSION
from mmrl.utils.internal_errors import needed


class ScoreTable(Callback):
    """Writes the last evaluation's scores to ``scores.json``. ``validate`` and ``test`` also print them."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._path = Path(trainer.log_dir or trainer.default_root_dir, "scores.json")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "val", trainer.validate_loop if trainer.state.fn != "fit" else None)

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "test", trainer.test_loop)

    def _write(self, trainer: Trainer, module: Any, split: str, loop: Any) -> None:
        rows = module._evaluator.scores
        if not trainer.is_global_zero:
            return
        about = {
            "split": split,
            "step": trainer.global_step,
            "checkpoint": trainer.ckpt_path and str(trainer.ckpt_path),
        }
        content = {"format_version": FORMAT_VERSION, **about, "scores": list(map(asdict, rows))}
        write_whole(self._path, json.dumps(content, indent=1))
        if loop is not None and loop.verbose:
            loop.verbose = False  # Lightning's own table would repeat every metric for each set
            shown = {f"{row.prefix(split)}/{name}" for row in rows for name in row.metrics if _shown(name)}
            rest = {name: value for name, value in trainer.callback_metrics.items() if name not in shown}
            trainer.print("\n".join(printable(f"{name}: {float(value):.4g}") for name, value in sorted(rest.items())))
            trainer.print(f"\n{as_text(rows)}\n")


def _shown(name: str) -> bool:
    return not name.startswith("reward/")


def as_text(rows: list[Scores]) -> str:
    """A standard error stands beside its score."""
    with needed("tabulate", "Printing the table of scores"):
        from tabulate import tabulate

    names = dict.fromkeys(name for row in rows for name in row.metrics if _shown(name) and not name.endswith("_se"))

    def cell(metrics: dict[str, float], name: str) -> str:
        error = f" ± {metrics[f'{name}_se']:.3f}" if f"{name}_se" in metrics else ""
        return f"{metrics[name]:.{1 if name == 'length' else 3}f}{error}" if name in metrics else ""

    body = [
        [printable(f"  {row.category}" if row.category else row.set or "all"), f"{row.records:,}"]
        + [cell(row.metrics, name) for name in names]
        for row in rows
    ]
    align = ["left", *["right"] * (len(names) + 1)]
    return tabulate(body, ["", "records", *names], colalign=align, disable_numparse=True, preserve_whitespace=True)
