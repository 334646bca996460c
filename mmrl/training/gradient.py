"""The gradient of one update, the same however its completions are spread over ranks and micro-batches."""

from contextlib import AbstractContextManager

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.objectives.loss import Loss
from mmrl.policy.policy import ENTROPY, PASS_SIGNALS
from mmrl.policy.routing import replaying
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.gradients import accumulating
from mmrl.signals import Models
from mmrl.signals.builtin import resolve_live
from mmrl.signals.teacher import Comparison
from mmrl.training.experts import ExpertUpdate
from mmrl.training.loop import TrainingLoop
from mmrl.training.shares import filler_of, own_share
from mmrl.utils.masked import pool_any
from mmrl.utils.tally import Tally


class Gradient:
    """Runs this rank's share of each update. ``loss`` has the callbacks' terms too."""

    def __init__(self, loop: TrainingLoop, loss: Loss) -> None:
        self.loop = loop
        self.loss = loss
        self.live = resolve_live(loss.live)

    def accumulate(self, update: Rollouts) -> list[int]:
        """Add the gradient to the weights, and log the loss.

        Returns the rows that this rank ran. On a first update, it fills in their ``old_logp``.
        """
        with replaying(self.loop.policy):
            return self._accumulate(update)

    def _accumulate(self, update: Rollouts) -> list[int]:
        loop, ranks = self.loop, self.loop.ranks
        weights, wanted = self.loss.aggregation(update), self.loss.active(update)
        whole_groups = self.loss.objective.spans == "group"
        if whole_groups:
            wanted = pool_any(wanted, update.group) & update.loss_mask.any(dim=1)
        wanted[0] |= ~wanted.any()  # even if no completion adds to the gradient, one still shows the gap to the sampler
        share, batches = own_share(update, wanted, loop.policy, ranks, whole_groups)
        # On the plain path each row is a call of every layer, and ranks must make equally many.
        filler_rows = max(ranks.gather(max(map(len, batches)))) if whole_groups and loop.policy.sharded else 1
        experts = ExpertUpdate(loop.policy, ranks, self.loss)
        experts.count_ahead(share, batches)
        totals: dict[str, Float[Tensor, ""]] = {}
        for number, rows in enumerate(batches):
            micro = share.select(rows) if rows else filler_of(update, loop.policy, filler_rows)
            with accumulating(loop.trainer.strategy, loop.policy, last=number == len(batches) - 1):
                logp = self._score(micro, experts.counting(filler=not rows))
                losses = self.loss(logp, micro, weights[rows] if rows else torch.zeros_like(logp))
                experts.add_loss(losses)
                loop.manual_backward(losses["loss"] * ranks.count)  # ranks average their gradients
            if rows:
                update.old_logp[rows] = micro.old_logp
                totals = {name: totals.get(name, 0) + value.detach() for name, value in losses.items()}
        parts = Tally()
        for name, value in totals.items():
            parts.total(name, value.item())
        for name, total in Tally.merged(ranks.gather(parts)).results().items():
            update.log(name, total)
        experts.log(update)
        return [row for rows in batches for row in rows]

    def _score(self, micro: Rollouts, counting: AbstractContextManager[None]) -> Float[Tensor, "batch token"]:
        """The current log-probs. The micro-batch gets the live signals."""
        policy, mask = self.loop.policy, micro.completion_mask
        unlogged = [ENTROPY] if micro.first_update and ENTROPY not in micro.signals else []
        models = Models(policy, teachers=self.loop.teachers)
        compared = [each.reduction(micro, models) for each in self.live.values() if isinstance(each, Comparison)]
        with counting:
            scores = policy.score(micro, [*(n for n in PASS_SIGNALS if n in (*self.live, *unlogged)), *compared])
        for name, signal in self.live.items():
            in_pass = name in scores.signals
            micro.signals[name] = scores.signals[name] if in_pass else signal.with_gradient(micro, models)
        if micro.first_update:
            micro.old_logp = scores.logp.detach()
        if micro.first_update and not micro.sampling.recorded:
            micro.log("sampler_gap", (micro.old_logp - micro.sampler_logp).abs()[mask])
        for name in unlogged:
            micro.log(name, scores.signals[name][mask])
        return scores.logp
