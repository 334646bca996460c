"""What the stages of a step use of the LightningModule. Its classes describe the options."""

from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.bonuses import Bonus
from mmrl.credit import TokenCredit
from mmrl.environments.factory import Environments
from mmrl.environments.multi_turn import MultiTurn
from mmrl.objectives.loss import Loss
from mmrl.policy.policy import Policy, PolicyOptions
from mmrl.policy.preparer import Preparer
from mmrl.records.part import Run
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.rewards.scoring import RewardSet
from mmrl.samplers.base import Sampler, SamplerRun
from mmrl.sources import Source
from mmrl.teachers.roster import Roster
from mmrl.training.schedule import Decay
from mmrl.utils.tally import Tally


class Loop(SamplerRun, Protocol):
    """Enough to sample and score completions."""

    policy: Policy
    policy_options: PolicyOptions
    sampler: Sampler
    rewards: RewardSet
    environments: Environments | None
    seed: int
    total_updates: float

    @property
    def multi_turn(self) -> MultiTurn | None: ...

    @property
    def global_step(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()) -> Rollouts: ...

    def mark_progress(self, rollouts: Rollouts) -> None: ...


class TrainingLoop(Loop, Run, Protocol):
    """Enough to learn from them."""

    source: Source
    uses_rewards: bool
    bonuses: list[Bonus]
    dynamic_sampling: bool
    advantage: GroupAdvantage
    credit: list[TokenCredit]
    loss: Loss
    lr_decay: Decay
    max_grad_norm: float | None
    rollouts: Rollouts | None
    tally: Tally

    @property
    def teachers(self) -> Roster: ...

    @property
    def train_preparer(self) -> Preparer: ...

    def manual_backward(self, loss: Tensor) -> None: ...
