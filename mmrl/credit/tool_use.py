"""Tells a zoom that was used from one that was ignored. This rule is mmrl's own, and no study backs it."""

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.credit.base import TokenCredit
from mmrl.credit.turns import by_unit, unit_means
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import positive, require


class ToolUseCredit(TokenCredit):
    """A turn whose result the next turn ignores loses a share of its positive advantage.

    A result is used if hiding the observations makes some token of the next turn less likely by ``threshold``.

    Args:
        strength: That share. 0 only logs ``train/tool_dependence`` and ``train/used_observations``.
        threshold: In nats.
    """

    needs = ("tool_dependence",)
    traits: Traits = ("reads_episodes",)

    def __init__(self, strength: float = 0.5, threshold: float = 1.0) -> None:
        require(0 <= strength <= 1, f"strength must be from 0 to 1, got {strength}.")
        positive(threshold=threshold)
        self.strength = strength
        self.threshold = threshold

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, dependence, advantage = rollouts.turn, rollouts.signals["tool_dependence"], rollouts.token_advantage
        answered = unit_means(dependence, turn, rollouts)[1][:, 1:]
        used = by_unit((dependence > self.threshold).float(), turn, rollouts)[:, 1:] > 0
        rollouts.log("tool_dependence", by_unit(dependence, turn, rollouts)[:, 1:][answered])
        rollouts.log("used_observations", used[answered])
        ignored = pad(answered & ~used, (0, 1)).gather(1, turn)
        return advantage - self.strength * ignored * advantage.clamp(min=0)
