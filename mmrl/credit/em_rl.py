"""EM-RL's credit: the policy's own certainty is the only reward, so no labels are needed."""

from typing import TYPE_CHECKING, Literal

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.checks import require_no_bonuses, require_tied_groups
from mmrl.credit.delta import DelTACredit
from mmrl.credit.outcome import ReplacingCredit
from mmrl.objectives import BalancedMean
from mmrl.objectives.sapo import GuardedTokenMean
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_mean

if TYPE_CHECKING:
    from mmrl.modules import GRPO


class EMRLCredit(ReplacingCredit):
    """An answer's certainty, less the mean of the others in its group. This follows the paper.

    Its statistics span one prompt's group. The run's rewards are logged, and not trained on. Both forms are sums,
    which favour short answers: watch ``train/length``.

    Args:
        form: ``token`` takes the negated sum of the entropies, and ``sequence`` the sum of the log-probabilities.
    """

    def __init__(self, form: Literal["token", "sequence"] = "token") -> None:
        require(form in ("token", "sequence"), f"form must be token or sequence, got {form!r}.")
        self.form = form
        self.needs = ("entropy" if form == "token" else "logp",)

    def check(self, module: "GRPO") -> None:
        super().check(module)
        require_no_bonuses(self, module)
        require_tied_groups(self, module)
        require(
            not isinstance(module.loss.aggregation, BalancedMean | GuardedTokenMean),
            "BalancedMean and SearchSAPO sort answers by their rewards, which EMRLCredit does not train on. "
            "Use another --model.aggregation or --model.objective.",
        )
        require(
            not any(isinstance(rule, DelTACredit) for rule in module.credit),
            "DelTACredit sorts tokens by their answers' rewards, which EMRLCredit does not train on. Remove one.",
        )

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, group, present = rollouts.completion_mask, rollouts.group, rollouts.lengths > 0
        per_token = -rollouts.signals["entropy"] if self.form == "token" else rollouts.signals["logp"]
        certainty = per_token.where(mask, 0).sum(dim=1)
        rollouts.log("certainty", certainty[present])
        count = group[present].bincount(minlength=int(group.max()) + 1)[group]
        advantage = (certainty - pool_mean(certainty, present, group)) * count / (count - 1).clamp(min=1)
        return advantage[:, None] * mask
