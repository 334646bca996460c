"""Bonuses: additions to the reward that depend on the whole group, a second round of completions or the policy."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.answer_logp import answer_logp
from mmrl.policy.policy import Policy
from mmrl.records.clip import Clip
from mmrl.records.part import Part, Run, Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.extract import references
from mmrl.signals import ShuffledFrames
from mmrl.utils.errors import require
from mmrl.utils.masked import pooled
from mmrl.utils.seeds import generator

__all__ = ["AnswerLikelihood", "Bonus", "LengthBonus", "TemporalBonus"]

# Samples and scores so many completions per prompt. Every rank must call it equally often.
AskAgain = Callable[[Sequence[Prompt], int], Rollouts]

# T-GRPO counts a completion as correct above this accuracy.
_CORRECT = 0.1


class Bonus(Part, ABC):
    """Added to the reward in training, before advantages are taken.

    One that runs the policy has ``with_policy(rollouts, policy)``, which is called in the place of ``__call__``.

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


class AnswerLikelihood(Bonus):
    """A reward without a verifier: the mean log-prob of the reference answer, after the sampled reasoning and ``lead``.

    The sampled answer is cut off first, so it changes nothing. Of several references the likeliest counts. It costs one
    pass without gradient.

    Args:
        lead: What stands between the reasoning and the answer, in the form that the prompt asks for.
    """

    name = "answer_likelihood"
    traits: Traits = ("learns_from_ties",)

    def __init__(self, lead: str = "<answer>") -> None:
        self.lead = lead
        self._warned: set[str] = set()

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        raise TypeError("AnswerLikelihood runs the policy. Call with_policy.")

    def with_policy(self, rollouts: Rollouts, policy: Policy) -> Float[Tensor, "batch"]:
        """A completion that does not show where its reasoning ends gets its group's lowest."""
        # Without the columns, a list of numbers, such as a box, is one answer.
        answers = [references(replace(prompt.sample, columns={})) for prompt in rollouts.prompts]
        if [] in answers:
            where = rollouts.prompts[answers.index([])].sample.where
            self._warn("reference", f"{where}: it has no reference answer. AnswerLikelihood gives such records 0.")
        scores, marked = answer_logp(policy, rollouts, answers, self.lead)
        rollouts.log(f"{self.name}_unmarked", ~marked)
        if len(rollouts) and not marked.any():
            self._warn(
                "marks",
                f"No completion of this batch has </think>, {self.lead.strip() or '<answer>'} or a box, so "
                "AnswerLikelihood cannot tell reasoning from answer, and its groups tie. Ask for that form in the "
                "prompt, set its `lead`, or raise --model.max_new_tokens.",
            )
        # Wrong reasoning scores less than none, so the policy would otherwise learn to leave the marks out.
        return scores.where(marked, pooled(scores, rollouts.group, "amin"))

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=1)
