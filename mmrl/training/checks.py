"""Start-up checks for options that cannot work, or would have no effect."""

import math
import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from mmrl.policy.adapters import ADAPTERS, FamilyAdapter
from mmrl.records.sample import Sample
from mmrl.scaling.strategy import FSDP
from mmrl.signals import Signal
from mmrl.training.conflicts import check_conflicts
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import ConfigError, RecordError, require

# Records, spread over the dataset, among which the wanted kind must turn up.
_MOST_PROBES = 20_000
_HAS_MEDIA = {"video": lambda sample: sample.videos, "any": lambda sample: sample.videos or sample.images}


def check_trainer_options(gradient_clip_val: float | None, accumulate_grad_batches: int) -> None:
    """A loop with micro-batches of its own cannot honour these, and Lightning's refusal does not name what can."""
    require(not gradient_clip_val, "--trainer.gradient_clip_val has no effect in mmrl. Use --model.max_grad_norm.")
    require(
        accumulate_grad_batches == 1,
        "--trainer.accumulate_grad_batches has no effect in mmrl. Use a larger --data.batch_size; "
        "--model.micro_batch_tokens bounds the memory.",
    )


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    plain = isinstance(strategy, SingleDeviceStrategy) or type(strategy) is DDPStrategy
    require(
        plain or isinstance(strategy, FSDP),
        f"mmrl does not run under {type(strategy).__name__}. Use --trainer.strategy fsdp or ddp; "
        "in Python, strategy=mmrl.FSDP().",
    )


def check_parts(loop: TrainingLoop, signals: Iterable[Signal]) -> None:
    """Check each part of the method against the other options, the model's family and the data."""
    check_conflicts(loop)
    adapter, signals = loop.preparer.adapter, list(signals)
    seeing = [type(part).__name__ for part in loop.parts if part.needs_media]
    seeing += [f"The signal {signal.name}" for signal in signals if signal.needs_media]
    if seeing and not adapter.reads_media:
        raise ConfigError(
            f"{seeing[0]} needs images or videos, and {adapter.config.model_type} models read text alone. "
            "Use a vision-language model, or a method that needs no image, such as GRPO."
        )
    for part in loop.parts:
        part.check(loop)
        if column := part.needs_column:
            require(
                may_train_on(loop, lambda sample: sample.columns.get(column)),
                f"{type(part).__name__} acts on records with a {column!r} column, and the training records have none. "
                "Add it, or name yours in the rule's `column`.",
            )
    for source in loop.source._chain():
        if needed := source._needs_records():
            require(may_train_on(loop, needed[0]), f"{type(source).__name__} {needed[1]}")
    altering = [f"the signal {signal.name}" for signal in signals if signal.needs_adapter]
    altering += [type(part).__name__ for part in loop.parts if part.needs_adapter]
    require(
        not altering or isinstance(adapter, FamilyAdapter),
        f"{' and '.join(altering)} must have an adapter, and there is none for {adapter.config.model_type} "
        f"models (only for {', '.join(ADAPTERS)}). Use such a model.",
    )
    for kind, name in {part.needs_media: type(part).__name__ for part in loop.parts}.items():
        if kind and not loop.environments:  # which may return any
            require(
                may_train_on(loop, _HAS_MEDIA[kind]),
                f"{name} acts on {'videos' if kind == 'video' else 'images and videos'} alone, and the training "
                "records have none. Give it such data, or train with GRPO.",
            )


def may_train_on(loop: TrainingLoop, wanted: Callable[[Sample], object]) -> bool:
    """False if the training records can be read, and none is of the wanted kind."""
    samples = getattr(getattr(loop.trainer, "datamodule", None), "samples", {}).get("train") or ()
    readable = False
    # At random, since a mixture's datasets take turns, and an even stride could miss one altogether.
    for index in random.Random(0).sample(range(len(samples)), min(len(samples), _MOST_PROBES)):
        with suppress(RecordError):
            if wanted(samples[index]):
                return True
            readable = True
    return not readable  # then the records' own errors say more


def count_updates(loop: TrainingLoop) -> float:
    """How many updates the run will have, which is infinite if that is not known."""
    trainer: Any = loop.trainer
    limits = [math.inf if trainer.max_steps == -1 else trainer.max_steps]
    if trainer.max_epochs not in (None, -1) and not loop.dynamic_sampling:
        limits.append(trainer.max_epochs * trainer.num_training_batches * loop.minibatches * loop.passes)
    prompts = (getattr(trainer.train_dataloader, "batch_size", None) or math.inf) * trainer.world_size
    require(
        loop.minibatches <= prompts,
        f"minibatches is {loop.minibatches}, but a batch has {prompts} prompts. Lower it, or raise the batch size.",
    )
    paced = [type(part).__name__ for part in (*loop.parts, *trainer.callbacks) if getattr(part, "needs_progress", 0)]
    paced += ["lr_decay"] * (loop.lr_decay != "none")
    ways = "--trainer.max_steps" + ("" if loop.dynamic_sampling else " or --trainer.max_epochs")
    require(
        not paced or math.isfinite(min(limits)), f"{' and '.join(paced)} must know the length of the run. Set {ways}."
    )
    return min(limits)
