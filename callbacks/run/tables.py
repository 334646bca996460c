"""Shows sampled completions in TensorBoard and Weights & Biases."""

import math
import re
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import at_least_one

_COLUMNS = ["step", "id", "question", "answer", "completion", "reward", "advantage"]
_MARKUP = re.compile(r"[&<>|\\`*_\[\]]")
# What a browser would drop or obey, and what UTF-8 cannot hold.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def shows_tables(logger: Any) -> bool:
    """Whether ``CompletionsTable`` can write to this logger."""
    return isinstance(logger, TensorBoardLogger | WandbLogger)


class CompletionsTable(Callback):
    """Logs a few prompts' completions as a table for each split, such as ``train/completions``.

    Args:
        every_n_steps: Updates between two tables of training. The first rollout and each evaluation get one too.
        prompts: How many prompts a table shows, each with all its completions.
    """

    def __init__(self, every_n_steps: int = 10, prompts: int = 4) -> None:
        at_least_one(every_n_steps=every_n_steps, prompts=prompts)
        self.every_n_steps = every_n_steps
        self.prompts = prompts

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._due = 0
        self._held_out: list[list[list[Any]]] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if trainer.global_step >= self._due and (groups := _groups(trainer, outputs["rollouts"], self.prompts, True)):
            self._due = (trainer.global_step // self.every_n_steps + 1) * self.every_n_steps
            _log(trainer, "train", groups)

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any) -> None:
        self._held_out += _groups(trainer, outputs["rollouts"], self.prompts - len(self._held_out), False)

    on_test_batch_end = on_validation_batch_end

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        _log(trainer, "val", self._held_out)
        self._held_out = []

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        _log(trainer, "test", self._held_out)
        self._held_out = []


def _groups(trainer: Trainer, rollouts: Rollouts | None, most: int, training: bool) -> list[list[list[Any]]]:
    """The table's rows for each of the first prompts."""
    if rollouts is None or rollouts.sampling.recorded or not most or not trainer.is_global_zero:
        return []
    reward, advantage = rollouts.reward.tolist(), rollouts.advantage.tolist()

    def cells(group: int, row: int) -> list[Any]:
        sample = rollouts.prompts[group].sample
        texts = [sample.id, sample.question, sample.answer or "", rollouts.texts[row]]
        return [
            trainer.global_step,
            *(_UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text) for text in texts),
            None if math.isnan(reward[row]) else reward[row],
            advantage[row] if training else None,
        ]

    return [[cells(group, row) for row in rows] for group, rows in list(rollouts.groups().items())[:most]]


def _log(trainer: Trainer, split: str, groups: list[list[list[Any]]]) -> None:
    rows = [row for group in groups for row in group]
    for logger in trainer.loggers if rows else ():
        if isinstance(logger, WandbLogger):
            logger.log_text(f"{split}/completions", _COLUMNS, rows, step=trainer.global_step)
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text(f"{split}/completions", _markdown(rows), trainer.global_step)


def _markdown(rows: list[list[Any]]) -> str:
    """TensorBoard renders text as Markdown, with HTML in it, so it would hide a tag such as ``<think>``."""

    def cell(value: Any) -> str:
        text = "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
        return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text).replace("\n", "<br>")

    lines = [_COLUMNS, ["---"] * len(_COLUMNS), *(map(cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
