"""A value model: a second copy of the model with a scalar head, and an optimiser of its own."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim import AdamW

from mmrl.credit.gae import GAE
from mmrl.policy.policy import Policy
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.gradients import accumulating, clip_by_global_norm
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import local
from mmrl.training.shares import filler_of, own_share
from mmrl.utils.errors import MMRLError, require

Stored = Mapping[str, Mapping[str, Tensor]]
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Critic:
    """Its head is float32, starts at 0, and is whole on every rank. A token's value has not seen that token.

    Args:
        model: The copy, sharded as the policy is.
        ranks: Those of the run.
        learning_rate: AdamW's.
        clip: How far a value may move from the rollout's before it stops learning.
        max_grad_norm: Gradients are clipped to this.
    """

    def __init__(
        self, model: Policy, ranks: Ranks, learning_rate: float, clip: float, max_grad_norm: float | None
    ) -> None:
        self.model = model
        self.ranks = ranks
        self.clip = clip
        self.max_grad_norm = max_grad_norm
        width = model.model.get_output_embeddings().in_features
        self.head = nn.Parameter(torch.zeros(width + 1, dtype=torch.float32, device=model.device))
        # Under the policy's names, by which a checkpoint shards them as it is read.
        self.trained = {f"policy.{name}": each for name, each in model.named_parameters() if each.requires_grad}
        groups = [{"params": list(self.trained.values())}, {"params": [self.head]}]
        self.optimizer = AdamW(groups, learning_rate, weight_decay=0.0, fused=True)
        self._weights = self.trained | {"head": self.head}

    def _values(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        states = self.model(lambda: self.model.states(rollouts)[0])
        with torch.autocast(states.device.type, enabled=False):
            values = states.float() @ self.head[:-1] + self.head[-1]
        return values.new_zeros(rollouts.completion_mask.shape).masked_scatter(rollouts.completion_mask, values)

    @torch.no_grad()
    def measure(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """The values of a whole rollout. Every rank must call it."""
        values, every = torch.zeros_like(rollouts.old_logp), torch.ones(len(rollouts), dtype=torch.bool)
        with in_lockstep(self.model, self.ranks):
            share, batches = own_share(rollouts, every, self.model, self.ranks)
            with self.ranks.together():
                for rows in filter(None, batches):
                    values[rows] = self._values(share.select(rows))
        self.ranks.fill_in(values, rollouts.completion_mask, [row for rows in batches for row in rows])
        return values

    def update(self, update: Rollouts, gae: GAE) -> None:
        """One step toward the signal ``return``, as a mean over the update's units."""
        ranks, counted = self.ranks, gae.values_of(update.signals["value"], update)[1]
        if not counted.any():
            return
        share, batches = own_share(update, counted.any(dim=1), self.model, ranks)
        total = torch.zeros_like(self.head[0]).detach()
        for number, rows in enumerate(batches):
            micro = share.select(rows) if rows else filler_of(update, self.model, 1)
            with (
                accumulating(None, self.model, last=number == len(batches) - 1) if self.model.sharded else nullcontext()
            ):
                loss = self._loss(micro, gae) * bool(rows) / counted.sum()
                # FSDP takes the mean over ranks.
                (loss * ranks.count).backward()
            total += loss.detach()
        update.log("value_loss", ranks.sum(total))
        self._step()

    def _loss(self, micro: Rollouts, gae: GAE) -> Float[Tensor, ""]:
        (values, counted), target = gae.values_of(self._values(micro), micro), micro.signals["return"]
        old = gae.values_of(micro.signals["value"], micro)[0]
        errors = torch.maximum(
            (values - target).square(), (values.clamp(old - self.clip, old + self.clip) - target).square()
        )
        return errors.where(counted, 0).sum() / 2

    def _step(self) -> None:
        ranks, weights = self.ranks, list(self.trained.values())
        self.head.grad = ranks.sum(self.head.grad) / ranks.count  # type: ignore[arg-type]
        for weight in weights if ranks.count > 1 and not self.model.sharded else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad / ranks.count
            dist.all_reduce(weight.grad)
        norm = (clip_by_global_norm(weights, None, ranks) ** 2 + float(self.head.grad.square().sum())) ** 0.5
        if not norm < torch.inf:
            raise MMRLError("The critic's gradient is not finite. Lower --model.critic_learning_rate.")
        if self.max_grad_norm and norm > self.max_grad_norm:
            for weight in self._weights.values():
                local(weight.grad).mul_(self.max_grad_norm / (norm + 1e-6))  # type: ignore[arg-type]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Its trained weights and its optimiser's state, each kind by the weight's name."""
        found = {"weight": {name: each.detach() for name, each in self._weights.items()}}
        for kind in (*_MOMENTS, "step") if self.optimizer.state else ():
            found[kind] = {name: self.optimizer.state[each][kind] for name, each in self._weights.items()}
        return found

    @torch.no_grad()
    def restore(self, stored: Stored) -> None:
        require(
            stored["weight"].keys() == self._weights.keys(),
            "The checkpoint's critic trained other weights than the config's does. Resume with its config.yaml.",
        )
        for name, weight in self._weights.items():
            local(weight).copy_(local(stored["weight"][name]))
            if "step" in stored:
                state: dict[str, Any] = {kind: torch.zeros_like(weight) for kind in _MOMENTS}
                for kind, values in state.items():
                    local(values).copy_(local(stored[kind][name]))
                self.optimizer.state[weight] = state | {"step": stored["step"][name].to(weight.device, copy=True)}
