"""Next-token distributions pooled into a few bins: the sampled token, the rest, and each of the likeliest others."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.policy import Policy
from mmrl.policy.vocabulary import in_chunks
from mmrl.records.rollouts import Rollouts
from mmrl.signals import Models, Signal

_MASS = 1 - 1e-5
# The log-prob of an empty bin. It is finite, so that differences are too.
_EMPTY = -80.0


class OldBins(Signal):
    """The bins of the policy that sampled the completions: their log-probs, and then the id of each bin's token.

    The likeliest tokens are the fewest, up to ``top_k``, that hold nearly all the mass. Spare bins have the sampled id.
    """

    name = "old_bins"

    def __init__(self, top_k: int) -> None:
        self.top_k = top_k

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token 2 bin"]:
        def reduce(logp: Tensor, sampled: Tensor) -> Float[Tensor, "token 2 bin"]:
            top = logp.topk(min(self.top_k, logp.shape[1]))
            needed = pad(top.values.exp(), (1, -1)).cumsum(dim=1) < _MASS
            ids = sampled[:, None].repeat(1, self.top_k + 2)
            ids[:, 2 : 2 + needed.shape[1]] = top.indices.where(needed, sampled[:, None])
            return torch.stack([_pool(logp, ids), ids.float()], dim=1)

        bins = rollouts.old_logp.new_zeros(*rollouts.completion_mask.shape, 2, self.top_k + 2)
        with torch.no_grad():
            for rows in models.policy.micro_batches(rollouts):
                micro = rollouts.select(rows)
                bins[rows] = _over_vocabulary(models.policy, micro, reduce, micro.completion_ids)
        return bins


class CurrentBins(Signal):
    """The current policy's log-probs of the same bins."""

    name = "current_bins"

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token bin"]:
        return rollouts.signals[OldBins.name][:, :, 0]  # signals are taken before the policy learns

    def with_gradient(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token bin"]:
        return _over_vocabulary(models.policy, rollouts, _pool, rollouts.signals[OldBins.name][:, :, 1].long())


def _pool(logp: Float[Tensor, "token vocabulary"], ids: Int[Tensor, "token bin"]) -> Float[Tensor, "token bin"]:
    sampled, others = ids[:, :1], ids[:, 2:]
    rest = logp.scatter(1, ids, _EMPTY).logsumexp(dim=1, keepdim=True)
    bins = [logp.gather(1, sampled), rest, logp.gather(1, others).where(others != sampled, _EMPTY)]
    return torch.cat(bins, dim=1).clamp(min=_EMPTY)


def _over_vocabulary(
    policy: Policy,
    rollouts: Rollouts,
    reduce: Callable[[Tensor, Tensor], Tensor],
    given: Int[Tensor, "batch token ..."],
) -> Float[Tensor, "batch token ..."]:
    """One forward pass. ``reduce`` gets a few tokens' whole distributions at a time, with their part of ``given``."""
    mask, sampling = rollouts.completion_mask, rollouts.sampling

    def chunk(states: Tensor, may_end: Tensor, given: Tensor) -> Tensor:
        return reduce(policy.distribution(states, may_end, sampling.temperature), given)

    may_end = mask.nonzero()[:, 1] >= sampling.min_new_tokens
    values = policy(lambda: in_chunks(chunk, policy.states(rollouts)[0], may_end, given[mask]))
    return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)
