"""Bonuses: additions to the reward that depend on the whole group, or on a second round of completions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.records.clip import Clip
from mmrl.records.part import Part, Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.signals import ShuffledFrames
from mmrl.utils.errors import require
from mmrl.utils.seeds import generator

__all__ = ["Bonus", "LengthBonus", "TemporalBonus"]

# Samples and scores so many completions per prompt. Every rank must call it equally often.
AskAgain = Callable[[Sequence[Prompt], int], Rollouts]

# T-GRPO counts a completion as correct above this accuracy.
_CORRECT = 0.1


class Bonus(Part, ABC):
    """Added to the reward in training, before advantages are taken.

    Attributes:
        name: It is logged as ``train/reward/<name>``, or as ``<name>_bonus`` if a reward has that name.
    """

    traits: Traits = ("adds_reward", "shapes_policy_loss")
    name: str

    @abstractmethod
    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        """The bonus of each of this rank's completions."""


class TemporalBonus(Bonus):
    """T-GRPO's temporal reward: for correct completions, if ordered frames do about as well as shuffled ones.

    Half a group more is sampled for each video, and never trained on. If accuracy is 0 or 1 and all other rewards
    tie, dividing by the group's std cancels the bonus.

    Args:
        bonus: What a correct completion gains.
        margin: The ordered completions' accuracy must reach this times that of the shuffled ones.
    """

    name = "temporal"
    needs_media = "video"

    def __init__(self, bonus: float = 0.3, margin: float = 0.8) -> None:
        require(bonus > 0 and margin >= 0, "The temporal bonus must be positive, and margin not negative.")
        self.bonus = bonus
        self.margin = margin

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        videos = {index: rows for index, rows in rollouts.groups().items() if rollouts.prompts[index].has_order}
        prompts = [ShuffledFrames().prompt_of(rollouts.prompts[index], rollouts.sampling.seed) for index in videos]
        # What a tool returns is shuffled too.
        shuffle = partial(_shuffled_clip, seed=rollouts.sampling.seed)
        prompts = [replace(each, readers=replace(each.readers, altered=shuffle)) for each in prompts]
        shuffled = ask_again(prompts, rollouts.sampling.group_size // 2)
        bonus = torch.zeros_like(rollouts.reward)
        for rows, others in zip(videos.values(), shuffled.groups().values(), strict=True):
            accuracy = rollouts.accuracy[rows]
            if accuracy.nanmean() >= self.margin * shuffled.accuracy[others].nanmean():
                bonus[rows] = torch.where(accuracy > _CORRECT, self.bonus, 0).to(bonus)
        rollouts.log("shuffled_accuracy", shuffled.accuracy)
        return bonus


def _shuffled_clip(item: Any, seed: int) -> Any:
    if not isinstance(item, Clip):
        return item
    order = torch.randperm(len(item), generator=generator(seed, str(item.times)))
    return replace(item, frames=item.frames[order.numpy()])


class LengthBonus(Bonus):
    """T-GRPO's length reward: for correct completions of medium length, if their group has two correct ones or more.

    Args:
        bonus: What such a completion gains.
        shortest: The fewest tokens that it may have.
        longest: The most.
    """

    name = "length"

    def __init__(self, bonus: float = 0.2, shortest: int = 320, longest: int = 512) -> None:
        require(shortest <= longest, f"shortest ({shortest}) must not be above longest ({longest}).")
        self.bonus = bonus
        self.shortest = shortest
        self.longest = longest

    def check(self, module: Run) -> None:
        require(
            self.shortest <= module.sampling.max_new_tokens,
            f"LengthBonus pays from {self.shortest} tokens, but max_new_tokens is {module.sampling.max_new_tokens}. "
            "Lower its `shortest`, or switch it off: for TGRPO, with --model.length_bonus 0.",
        )

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        correct = rollouts.accuracy > _CORRECT
        in_group = rollouts.group[correct].bincount(minlength=len(rollouts.prompts))[rollouts.group]
        fits = (self.shortest <= rollouts.lengths) & (rollouts.lengths <= self.longest)
        return self.bonus * (correct & fits & (in_group >= 2)).float()
