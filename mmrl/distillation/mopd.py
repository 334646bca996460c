"""MOPD: distillation from a teacher for each domain, which ``RoutedTeacher`` chooses."""

from jaxtyping import Float
from torch import Tensor

from mmrl.distillation.base import Distillation
from mmrl.objectives import LossTerm, SAOLoss, SequenceMean
from mmrl.objectives.ratios import log_ratio
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap
from mmrl.utils.errors import not_negative, require


class MOPD(Distillation, LossTerm):
    """``-W d logp``, where d is the teacher's gap, and W the ratio to the sampler, or 0 outside a band.

    Under ``Distill`` a reward's advantage gets the same loss. It is built from the paper's equations, which give no
    values: the weight of 1 and IcePop's band are our reading.

    Args:
        coef: The weight of d.
        low: The band's lower end.
        high: Its upper end.
    """

    name = "mopd_loss"
    needs = ("teacher_logp",)
    aggregation = SequenceMean()
    anchored_on_sampler = True

    def __init__(self, coef: float = 1.0, low: float = 0.5, high: float = 5.0) -> None:
        not_negative(coef=coef)
        require(0 <= low < 1 < high, f"The band from low to high must hold 1, got {low} to {high}. Try 0.5 and 5.")
        self.coef = coef
        self.low = low
        self.high = high
        self.objective = SAOLoss(1 - low, high - 1)

    def __call__(self, logp: Float[Tensor, "batch token"], rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        ratio = log_ratio(logp.detach(), rollouts, against_sampler=True).exp()
        return -ratio * ((self.low < ratio) & (ratio < self.high)) * teacher_gap(rollouts, logp.detach()) * logp
