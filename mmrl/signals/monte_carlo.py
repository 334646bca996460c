"""The values of a completion's prefixes, from the rewards of other ways to go on from them."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.records.rollouts import Rollouts
from mmrl.samplers.branches import Branch
from mmrl.signals.base import Models, Signal
from mmrl.utils.devices import upload
from mmrl.utils.errors import ConfigError


def prefix_values(
    scores: Float[Tensor, "cut branch"], followed: Bool[Tensor, "cut branch"], outcome: float
) -> Float[Tensor, "cut+1"]:
    """The expected score at each cut of a completion, and last its own.

    A branch that followed the completion up to the next cut counts as that cut's value, in place of its own score.
    That adds no bias, and takes all the noise out of a token that the model was sure of. A branch with a NaN
    score counts as the mean of the others that did not follow.
    """
    values = [outcome]
    for own, same in zip(scores.double().flip(0), followed.flip(0), strict=True):
        step = (own - values[-1])[~same].nanmean().nan_to_num() * (~same).double().mean()
        values.append(values[-1] + float(step))
    return torch.tensor(values[::-1], dtype=torch.float64)


class ValueStep(Signal):
    """``value_step``: by how much the expected reward changes over the segment that each token lies in.

    A completion is cut at ``points`` evenly spaced places, and each cut has ``branches`` continuations. Before the
    first token the value is the mean of the group's other rewards. A group without advantages gets 0, and no branches.
    """

    name = "value_step"

    def __init__(self, points: int, branches: int) -> None:
        self.points = points
        self.branches = branches

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        raise ConfigError(f"The signal {self.name!r} samples, so only a method that trains on rewards can take it.")

    def from_branches(
        self, rollouts: Rollouts, continued: Callable[[Sequence[Branch]], Rollouts]
    ) -> Float[Tensor, "batch token"]:
        """``continued`` samples and rewards the branches."""
        ids, lengths, reward = rollouts.completion_ids.tolist(), rollouts.lengths.tolist(), rollouts.reward.cpu()
        scored, learning = (~reward.isnan()).tolist(), (rollouts.advantage != 0).tolist()
        branches, plans = [], []
        for index, members in rollouts.groups().items():
            rows = [row for row in members if scored[row]]
            if len(rows) < 2 or not any(learning[row] for row in rows):
                continue
            for number, row in enumerate(rows, 1):
                cuts = sorted({lengths[row] * part // (self.points + 1) for part in range(self.points + 2)})
                branches += [
                    Branch(rollouts.prompts[index], ids[row][:cut], self.branches, number) for cut in cuts[1:-1]
                ]
                plans.append((row, cuts, reward[[other for other in rows if other != row]].mean()))
        found = continued(branches)
        results = zip(found.completion_ids.tolist(), found.reward.tolist(), strict=True)
        steps = torch.zeros(rollouts.completion_mask.shape, dtype=torch.float32)
        for row, cuts, start in plans:
            own = [(*next(results), end) for end in cuts[2:] for _ in range(self.branches)]
            scores = torch.tensor([score for _, score, _ in own], dtype=torch.float64).view(-1, self.branches)
            followed = torch.tensor([other[:end] == ids[row][:end] for other, _, end in own], dtype=torch.bool)
            values = prefix_values(scores, followed.view_as(scores), float(reward[row]))
            for (first, last), step in zip(pairwise(cuts), values.diff(prepend=start[None].double()), strict=False):
                steps[row, first:last] = step
        rollouts._tally.total("train/branch_tokens", int(found.sampled.sum()))
        return upload(steps, rollouts.group.device)
