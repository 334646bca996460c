"""The classes that the study's configs name."""

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from mmrl.datamodules import VideoDataModule
from torch.utils.data import DataLoader

from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.rewards import Completion, Reward

_PREPARED: dict[str, list[Prompt]] = {}


class FinalAnswer(Reward):
    """1 if the completion ends by stating the right result. Its working is not read."""

    def score(self, completion: Completion) -> float:
        return float(not completion.truncated and completion.text.endswith(f"answer is {completion.sample.answer}"))


class PreparedOnce(VideoDataModule):
    """Keeps its prompts for the process's later runs. With so small a model, preparing them is a third of a run."""

    def setup(self, stage: str) -> None:
        if any(self.sources[split] not in _PREPARED for split in ("train", "val")):
            super().setup(stage)

    def _prompts(self, split: str, loader: Callable[[], Iterable]) -> list[Prompt]:
        if (source := self.sources[split]) not in _PREPARED:
            prompts = (prompt for batch in loader() for prompt in batch.prompts)
            _PREPARED[source] = sorted(prompts, key=lambda prompt: prompt.sample.id)
        return _PREPARED[source]

    def train_dataloader(self) -> DataLoader:
        prompts, order = self._prompts("train", super().train_dataloader), torch.Generator()
        order.manual_seed(torch.initial_seed())
        return DataLoader(prompts, self.batch_size, shuffle=True, generator=order, collate_fn=_batch)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self._prompts("val", super().val_dataloader), self.val_batch_size, collate_fn=_batch)


def _batch(prompts: list[Prompt]) -> PromptBatch:
    return PromptBatch(prompts, [], False)


class CpuSeconds(Callback):
    """Writes each step's CPU time to ``seconds.json``. Unlike ``time/step``, it leaves out other processes' turns."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.start = time.process_time()

    def on_train_batch_end(self, *_: object) -> None:
        self.seconds.append(time.process_time() - self.start)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        Path(trainer.log_dir, "seconds.json").write_text(json.dumps(self.seconds))
