"""How a step on each token would move the likelihood of its group's correct completions."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.activations import in_float32, traces
from mmrl.policy.policy import Policy
from mmrl.policy.vocabulary import in_chunks
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal


class HiddenReward(Signal):
    """THR's score, 0 in a group without a correct completion. Errors cover only the ids that the group sampled."""

    name = "hidden_reward"

    @torch.no_grad()
    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        found, mask = torch.zeros_like(rollouts.old_logp), rollouts.completion_mask
        for members in rollouts.groups().values():
            if not (rollouts.correct[members, None] & mask[members]).any():
                continue
            sampled = rollouts.completion_ids[members][mask[members]].unique()
            reduce = partial(_errors, models.policy, rollouts.sampling.temperature, sampled)
            rows, errors, hidden = [], [], []
            for trace in traces(models.policy, rollouts, members):
                ids = rollouts.completion_ids[trace.row, mask[trace.row]]
                may_end = torch.arange(len(ids), device=ids.device) >= rollouts.sampling.min_new_tokens
                rows.append(trace.row)
                errors.append(in_chunks(reduce, trace.states, ids, may_end))
                hidden.append(trace.hidden[:-1])
            with in_float32(found.device):
                for row, values in zip(rows, influence(errors, hidden, rollouts.correct[rows].tolist()), strict=True):
                    found[row, : len(values)] = values
        return found


def influence(
    errors: Sequence[Float[Tensor, "token id"]], hidden: Sequence[Float[Tensor, "token dim"]], correct: Sequence[bool]
) -> list[Float[Tensor, "token"]]:
    """``g' M h`` for each token, negated in a wrong completion. M sums each correct one's mean of ``g h'``."""
    completions = list(zip(errors, hidden, correct, strict=True))
    pull = sum(g.T @ h.float() / len(g) for g, h, is_correct in completions if is_correct)
    return [(g @ pull * h).sum(dim=1) * (1 if is_correct else -1) for g, h, is_correct in completions]


def _errors(
    policy: Policy,
    temperature: float,
    sampled: Int[Tensor, "id"],
    states: Float[Tensor, "token width"],
    ids: Int[Tensor, "token"],
    may_end: Bool[Tensor, "token"],
) -> Float[Tensor, "token id"]:
    """The one-hot of each token, minus the distribution that it was sampled from."""
    logp = policy.distribution(states, may_end, temperature)
    return (ids[:, None] == sampled).float() - logp[:, sampled].exp()
