"""What the rules that read a reward's scored spans or tokens have in common."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import require


class SpanCredit(TokenCredit):
    """Reads what the reward of a given name left in ``rollouts.token_rewards``."""

    traits: Traits = ("reads_reward",)
    _example = "SpanJudge"

    def __init__(self, reward: str) -> None:
        self.reward = reward

    def check(self, module: Run) -> None:
        able = [name for name, reward in module.rewards.rewards.items() if reward.scores_tokens]
        require(
            self.reward in able,
            f"{type(self).__name__} reads the spans of a reward named {self.reward!r}, but the rewards that can score "
            f"spans are: {', '.join(able) or 'none'}. Add one to --model.rewards, such as {self._example}, or set "
            "`reward`.",
        )

    def token_scores(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        """What the reward gave each token."""
        scores = rollouts.token_rewards.get(self.reward, torch.zeros_like(rollouts.token_advantage))
        return scores.where(rollouts.completion_mask, 0)

    def channel_scores(self, rollouts: Rollouts) -> list[Float[Tensor, "batch token"]]:
        """The same for each channel that the reward used, its main one included."""
        names = sorted(name for name in rollouts.token_rewards if f"{name}/".startswith(f"{self.reward}/"))
        return [rollouts.token_rewards[name].where(rollouts.completion_mask, 0) for name in names]
