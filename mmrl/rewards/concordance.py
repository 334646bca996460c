"""The regression reward of CCC-GRPO, which judges a number by how it sits among the batch's."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from jaxtyping import Float

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.text import given_number, one_number


class CCC(Reward):
    """The concordance correlation between targets and predictions over the prompts of this rank's batch.

    A completion's own number is the prediction for its prompt, and each other prompt has its group's mean. One without
    a number gets -1 and stays out of the means: that is our reading, where the authors use a random number.
    """

    judges_answer = False
    scores_tokens = False

    def __call__(self, completions: Sequence[Completion]) -> list[float | None]:
        targets = {each.group: one_number(each.sample.answer or "") for each in completions}
        numbers = [given_number(each) for each in completions]
        groups = defaultdict(list)
        for each, number in zip(completions, numbers, strict=True):
            if number is not None and targets[each.group] is not None:
                groups[each.group].append(number)
        places = {group: place for place, group in enumerate(groups)}
        y = np.array([targets[group] for group in groups])
        means = np.array([fmean(group) for group in groups.values()])
        if len(set(y)) == 1:
            warnings.warn(
                f"{self.name!r} got a batch with a single target value, so every number in it scores 0. "
                "If that is common, raise --data.batch_size.",
                stacklevel=1,
            )
        scores: list[float | None] = []
        for each, number in zip(completions, numbers, strict=True):
            if targets[each.group] is None:
                scores.append(None)
            elif number is None:
                scores.append(-1.0)
            else:
                scores.append(_concordance(np.where(np.arange(len(y)) == places[each.group], number, means), y))
        return scores


def _concordance(x: Float[np.ndarray, "prompt"], y: Float[np.ndarray, "prompt"]) -> float:
    if not np.ptp(x) or not np.ptp(y):  # exactly 0, where rounding would leave noise for the advantage to magnify
        return 0.0
    covariance = ((x - x.mean()) * (y - y.mean())).mean()
    spread = x.var() + y.var() + (x.mean() - y.mean()) ** 2
    return float(2 * covariance / spread) if spread else 0.0
