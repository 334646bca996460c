"""Bonuses for the use of tools, each as its authors' code pays it. They add to a reward that judges the answer."""

import re
from math import floor
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.bonuses import AskAgain, Bonus
from mmrl.records.episode import Episode
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.utils.errors import RecordError, not_negative
from mmrl.utils.masked import pooled

_ACTION = re.compile(r"<action>(.*?)</action>", re.DOTALL)
_CHOICE = re.compile(r"choose frames between (\d{1,9}) and (\d{1,9})")


class _ToolBonus(Bonus):
    traits: Traits = ("reads_correct", "reads_episodes")


def _episodes(rollouts: Rollouts) -> list[Episode]:
    return [episode or Episode() for episode in rollouts.episodes]


class ZoomBonus(_ToolBonus):
    """DeepEyes': for a correct answer, if an image or a clip came back on the way.

    Args:
        bonus: What it gains.
    """

    name = "zoom"

    def __init__(self, bonus: float = 1.2) -> None:
        not_negative(bonus=bonus)
        self.bonus = bonus

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        return (
            self.bonus * rollouts.correct * rollouts.reward.new_tensor([each.media > 0 for each in _episodes(rollouts)])
        )


class CuriosityBonus(_ToolBonus):
    """Pixel Reasoner's: for calling a tool where few of the group do. An episode whose last call failed is wrong.

    Args:
        target: The share of a group that should call one.
        scale: The bonus is this times the shortfall, over the share and over 2, or for a video 1.5.
        cost: Taken off for each call after the first.
    """

    name = "curiosity"

    def __init__(self, target: float = 0.3, scale: float = 0.25, cost: float = 0.05) -> None:
        not_negative(target=target, scale=scale, cost=cost)
        self.target = target
        self.scale = scale
        self.cost = cost

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        episodes, group, new = _episodes(rollouts), rollouts.group, rollouts.reward.new_tensor
        calls = new([len(each.calls) for each in episodes])
        share = pooled((calls > 0).float(), group, "mean")
        spread = new([1.5 if prompt.sample.videos else 2 for prompt in rollouts.prompts])[group]
        bonus = self.scale * (self.target - share).clamp(min=0) / (spread * share) - self.cost * (calls - 1)
        unrepaired = new([bool(each.calls and each.calls[-1].error) for each in episodes])
        return bonus.where(calls > 0, 0) - unrepaired * rollouts.accuracy.nan_to_num()


class FrameThinkerBonus(_ToolBonus):
    """FrameThinker's, on the ``<action>`` tags of its environment.

    The whole reward is 0 if an action is repeated, or if the frames chosen are not the last two numbers of its thought.

    Args:
        choice: For a correct answer after choosing frames.
        look_up: For one after looking up a time, if the question names one.
    """

    name = "frame_thinker"

    def __init__(self, choice: float = 0.02, look_up: float = 0.5) -> None:
        not_negative(choice=choice, look_up=look_up)
        self.choice = choice
        self.look_up = look_up

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        bonuses, valid = [], []
        for episode, index in zip(_episodes(rollouts), rollouts.group.tolist(), strict=True):
            actions = [found[1].strip() for turn in episode.turns if (found := _ACTION.search(turn))]
            is_timed = re.search(r"\d:\d\d", rollouts.prompts[index].sample.question)
            looked = is_timed and any(each.startswith("get frame number at time") for each in actions)
            bonuses.append(self.choice * any(map(_CHOICE.match, actions)) + self.look_up * bool(looked))
            valid.append(len(set(actions)) == len(actions) and all(map(_follows_thought, episode.turns)))
        new = rollouts.reward.new_tensor
        return (new(bonuses) * rollouts.correct).where(new(valid) > 0, -rollouts.reward.nan_to_num())


def _follows_thought(turn: str) -> bool:
    thought, _, action = turn.partition("<action>")
    return not (chosen := _CHOICE.search(action)) or tuple(re.findall(r"\d+", thought)[-2:]) == chosen.groups()


class ToolCostBonus(_ToolBonus):
    """HyperEyes' TRACE: a correct episode gains if it costs no more than the record's reference, and else loses.

    A cost is the turns that call, and then the calls in all. The reference falls to the least cost of a correct episode
    that called, as the paper's abstract has it. The authors' released reward defines that step and skips it.

    Args:
        column: Where a record has its first reference, as those two numbers. One without has none until then.
    """

    name = "tool_cost"

    def __init__(self, column: str = "tool_cost") -> None:
        self.column = column
        self.references: dict[str, list[int]] = {}

    def __call__(self, rollouts: Rollouts, ask_again: AskAgain) -> Float[Tensor, "batch"]:
        episodes, correct, bonuses = _episodes(rollouts), rollouts.correct.tolist(), [0.0] * len(rollouts)
        for index, rows in rollouts.groups().items():
            costs, reference = {row: _cost(episodes[row]) for row in rows}, self._reference(rollouts, index)
            right = {row: cost for row, cost in costs.items() if correct[row] and cost[0]}
            cheap = {row for row, cost in right.items() if not reference or all(map(int.__le__, cost, reference))}
            for members, best, worst in ((cheap, 0.2, 0.05), (right.keys() - cheap, -0.02, -0.1)):
                ranks = sorted({costs[row] for row in members})
                for row in members:
                    bonuses[row] = best + (worst - best) * ranks.index(costs[row]) / max(1, len(ranks) - 1)
            for row in rows:
                if episodes[row].end != "answered":
                    bonuses[row] = -0.5
                elif not correct[row] and reference and not reference[0] <= costs[row][0] <= floor(1.5 * reference[0]):
                    bonuses[row] = -0.1
        return torch.tensor(bonuses).to(rollouts.reward)

    def observe(self, rollouts: Rollouts) -> None:
        episodes, correct = _episodes(rollouts), rollouts.correct.tolist()
        for index, rows in rollouts.groups().items():
            old, costs = self._reference(rollouts, index), [_cost(episodes[row]) for row in rows if correct[row]]
            if lower := [cost for cost in costs if cost[0] and (not old or all(map(int.__le__, cost, old)))]:
                self.references[_key(rollouts, index)] = list(min(lower))

    def _reference(self, rollouts: Rollouts, index: int) -> list[int] | None:
        sample = rollouts.prompts[index].sample
        given = self.references.get(_key(rollouts, index), sample.columns.get(self.column))
        if given is not None and not (isinstance(given, list) and [type(each) for each in given] == [int, int]):
            raise RecordError(f"{sample.where}: its {self.column!r} is {given!r:.60}. Make it [turns, calls].")
        return given

    def state_dict(self) -> dict[str, Any]:
        return {"references": dict(self.references)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.references = dict(state_dict["references"])


def _cost(episode: Episode) -> tuple[int, int]:
    return len({call.turn for call in episode.calls}), len(episode.calls)


def _key(rollouts: Rollouts, index: int) -> str:
    return str(rollouts.prompts[index].seed)
