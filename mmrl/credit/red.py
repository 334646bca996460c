"""RED's credit: a token is credited with the reward-to-go, and not with what was earned before it."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit.outcome import over_spread
from mmrl.credit.spans import SpanCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class REDCredit(SpanCredit):
    """``A - share * (S[t-1] - S[0]) / std``, where ``S[t]`` is a reward model's score after t tokens.

    The reward gives each token its step, ``S[t] - S[t-1]``, and ``S[L]`` as the total. The steps follow third-party
    code. The paper trains a critic on them: this form without one is our reading. Its statistics span one prompt's
    group, and a tied group gets nothing.

    Args:
        share: How much of the reward is spread over the tokens. The rest stays on the last.
        reward: The name of the reward that scores prefixes. Its weight applies to the steps too.
    """

    traits: Traits = ("assumes_z_score",)
    _example = "a function that returns Score(total, tokens=steps)"

    def __init__(self, share: float = 1.0, reward: str = "reward_model") -> None:
        super().__init__(reward)
        require(0 <= share <= 1, f"share must be from 0 to 1, got {share}. Try 1.")
        self.share = share
        self._weight = 1.0

    def check(self, module: Run) -> None:
        super().check(module)
        self._weight = module.rewards.rewards[self.reward].weight

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        steps = self._weight * self.token_scores(rollouts)
        return rollouts.token_advantage - self.share * over_spread(steps.cumsum(dim=1) - steps, rollouts)
