"""How many directions a completion's hidden states span, and how that number grows along the completion."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.activations import traces
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal

RANK_SIGNALS = "effective_rank", "rank_velocity", "rank_acceleration"
# Growth is followed over a completion's last WINDOW tokens, at every STRIDE-th.
WINDOW, STRIDE = 512, 40


@dataclass
class RankMeasure(Signal):
    """One of ``RANK_SIGNALS``, from the last layer, the same on all of a completion's tokens. They share a pass."""

    name: str

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        found = rollouts.old_logp.new_zeros(len(RANK_SIGNALS), len(rollouts), 1)
        for trace in traces(models.policy, rollouts, range(len(rollouts))):
            found[:, trace.row, 0] = found.new_tensor(rank_measures(trace.hidden[1:]))
        rollouts.signals |= dict(zip(RANK_SIGNALS, found * rollouts.completion_mask, strict=True))
        return rollouts.signals[self.name]


def rank_measures(hidden: Float[Tensor, "token dim"]) -> tuple[float, float, float]:
    """The effective rank, the mean of how far each prefix's exceeds the earlier ones', and the mean change in that."""
    last = hidden[-WINDOW:]
    ranks = [effective_rank(last[: end + 1]) for end in range(STRIDE, len(last), STRIDE)]
    gains = [ranks[count] - sum(ranks[:count]) / count for count in range(1, len(ranks))]
    velocity = sum(gains) / len(gains) if gains else 0.0
    acceleration = (gains[-1] - gains[0]) / (len(gains) - 1) if len(gains) > 1 else 0.0
    return effective_rank(hidden), velocity, acceleration


def effective_rank(rows: Float[Tensor, "token dim"]) -> float:
    """``exp`` of the entropy of the centred rows' singular values, taken as shares. 0 if the rows do not differ."""
    # The smaller Gram matrix is much quicker than an SVD. It squares the rounding's effect, so it needs float64.
    centred = rows.double() - rows.double().mean(dim=0)
    gram = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(values / values.sum()).sum().exp()) if values.any() else 0.0
