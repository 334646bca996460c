"""The two hooks that mmrl adds to Lightning's callbacks."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from mmrl.objectives import LossTerm
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Signal
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import ConfigError, require


class TokenCallback(Callback):
    """A Lightning callback that may also adjust credit and add to the loss. Any callback with these names will do.

    Attributes:
        needs: The signals that it reads from ``rollouts.signals``.
        live: The signals that are recomputed for ``loss_term`` under the current policy, with their gradient.
        needs_progress: Whether it reads ``rollouts.progress``, so that the run must have a set length.
        traits: What it does, in the terms by which conflicts are found.
    """

    needs: Sequence[str | Signal] = ()
    live: Sequence[str | Signal] = ()
    needs_progress = False
    traits: Traits = ()

    def on_after_credit(self, trainer: Trainer, pl_module: Any, rollouts: Rollouts) -> None:
        """Before each update, after the credit rules: read it, or set ``token_advantage``, ``loss_mask`` or signals.

        Every rank gets all ranks' completions, so statistics and state need no all-reduce. A rollout may feed several
        updates: ``rollouts.first_update`` marks the first, and ``pl_module.rollouts`` holds the whole rollout.
        """

    def loss_term(
        self, trainer: Trainer, pl_module: Any, logp: Float[Tensor, "batch token"], rollouts: Rollouts
    ) -> Float[Tensor, "batch token"] | None:
        """For each micro-batch: a loss for each token, which is averaged as the policy loss is, and added to it.

        ``logp`` is the current policy's, with its gradient. Ranks see different completions, so keep no state.
        """
        return None


def having(hook: str, callbacks: Sequence[Any]) -> list[Any]:
    """The callbacks that give one of these hooks something to do."""
    nothing = getattr(TokenCallback, hook)
    methods = [(each, getattr(each, hook, nothing)) for each in callbacks]
    return [each for each, method in methods if callable(method) and getattr(method, "__func__", method) is not nothing]


def per_token(values: Any, rollouts: Rollouts, source: str) -> Tensor:
    """Raise unless a user's code gave one value per token. Another shape might broadcast silently."""
    shape = rollouts.completion_mask.shape
    if not isinstance(values, Tensor) or values.shape != shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        raise ConfigError(f"{source} must be a tensor with one value for each token, {list(shape)}; got {found}.")
    return values


def after_credit(callback: Any, module: TrainingLoop, update: Rollouts) -> None:
    """Run a callback's ``on_after_credit``, and check what it left."""
    hook = f"{type(callback).__name__}.on_after_credit"
    returned = callback.on_after_credit(module.trainer, module, update)
    require(returned is None, f"What {hook} returns is not used. Assign it to rollouts.token_advantage.")
    advantage = per_token(update.token_advantage, update, f"After {hook}, token_advantage")
    update.token_advantage = advantage.detach().float().where(update.completion_mask, 0)
    update.loss_mask = per_token(update.loss_mask, update, f"After {hook}, loss_mask").bool() & update.completion_mask


class CallbackTerm(LossTerm):
    """A callback's ``loss_term``, among the module's own terms."""

    coef = 1.0

    def __init__(self, callback: Any, module: TrainingLoop) -> None:
        self.callback = callback
        self.module = module
        self.name = (
            re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(callback).__name__).lower() + "/loss"
        )
        self.live = getattr(callback, "live", ())

    @classmethod
    def of(cls, module: TrainingLoop) -> list["CallbackTerm"]:
        """One for each of the trainer's callbacks that has the hook."""
        return [cls(each, module) for each in having("loss_term", module.trainer.callbacks)]

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        term = self.callback.loss_term(self.module.trainer, self.module, logp, rollouts)
        source = f"What {type(self.callback).__name__}.loss_term returns"
        return torch.zeros_like(logp) if term is None else per_token(term, rollouts, source)
