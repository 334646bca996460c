"""What the rules that work by turn have in common."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mmrl.records.part import Run
from mmrl.records.rollouts import Rollouts
from mmrl.rewards import StepReward
from mmrl.utils.devices import upload


def by_unit(
    values: Float[Tensor, "batch token"], unit: Int[Tensor, "batch token"], rollouts: Rollouts
) -> Float[Tensor, "batch unit"]:
    """The sum over each turn or span, which are numbered from 0 in each row. ``gather(1, unit)`` spreads it back."""
    sums = values.new_zeros(len(values), int(unit.max()) + 1)
    return sums.scatter_add(1, unit, values.where(rollouts.completion_mask, 0))


def unit_means(
    values: Float[Tensor, "batch token"], unit: Int[Tensor, "batch token"], rollouts: Rollouts
) -> tuple[Float[Tensor, "batch unit"], Bool[Tensor, "batch unit"]]:
    """Likewise the mean, and which of the units each row has."""
    counts = by_unit(torch.ones_like(values), unit, rollouts)
    return by_unit(values, unit, rollouts) / counts.clamp(min=1), counts > 0


def starts_of(unit: Int[Tensor, "batch token"], rollouts: Rollouts) -> Bool[Tensor, "batch token"]:
    """The first token of each."""
    return (unit != pad(unit, (1, 0), value=-1)[:, :-1]) & rollouts.completion_mask


def spans_of(rollouts: Rollouts, length: int, last_apart: bool = False) -> Int[Tensor, "batch token"]:
    """Numbers runs of so many tokens, which start afresh with each turn. A turn's last token may be one by itself."""
    mask, firsts = rollouts.completion_mask, starts_of(rollouts.turn, rollouts)
    places = torch.arange(mask.shape[1], device=mask.device)
    starts = (places - (firsts * places).cummax(dim=1).values) % length == 0
    if last_apart:
        starts |= pad((firsts | ~mask)[:, 1:], (0, 1), value=True)
    return ((starts & mask).cumsum(dim=1) - 1).clamp(min=0)


def discounted(
    values: Float[Tensor, "batch unit"], factor: Float[Tensor, "batch 1"] | float
) -> Float[Tensor, "batch unit"]:
    """Each value plus all later ones, times the factor for each place between them."""
    reach = 1
    while reach < values.shape[1]:  # each round doubles how far the sums reach
        values = values + factor**reach * pad(values[:, reach:], (0, reach))
        reach *= 2
    return values


def step_weight(module: Run) -> float:
    """The weight that step rewards have in the reward."""
    return sum(each.weight for each in module.rewards.rewards.values() if isinstance(each, StepReward))


def paid(rollouts: Rollouts, step_weight: float) -> Float[Tensor, "batch token"]:
    """The reward where it was earned: each turn's own on its last token, and the rest on the episode's."""
    steps = torch.zeros(rollouts.completion_mask.shape, dtype=torch.float32)
    for row, (episode, inserts) in enumerate(zip(rollouts.episodes, rollouts.inserts, strict=True)):
        ends = [insert.at - 1 for insert in inserts if insert.at]
        for end, reward in zip(ends, episode.step_rewards, strict=False) if episode and step_weight else ():
            steps[row, end] = step_weight * reward
    steps = upload(steps, rollouts.reward.device)
    rest = (rollouts.reward - steps.sum(dim=1))[:, None]
    return steps.scatter_add(1, (rollouts.lengths[:, None] - 1).clamp(min=0), rest).where(~rest.isnan(), 0)
