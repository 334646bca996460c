"""TS-GRPO's credit: the reasoning and the final answer each learn from their own rewards."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.text import AfterReasoning, after_reasoning
from mmrl.utils.errors import require


class TwoSpanCredit(TokenCredit):
    """One group advantage for the reasoning, and another for the final answer. Its statistics span one prompt's group.

    With ``TwoSpanObjective``, this is our reading of TS-GRPO's abstract. The final answer is all that follows the last
    ``</think>``, or else starts at the last ``<answer>``. Without either all is reasoning: watch ``train/has_answer``.

    Args:
        reasoning_rewards: The names of the rewards that score the reasoning. All others score the final answer.
    """

    traits: Traits = ("replaces_advantage",)
    needs = (AfterReasoning(),)

    def __init__(self, reasoning_rewards: Sequence[str] = ("format",)) -> None:
        require(
            not isinstance(reasoning_rewards, str) and len(reasoning_rewards) > 0,
            f"reasoning_rewards must be a list of names, such as [format], got {reasoning_rewards!r}.",
        )
        self.reasoning_rewards = list(reasoning_rewards)
        self._weights: dict[str, float] = {}
        self._advantage = GroupAdvantage()

    def check(self, module: Run) -> None:
        self._weights = {name: reward.weight for name, reward in module.rewards.rewards.items()}
        self._advantage = module.advantage
        require(
            set(self.reasoning_rewards) < set(self._weights),
            f"TwoSpanCredit scores the reasoning by {', '.join(self.reasoning_rewards)} and the final answer by the "
            f"other rewards, but the run has {', '.join(self._weights)}. List a reward for each in --model.rewards, "
            "and name those of the reasoning in `reasoning_rewards`.",
        )

    def _advantage_from(self, names: list[str], rollouts: Rollouts) -> Float[Tensor, "batch 1"]:
        scores = torch.stack([self._weights.get(name, 1) * rollouts.rewards[name] for name in names])
        reward = scores.nansum(dim=0).masked_fill(scores.isnan().all(dim=0), torch.nan)
        return self._advantage(reward, rollouts.group)[:, None]

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        # `<reward>/<key>` is only logged. What is left are the rewards and the bonuses.
        trained = [name for name in rollouts.rewards if name in self._weights or "/" not in name]
        answer = self._advantage_from([name for name in trained if name not in self.reasoning_rewards], rollouts)
        final = after_reasoning(rollouts)
        rollouts.log("has_answer", final.any(dim=1))
        return answer.where(final, self._advantage_from(self.reasoning_rewards, rollouts)) * rollouts.completion_mask
