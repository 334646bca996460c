"""Dynamic sampling: fills an update with groups that have something to teach."""

import torch

from mmrl.advantages import tied
from mmrl.records.rollouts import Rollouts, concatenate


class GroupPool:
    """Collects untied groups over up to ``max_rounds`` batches, between which the policy does not change."""

    def __init__(self, max_rounds: int) -> None:
        self.max_rounds = max_rounds
        self.rounds: list[Rollouts] = []

    def candidates(self, own: Rollouts) -> Rollouts:
        """The completions that are worth measuring. The last round keeps its ties, in case there is nothing else."""
        return own if len(self.rounds) + 1 == self.max_rounds else _untied(own)

    def add(self, candidates: Rollouts, wanted: int) -> Rollouts | None:
        """Take in a round from all ranks. Returns up to ``wanted`` groups, once it is time to update."""
        self.rounds.append(_untied(candidates))
        pooled = concatenate(self.rounds)
        if len(pooled.prompts) < wanted and len(self.rounds) < self.max_rounds:
            return None
        pooled.log("sampling_rounds", len(self.rounds))
        pooled.log("groups_short", max(0, wanted - len(pooled.prompts)))
        self.rounds = []
        if not len(pooled):
            # An update without advantage, so that a run on such data still reaches its last step.
            candidates.set_advantage(torch.zeros_like(candidates.advantage))
            return candidates
        return concatenate([pooled.select((pooled.group < wanted).nonzero()[:, 0].tolist())])


def _untied(rollouts: Rollouts) -> Rollouts:
    if not len(rollouts):
        return rollouts
    accuracy = rollouts.accuracy.where(rollouts.counted | (rollouts.advantage != 0), torch.nan)
    return rollouts.select((~tied(accuracy, rollouts.group)).nonzero()[:, 0].tolist())
