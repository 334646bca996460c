"""Writes every sampled completion, and every skipped record, to the run folder."""

import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from mmrl.records.prompt import PromptBatch
from mmrl.records.rollouts import Rollouts
from mmrl.training.scores import Outcome
from mmrl.utils.appending import append_whole
from mmrl.utils.formats import FORMAT_VERSION


class CompletionsLog(Callback):
    """Appends each completion to ``completions.jsonl``, and each predicted record to ``predictions.jsonl``.

    Each bad record that is skipped goes to ``skipped.jsonl``, once for its split.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = Path(trainer.log_dir or trainer.default_root_dir)
        self.writes = trainer.is_global_zero  # every rank has all the completions
        self._listed: set[tuple[str, str]] = set()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._log(trainer, "train", outputs)
        self._list_skipped(trainer, pl_module, "train", batch)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._log(trainer, "val", outputs)
        self._list_skipped(trainer, pl_module, "val", batch)

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._log(trainer, "test", outputs)
        self._list_skipped(trainer, pl_module, "test", batch)

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        if self.writes:
            self._append("predictions.jsonl", outputs)
        self._list_skipped(trainer, pl_module, "predict", batch)

    def _list_skipped(self, trainer: Trainer, module: Any, split: str, batch: Any) -> None:
        if not (isinstance(batch, PromptBatch) and batch.skip_bad):  # the same on every rank
            return
        errors = [(split, error) for own in module.ranks.gather([str(each) for each in batch.errors]) for error in own]
        new = [each for each in dict.fromkeys(errors) if each not in self._listed]
        self._listed.update(new)
        if new and self.writes:
            lines = [{"step": trainer.global_step, "split": split, "message": message} for _, message in new]
            self._append("skipped.jsonl", lines)

    def _log(self, trainer: Trainer, split: str, outputs: dict[str, Any]) -> None:
        rollouts: Rollouts | None = outputs.get("scored", outputs["rollouts"])
        if rollouts is None or rollouts.sampling.recorded or not self.writes:
            return
        rewards = {name: scores.tolist() for name, scores in rollouts.rewards.items()}
        reward, advantage = rollouts.reward.tolist(), rollouts.advantage.tolist()
        lengths, truncated = rollouts.lengths.tolist(), rollouts.truncated.tolist()
        lines = []
        for row, group in enumerate(rollouts.group.tolist()):
            sample = rollouts.prompts[group].sample
            lines.append(
                {
                    "step": trainer.global_step,
                    "split": split,
                    "id": sample.id,
                    "question": sample.question,
                    "answer": sample.answer,
                    "completion": rollouts.texts[row],
                    "reward": _or_null(reward[row]),
                    "rewards": {name: _or_null(scores[row]) for name, scores in rewards.items()},
                    "advantage": advantage[row] if split == "train" else None,
                    "tokens": lengths[row],
                    "truncated": truncated[row],
                    **({"kind": kind} if (kind := rollouts.kinds[row]) else {}),
                    **({"episode": episode.plain()} if (episode := rollouts.episodes[row]) else {}),
                }
            )
        for outcome, rows in zip(outputs.get("outcomes", ()), rollouts.groups().values(), strict=False):
            for place, row in enumerate(rows):
                lines[row] |= _held_out_fields(split, outcome, place)
        self._append("completions.jsonl", lines)

    def _append(self, name: str, lines: list[dict[str, Any]]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        texts = (json.dumps({**line, "format_version": FORMAT_VERSION}, ensure_ascii=False) for line in lines)
        append_whole(self.folder / name, "".join(f"{text}\n" for text in texts))


def _held_out_fields(split: str, outcome: Outcome, place: int) -> dict[str, Any]:
    return {
        "split": f"{split}_{outcome.media}" if outcome.media else split,
        "set": outcome.set or None,
        "categories": outcome.categories,
        "correct": outcome.correct[place],
        **({"vote": outcome.votes[place]} if outcome.votes else {}),
    }


def _or_null(score: float) -> float | None:
    return None if math.isnan(score) else score
