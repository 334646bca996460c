"""GiGPO's credit: turns that start from the same state are compared with each other."""

from collections.abc import Hashable

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit.base import TokenCredit
from mmrl.credit.outcome import scored
from mmrl.credit.turns import by_unit, discounted, paid, step_weight, unit_means
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.devices import upload
from mmrl.utils.errors import not_negative, require
from mmrl.utils.masked import pool_mean, pool_z, pooled


class GiGPOCredit(TokenCredit):
    """Adds to each turn's advantage its discounted return, less the mean of the group's turns from the same state.

    A state is the observation's ids and pixels, or its own ``state``. Crops seldom repeat, so this suits games and
    GUIs: ``train/clustered_turns`` has the share that found a like turn. It follows a third party's copy of the
    authors' code, which counts an episode once for each turn in the group's advantage. Here it counts once.

    Args:
        gamma: The discount for each turn.
        weight: Of the turn's term.
        error_penalty: Taken off the return of a turn in which a call failed.
        scale: Divide the turn's term by its standard deviation. Otherwise, use UnscaledAdvantage too.
    """

    traits: Traits = ("reads_episodes", "reads_reward")

    def __init__(
        self, gamma: float = 0.95, weight: float = 1.0, error_penalty: float = 0.1, scale: bool = True
    ) -> None:
        require(0 <= gamma <= 1, f"gamma must be from 0 to 1, got {gamma}.")
        not_negative(weight=weight, error_penalty=error_penalty)
        self.gamma = gamma
        self.weight = weight
        self.error_penalty = error_penalty
        self.scale = scale
        self._step_weight = 0.0

    def check(self, module: Run) -> None:
        self._step_weight = step_weight(module)

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        turn, rewards = rollouts.turn, paid(rollouts, self._step_weight)
        present = unit_means(rewards, turn, rollouts)[1] & scored(rollouts)[:, None]
        states: dict[Hashable, int] = {}
        cluster, failed = torch.zeros(present.shape, dtype=torch.long), torch.zeros(present.shape, dtype=torch.float32)
        rows = zip(rollouts.group.tolist(), rollouts.inserts, rollouts.episodes, strict=True)
        for row, (group, inserts, episode) in enumerate(rows):
            seen = [insert.key if insert.state is None else insert.state for insert in inserts]
            for number, state in enumerate(seen if inserts and not inserts[0].at else [None, *seen]):
                cluster[row, number] = states.setdefault((group, state), len(states))
            failed[row, [call.turn for call in episode.calls if call.error] if episode else []] = 1
        cluster, failed = upload(cluster, turn.device), upload(failed, turn.device)
        returns = discounted(by_unit(rewards, turn, rollouts), self.gamma) - self.error_penalty * failed
        term = pool_z(returns, present, cluster) if self.scale else returns - pool_mean(returns, present, cluster)
        rollouts.log("clustered_turns", (pooled(present.float(), cluster, "sum") > 1)[present])
        return rollouts.token_advantage + self.weight * term.where(present, 0).gather(1, turn)
