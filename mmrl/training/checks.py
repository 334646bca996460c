"""Refuses at start-up what could not work, or could have no effect."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from mmrl.policy.adapters import ADAPTERS, FamilyAdapter
from mmrl.scaling.strategy import FSDP
from mmrl.signals import Signal
from mmrl.training.data_checks import may_train_on
from mmrl.utils.errors import require

if TYPE_CHECKING:
    from mmrl.modules.grpo import GRPO

_HAS_MEDIA = {"video": lambda sample: sample.videos, "any": lambda sample: sample.videos or sample.images}


def check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    plain = isinstance(strategy, SingleDeviceStrategy) or type(strategy) is DDPStrategy
    require(
        plain or isinstance(strategy, FSDP),
        f"mmrl does not run under {type(strategy).__name__}. Use --trainer.strategy fsdp or ddp; "
        "in Python, strategy=mmrl.FSDP().",
    )


def check_parts(module: "GRPO", signals: Iterable[Signal]) -> None:
    """Check each part of the method against the other options, the model's family and the data."""
    for part in module.parts:
        part.check(module)
    altering = [f"the signal {signal.name}" for signal in signals if signal.needs_adapter]
    altering += [type(part).__name__ for part in module.parts if part.needs_adapter]
    adapter = module.preparer.adapter
    require(
        not altering or isinstance(adapter, FamilyAdapter),
        f"Media must be altered for {' and '.join(altering)}, which mmrl cannot do for {adapter.config.model_type} "
        f"models (only for {', '.join(ADAPTERS)}). Use such a model, or a method without extra passes, such as PEPO.",
    )
    for kind, name in {part.needs_media: type(part).__name__ for part in module.parts}.items():
        if kind:
            require(
                may_train_on(module, _HAS_MEDIA[kind]),
                f"{name} acts on {'videos' if kind == 'video' else 'images and videos'} alone, and the training "
                "records have none. Give it such data, or train with GRPO.",
            )


def count_updates(module: "GRPO") -> float:
    """How many updates the run will have, which is infinite if that is not known."""
    trainer: Any = module.trainer
    limits = [math.inf if trainer.max_steps == -1 else trainer.max_steps]
    if trainer.max_epochs not in (None, -1) and not module.dynamic_sampling:
        limits.append(trainer.max_epochs * trainer.num_training_batches * module.minibatches * module.passes)
    prompts = (getattr(trainer.train_dataloader, "batch_size", None) or math.inf) * trainer.world_size
    require(
        module.minibatches <= prompts,
        f"minibatches is {module.minibatches}, but a batch has {prompts} prompts. Lower it, or raise the batch size.",
    )
    paced = [type(part).__name__ for part in (*module.parts, *trainer.callbacks) if getattr(part, "needs_progress", 0)]
    paced += ["lr_decay"] * (module.lr_decay != "none")
    ways = "--trainer.max_steps" + ("" if module.dynamic_sampling else " or --trainer.max_epochs")
    require(
        not paced or math.isfinite(min(limits)), f"{' and '.join(paced)} must know the length of the run. Set {ways}."
    )
    return min(limits)
