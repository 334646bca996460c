"""Keeps ``report.html`` current."""

import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from mmrl.pages import excerpts
from mmrl.pages.history import History
from mmrl.pages.writing import write_whole
from mmrl.utils.errors import brief

_TRAINING_PROMPTS = 2
_HELD_OUT_PROMPTS = 4
# After a step, the page is written only if this many times its last cost has passed since, or a minute.
_PATIENCE = 50


class RunReport(Callback):
    """Writes ``report.html``: the run's curves, and a few completions beside their media, shaded by credit.

    Checkpoints keep what it shows, so the page of a resumed run starts at the first step.
    """

    def __init__(self) -> None:
        self._history = History()
        self._held_out: list[excerpts.Excerpt] = []
        self._due = 0.0
        self._stage = "fit"
        self._warned = False

    def state_dict(self) -> dict[str, Any]:
        return self._history.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The other stages count from step 0, so the stored scores would stand in place of those that they measure.
        if self._stage == "fit":
            self._history = History.from_state(state_dict)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._path = Path(trainer.log_dir or trainer.default_root_dir, "report.html")
        self._stage = stage

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "running")
        self._due = 0.0

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        rollouts = outputs["rollouts"]
        if rollouts is None or not trainer.is_global_zero:
            return
        # Lightning goes on reporting the last value of a reward that applied to nothing in this step.
        scored = {f"train/reward/{name}" for name, scores in rollouts.rewards.items() if not scores.isnan().all()}
        metrics = {
            name: value
            for name, value in _metrics(trainer).items()
            if not name.startswith(("val/", "test/"))
            and (name in scored or not name.startswith("train/reward/") or name.count("/") > 2)
        }
        self._history.add_metrics(trainer.global_step, metrics)
        tokenizer = pl_module.policy.adapter.tokenizer
        self._history.add_training(trainer.global_step, excerpts.of_training(rollouts, tokenizer, _TRAINING_PROMPTS))
        if time.monotonic() >= self._due:
            self._write(trainer, pl_module, "running")

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if outputs["rollouts"] is not None and trainer.is_global_zero:
            room = _HELD_OUT_PROMPTS - len(self._held_out)
            self._held_out += excerpts.of_evaluation(outputs["rollouts"], pl_module.policy.adapter.tokenizer, room)

    def on_test_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self.on_validation_batch_end(trainer, pl_module, outputs)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        # This rank's records come first among the outputs.
        for prompt, output in zip(getattr(batch, "prompts", ()), outputs, strict=False):
            if len(self._held_out) < _HELD_OUT_PROMPTS:
                self._held_out.append(excerpts.of_prediction(prompt, output["completions"]))

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_evaluation(trainer, pl_module, "val/")

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_evaluation(trainer, pl_module, "test/")

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_evaluation(trainer, pl_module, "predict/")

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._write(trainer, pl_module, "finished")

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self._history.curves:
            self._write(trainer, pl_module, "stopped")

    def _end_evaluation(self, trainer: Trainer, pl_module: Any, prefix: str) -> None:
        metrics = {name: value for name, value in _metrics(trainer).items() if name.startswith(prefix)}
        self._history.add_metrics(trainer.global_step, metrics)
        if self._held_out:
            self._history.add_evaluation(trainer.global_step, self._held_out)
        self._held_out = []
        self._write(trainer, pl_module, "running" if self._stage == "fit" else "finished")

    def _write(self, trainer: Trainer, pl_module: Any, status: str) -> None:
        if not trainer.is_global_zero:
            return
        start, total = time.monotonic(), getattr(pl_module, "total_updates", math.inf)
        run = {
            "method": type(pl_module).__name__,
            "model_name": pl_module.model_name,
            "folder": "/".join(self._path.parts[-3:-1]),
            "stage": self._stage,
            "trains": self._stage == "fit" or bool(self._history.training),
            "status": status,
            "step": trainer.global_step,
            "total": total if math.isfinite(total) else None,
            "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        }
        try:
            write_whole(self._path, self._history.as_page(run))
        except OSError as error:  # a page is not worth a run
            if not self._warned and status != "stopped":
                rank_zero_warn(f"Could not write {self._path} ({brief(error)}). The run goes on.")
            self._warned = True
        self._due = start + min(60.0, _PATIENCE * (time.monotonic() - start))


def _metrics(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name != "step"}
