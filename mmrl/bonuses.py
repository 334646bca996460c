"""Bonuses: additions to the reward that depend on the whole group, or on a second round of answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.records.part import Part, Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.signals import ShuffledFrames
from mmrl.utils.errors import require

__all__ = ["Bonus", "LengthBonus", "TemporalBonus"]

# Answers some prompts a number of times each, and scores the answers. Every rank must call it equally often.
AskAgain = Callable[[Sequence[Prompt], int], Rollouts]

# T-GRPO takes an answer for right above this accuracy.
_RIGHT = 0.1


class Bonus(Part, ABC):
    """Added to the reward in training, before advantages are taken.

    Attributes:
        name: It is logged as ``train/reward/<name>``, or as ``<name>_bonus`` if a reward has that name.
    """

    traits: Traits = ("adds_reward", "shapes_policy_loss")
    name: str

    @abstractmethod
    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        """The bonus of each of this rank's answers."""


class TemporalBonus(Bonus):
    """T-GRPO's temporal reward: for right answers, if the group does about as well with frames in order as shuffled.

    Half a group of further answers is drawn for each clip, and never trained on. If accuracy is 0 or 1 and all other
    rewards tie, dividing by the group's spread cancels the bonus.

    Args:
        bonus: What a right answer gains.
        margin: The ordered answers' accuracy must reach this times that of the shuffled ones.
    """

    name = "temporal"
    needs_media = "video"
    needs_adapter = True

    def __init__(self, bonus: float = 0.3, margin: float = 0.8) -> None:
        require(bonus > 0 and margin >= 0, "The temporal bonus must be positive, and margin not negative.")
        self.bonus = bonus
        self.margin = margin

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        clips = {index: rows for index, rows in rollouts.groups().items() if rollouts.prompts[index].has_order}
        prompts = [ShuffledFrames().prompt_of(rollouts.prompts[index], rollouts.sampling.seed) for index in clips]
        shuffled = ask_again(prompts, rollouts.sampling.group_size // 2)
        bonus = torch.zeros_like(rollouts.reward)
        for rows, others in zip(clips.values(), shuffled.groups().values(), strict=True):
            accuracy = rollouts.accuracy[rows]
            if accuracy.nanmean() >= self.margin * shuffled.accuracy[others].nanmean():
                bonus[rows] = torch.where(accuracy > _RIGHT, self.bonus, 0).to(bonus)
        rollouts.log("shuffled_accuracy", shuffled.accuracy)
        return bonus


class LengthBonus(Bonus):
    """T-GRPO's length reward: for right answers of a middling length, in a group with at least two right answers.

    Args:
        bonus: What such an answer gains.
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
        right = rollouts.accuracy > _RIGHT
        in_group = rollouts.group[right].bincount(minlength=len(rollouts.prompts))[rollouts.group]
        fits = (self.shortest <= rollouts.lengths) & (rollouts.lengths <= self.longest)
        return self.bonus * (right & fits & (in_group >= 2)).float()
