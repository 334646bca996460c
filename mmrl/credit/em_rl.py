"""EM-RL's credit: the policy's own certainty is the only reward, so no labels are needed."""

from typing import Literal

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.outcome import ReplacingCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require
from mmrl.utils.masked import pool_mean


class EMRLCredit(ReplacingCredit):
    """A completion's certainty, minus the mean of the others in its group. This follows the paper.

    Its statistics span one prompt's group. The run's rewards are logged, and not trained on. Both forms are sums,
    which favour short completions: watch ``train/length``.

    Args:
        form: ``token`` takes the negated sum of the entropies, and ``sequence`` the sum of the log-probs.
    """

    traits: Traits = ("makes_own_reward", "ignores_rewards", "learns_from_ties", "lowers_entropy")

    def __init__(self, form: Literal["token", "sequence"] = "token") -> None:
        require(form in ("token", "sequence"), f"form must be token or sequence, got {form!r}.")
        self.form = form
        self.needs = ("entropy" if form == "token" else "logp",)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        mask, group, present = rollouts.completion_mask, rollouts.group, rollouts.lengths > 0
        per_token = -rollouts.signals["entropy"] if self.form == "token" else rollouts.signals["logp"]
        certainty = per_token.where(mask, 0).sum(dim=1)
        rollouts.log("certainty", certainty[present])
        count = group[present].bincount(minlength=int(group.max()) + 1)[group]
        advantage = (certainty - pool_mean(certainty, present, group)) * count / (count - 1).clamp(min=1)
        return advantage[:, None] * mask
