"""Signals that score the sampled tokens again under a view."""

import operator
from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.policy import LOGP, Policy
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal
from mmrl.signals.views import View


class ViewLogp(Signal):
    """``logp_<view>``: each token's log-prob under the view. Where that changes nothing, it is ``logp``."""

    needs = (LOGP,)

    def __init__(self, view: View) -> None:
        self.view = view
        self.name = f"logp_{view.name}"
        self.needs_media = view.alters_media

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        logp = rollouts.signals[LOGP].clone()
        for rows, altered in _altered(self.view, rollouts, models.policy):
            logp[rows] = models.policy.measure(altered).logp
        return logp

    def with_gradient(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        return models.policy.score(self.view.apply(rollouts)).logp


class ViewKL(Signal):
    """``kl_<view>``: the exact KL divergence, over the whole vocabulary, from the policy to the policy under the view.

    ``k3(logp_<view> - logp)`` estimates the same from the sampled token alone, with one pass in place of two.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.name = f"kl_{view.name}"
        self.needs_media = view.alters_media

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        divergence = torch.zeros_like(rollouts.old_logp)
        for rows, altered in _altered(self.view, rollouts, models.policy):
            divergence[rows] = models.policy.divergence(rollouts.select(rows), altered)
        return divergence


def _altered(view: View, rollouts: Rollouts, policy: Policy) -> Iterator[tuple[list[int], Rollouts]]:
    """The rows that the view changes, a micro-batch at a time so that few altered pixels exist at once."""
    for batch in policy.micro_batches(rollouts):
        altered = view.apply(rollouts.select(batch))
        pairs = zip(rollouts.group[batch].tolist(), altered.group.tolist(), strict=True)
        changed = [
            row
            for row, (old, new) in enumerate(pairs)
            if altered.prompts[new] is not rollouts.prompts[old]
            or any(map(operator.is_not, altered.inserts[row], rollouts.inserts[batch[row]]))
        ]
        if changed:
            yield [batch[row] for row in changed], altered.select(changed)
