"""The last stages of a step: a rollout is split into updates, and each gets its token credit and an optimiser step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mmrl.policy.routing import replaying
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.gradients import clip_by_global_norm
from mmrl.scaling.lockstep import in_lockstep
from mmrl.training.gradient import Gradient
from mmrl.training.hooks import CallbackTerm, after_credit, having, per_token
from mmrl.training.loop import TrainingLoop
from mmrl.training.schedule import Schedule
from mmrl.training.shares import measure_share
from mmrl.utils.errors import MMRLError


class Updater:
    """Every rank holds the whole rollout here, and runs its share of it."""

    def __init__(self, loop: TrainingLoop) -> None:
        self.loop = loop
        self.gradient = Gradient(loop, replace(loop.loss, terms=[*loop.loss.terms, *CallbackTerm.of(loop)]))
        self._ran: list[int] = []

    def updates(self, rollouts: Rollouts) -> Iterator[Rollouts]:
        """Each is to be credited and stepped before the next. The rollouts keep the credit that each row last got."""
        loop = self.loop
        loop.rollouts, fresh = rollouts, rollouts.select(range(len(rollouts)))
        updates = self._split(rollouts)
        measured = self.measure_old_policy(fresh, updates)
        for number, rows in enumerate(updates):
            update = fresh.select(rows)
            loop.mark_progress(update)
            update.first_update = number == 0
            yield update
            if update.first_update:
                fresh.old_logp[rows] = update.old_logp
                loop.ranks.fill_in(fresh.old_logp, fresh.completion_mask, [*measured, *(rows[n] for n in self._ran)])
                rollouts.old_logp.copy_(fresh.old_logp)
            rollouts.token_advantage[rows], rollouts.loss_mask[rows] = update.token_advantage, update.loss_mask
        loop.rollouts = None

    def _split(self, rollouts: Rollouts) -> list[list[int]]:
        """The rows of each update. A group is never split between updates."""
        loop, groups = self.loop, list(rollouts.groups().values())
        count = min(loop.minibatches, len(groups))
        updates = [[row for rows in groups[first::count] for row in rows] for first in range(count)] * loop.passes
        return updates[: int(max(1, min(len(updates), loop.total_updates - loop.global_step)))]

    def measure_old_policy(self, rollouts: Rollouts, updates: list[list[int]]) -> list[int]:
        """Fill in ``old_logp`` for this rank's share of the later updates. Returns those rows."""
        loop = self.loop
        # The first update sees that policy for itself, and a completion that the objective skips needs no ratio.
        if not (later := {row for rows in updates[1:] for row in rows} - set(updates[0])):
            return []
        may_gain_credit = bool(loop.credit or having("on_after_credit", loop.trainer.callbacks))
        learning = (loop.loss.objective.active(rollouts).any(dim=1) | may_gain_credit).cpu()
        wanted = learning & torch.tensor([row in later for row in range(len(rollouts))])
        with in_lockstep(loop.policy, loop.ranks), replaying(loop.policy):
            return measure_share(rollouts.old_logp, rollouts, wanted, loop.policy, loop.ranks)

    def credit(self, update: Rollouts) -> None:
        """Run the credit rules, and then the callbacks that adjust credit."""
        loop = self.loop
        with loop.ranks.together():
            for rule in loop.credit:
                credit = per_token(rule(update), update, f"What {type(rule).__name__} returns")
                update.token_advantage = credit.detach().float().where(update.completion_mask, 0)
            for callback in having("on_after_credit", loop.trainer.callbacks):
                after_credit(callback, loop, update)

    def update(self, update: Rollouts, optimizer: Any, schedule: Schedule) -> None:
        self._ran = self.gradient.accumulate(update)
        self.step(optimizer, schedule)

    def skip(self, optimizer: Any, schedule: Schedule) -> None:
        """Count a step in which the policy is frozen. An optimiser leaves a weight that has no gradient alone."""
        optimizer.step()
        schedule.step()

    def step(self, optimizer: Any, schedule: Schedule) -> None:
        """Clip the gradient, and apply it."""
        loop = self.loop
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        norm = clip_by_global_norm(weights, loop.max_grad_norm, loop.ranks)
        if not math.isfinite(norm):
            raise MMRLError(
                f"The gradient of update {loop.global_step + 1} is not finite, so it was not applied. "
                "Check any credit rule or loss term of your own, or lower --model.learning_rate."
            )
        loop.tally.mean("train/grad_norm", norm)
        loop.tally.mean("train/learning_rate", optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loop.policy.version += 1
