"""Phase credit: a second reward for the turns that explore."""

from jaxtyping import Float
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.credit.base import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import not_negative, require


class PhaseCredit(TokenCredit):
    """Up to the end of the last turn that called a tool, adds the group advantage of a second reward.

    That reward is paid only if the answer is correct. Give it a weight of 0, so that it reaches no later token. This
    follows third-party notes on TRUST-SQL, where the marked turn proposes a schema.

    Args:
        reward: The second reward's name.
        weight: Of its advantage. 0.375 is reported to collapse.
    """

    traits: Traits = ("reads_episodes", "reads_reward", "reads_correct")

    def __init__(self, reward: str = "crop_iou", weight: float = 0.25) -> None:
        not_negative(weight=weight)
        self.reward = reward
        self.weight = weight
        self._advantage = GroupAdvantage()

    def check(self, module: Run) -> None:
        require(
            self.reward in module.rewards.rewards,
            f"PhaseCredit reads a reward named {self.reward!r}, not one of {', '.join(module.rewards.rewards)}. "
            "Add one to --model.rewards, such as CropIoU with a weight of 0, or set `reward`.",
        )
        self._advantage = module.advantage

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        second = self._advantage(rollouts.rewards[self.reward] * rollouts.correct, rollouts.group)
        marked = rollouts.group.new_tensor(
            [each.calls[-1].turn if each and each.calls else -1 for each in rollouts.episodes]
        )
        return rollouts.token_advantage + self.weight * second[:, None] * (rollouts.turn <= marked[:, None])
