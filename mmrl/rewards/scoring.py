"""Runs the rewards on a batch of completions, checks what they return, and adds it up."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

import mmrl.rewards
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.function import FunctionReward
from mmrl.rewards.runtime.completions import completions_of, restore_tags
from mmrl.rewards.runtime.runner import Runner, TimedRunner
from mmrl.rewards.runtime.span_scores import locate, token_scores
from mmrl.rewards.score import Score
from mmrl.utils.errors import ConfigError, require, suggestion

_BUILT_IN = {
    name: cls for name, cls in vars(mmrl.rewards).items() if isinstance(cls, type) and Reward in cls.__mro__[1:]
}


class RewardSet:
    """The rewards of a run.

    Args:
        rewards: Reward objects, functions, or references to functions.
        pass_reward: The name of the reward that decides whether a completion is correct.
    """

    def __init__(self, rewards: Sequence[Reward | str | Callable[..., Any]], pass_reward: str | None = None) -> None:
        require(len(rewards) > 0, "There is no reward. List at least one in --model.rewards, such as ExactAnswer.")
        self.rewards: dict[str, Reward] = {}
        for reward in map(_as_reward, rewards):
            require(
                hasattr(reward, "_timeout"),
                f"The reward {type(reward).__name__} is not set up. Call super().__init__() in its constructor.",
            )
            require(
                reward.name not in self.rewards,
                f"Two rewards are named {reward.name!r}, so their logs would mix. Give one of them another `name`.",
            )
            self.rewards[reward.name] = reward
        require(
            pass_reward is None or pass_reward in self.rewards,
            f"pass_reward is {pass_reward!r}, but the rewards are {', '.join(self.rewards)}. Name one of them.",
        )
        self.judges = [pass_reward] if pass_reward else [n for n, r in self.rewards.items() if r.judges_answer]
        self._runners = {name: (TimedRunner if r._timeout else Runner)(r) for name, r in self.rewards.items()}
        self._not_found: dict[str, float] = {}

    def __call__(self, rollouts: Rollouts, tokenizer: Any = None) -> None:
        """Fill in ``rewards``, ``reward``, ``token_rewards``, ``accuracy`` and ``correct``. Spans need a tokenizer."""
        if tokenizer is not None:
            restore_tags(rollouts, tokenizer)
        completions = completions_of(rollouts)
        sound = [each for each in completions if not _is_faulty(each)]
        for name, runner in self._runners.items():
            found = iter(runner.scores(sound) if sound else [])
            scores = [Score(None, tokens={}) if _is_faulty(each) else next(found) for each in completions]
            self._keep_numbers(name, scores, rollouts)
            self._keep_tokens(name, scores, completions, rollouts, tokenizer)
        weighted = torch.stack([reward.weight * rollouts.rewards[name] for name, reward in self.rewards.items()])
        unknown = weighted.isnan().all(dim=0)
        for name, reward in self.rewards.items():
            if reward.weight and reward._always_applies():  # the rest of the sum would rank it as a wrong answer
                unknown |= rollouts.rewards[name].isnan()
        rollouts.reward = weighted.nansum(dim=0).masked_fill(unknown, torch.nan)
        verdict = self.verdict(rollouts)
        rollouts.accuracy, rollouts.correct = rollouts.reward.where(verdict.isnan(), verdict), verdict >= 1

    def totals(self, completions: Sequence[Completion], names: Sequence[str] = ()) -> dict[str, list[float | None]]:
        """The unweighted scores from each of the named rewards, or from all."""
        return {name: [s.total for s in self._runners[name].scores(completions)] for name in names or self._runners}

    def grades_answers(self, name: str) -> bool:
        """Whether that reward seems to compare the answer with the reference."""
        return self._runners[name].grades_answers()

    def _keep_numbers(self, name: str, scores: list[Score], rollouts: Rollouts) -> None:
        logs = [score.logs or {} for score in scores]
        columns = {name: [score.total for score in scores]}
        columns |= {f"{name}/{key}": [each.get(key) for each in logs] for key in sorted(set().union(*logs))}
        for key, values in columns.items():
            rollouts.rewards[key] = rollouts.reward.new_tensor([math.nan if v is None else v for v in values])

    def _keep_tokens(
        self, name: str, scores: list[Score], completions: list[Completion], rollouts: Rollouts, tokenizer: Any
    ) -> None:
        blank = partial(torch.zeros, rollouts.completion_mask.shape, dtype=torch.float32)
        channels: dict[str, Float[Tensor, "batch token"]] = defaultdict(blank)
        for row, (score, completion) in enumerate(zip(scores, completions, strict=True)):
            for channel, values in token_scores(score, completion, tokenizer).items():
                channels[f"{name}/{channel}" if channel else name][row, : len(values)] = torch.from_numpy(values)
            if score.spans:
                not_found = sum(locate(span, completion.text) is None for span in score.spans)
                self._not_found[name] = self._not_found.get(name, 0) + not_found
        rollouts.token_rewards |= {key: values.to(rollouts.reward.device) for key, values in channels.items()}

    def passed(self, rollouts: Rollouts) -> tuple[Bool[Tensor, "batch"], Bool[Tensor, "batch"]]:
        """Whether each completion was judged, and whether its verdict is at least 1."""
        verdict = self.verdict(rollouts)
        return ~verdict.isnan(), verdict >= 1

    def verdict(self, rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """The accuracy, or else the score, from the first judge that applies to each completion. NaN if none does."""
        verdict = torch.full_like(rollouts.reward, torch.nan)
        for name in self.judges:
            for key in (f"{name}/accuracy", f"{name}/acc", name):
                verdict = verdict.where(~verdict.isnan(), rollouts.rewards.get(key, verdict))
            if self.rewards[name]._always_applies():  # where it failed, no later reward speaks for it
                break
        return verdict

    def take_counts(self) -> dict[str, float]:
        """What the rewards have counted since the last call, as ``<reward>/<count>``."""
        counts = {f"{name}/spans_not_found": count for name, count in self._not_found.items()}
        self._not_found = dict.fromkeys(self._not_found, 0)
        return counts | {f"{name}/{key}": n for name, r in self._runners.items() for key, n in r.take_counts().items()}

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()


def _is_faulty(completion: Completion) -> bool:
    """Its environment failed, which says nothing of the model."""
    return completion.episode is not None and completion.episode.end == "fault"


def _as_reward(entry: Reward | str | Callable[..., Any]) -> Reward:
    if isinstance(entry, Reward):
        return entry
    if not isinstance(entry, str) or ":" in entry:
        return FunctionReward(entry)
    names = sorted(_BUILT_IN)
    if entry not in names:
        raise ConfigError(
            f"There is no reward named {entry!r}.{suggestion(entry, names)} "
            f"Use one of {', '.join(names)}, or file.py:function or package.module:function."
        )
    needed = [p.name for p in inspect.signature(_BUILT_IN[entry]).parameters.values() if p.default is p.empty]
    require(
        not needed,
        f"The reward {entry} needs {' and '.join(needed)}. "
        f"Write it as {{class_path: {entry}, init_args: {{{', '.join(f'{name}: ...' for name in needed)}}}}}.",
    )
    return _BUILT_IN[entry]()
