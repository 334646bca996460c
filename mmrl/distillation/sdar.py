"""SDAR and PCSD: beside RL, pull up the tokens that a teacher with a hint endorses."""

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.credit.turns import unit_means
from mmrl.objectives import LossTerm
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import at_least_one, not_negative, positive


class SDARLoss(LossTerm):
    """The teacher's gap times a gate on it, which has no gradient. So it pushes no token down. As the authors' code.

    Args:
        coef: Its weight.
        sharpness: The gate is the sigmoid of this times the gap.
    """

    name = "sdar_loss"
    needs = ("teacher_logp",)

    def __init__(self, coef: float = 0.01, sharpness: float = 5.0) -> None:
        not_negative(coef=coef)
        positive(sharpness=sharpness)
        self.coef = coef
        self.sharpness = sharpness

    def gate(self, gap: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """How much each token is pulled."""
        return (self.sharpness * gap).sigmoid()

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        gap = teacher_gap(rollouts, logp)
        return self.gate(gap.detach(), rollouts) * gap


class PCSDLoss(SDARLoss):
    """SDAR, whose gate also looks at the next tokens: it smooths a noisy gap, and closes on a falling one.

    Built from a third party's code and notes, and not the authors'.

    Args:
        coef: Its weight.
        sharpness: As in SDAR.
        window: A token and those after it, so many in all.
    """

    name = "pcsd_loss"

    def __init__(self, coef: float = 0.01, sharpness: float = 5.0, window: int = 8) -> None:
        super().__init__(coef, sharpness)
        at_least_one(window=window)
        self.window = window

    def gate(self, gap: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, mask = rollouts.turn, rollouts.completion_mask
        ahead, inside, turns = (
            pad(x.float(), (0, self.window - 1)).unfold(1, self.window, 1) for x in (gap, mask, turn)
        )
        inside = inside * (turns == turn[..., None])
        offset = torch.arange(self.window, device=gap.device)

        def mean(values: Tensor, weights: Tensor = inside) -> Float[Tensor, "batch token 1"]:
            return (values * weights).sum(dim=2, keepdim=True) / weights.sum(dim=2, keepdim=True).clamp(min=1e-8)

        deviation, lag = ahead - mean(ahead), offset - mean(offset)
        slope = (mean(deviation * lag) / mean(lag.square()).clamp(min=1e-8))[..., 0]
        noisy = ((mean(deviation.square())[..., 0] - 0.05) / 0.45).clamp(0, 1)
        smoothed = gap.lerp(mean(ahead, inside * 0.8**offset)[..., 0], noisy)
        falling = 0.3 * (-slope).clamp(min=0) / (unit_means(gap.abs(), turn, rollouts)[0].gather(1, turn) + 1e-8)
        return super().gate(smoothed, rollouts) * (1 - falling).clamp(0, 1)
