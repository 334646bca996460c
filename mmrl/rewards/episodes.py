"""Rewards that read what an environment or a tool did."""

import re

import numpy as np

from mmrl.records.episode import Call
from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.overlap import overlaps
from mmrl.utils.errors import RewardError


class _OfEpisodes(Reward):
    judges_answer = False
    scores_tokens = False
    _needs_episodes = True


class StepReward(_OfEpisodes):
    """The sum of what the environment, or verl's tools, paid for each turn."""

    def score(self, completion: Completion) -> float:
        return sum(completion.episode.step_rewards) if completion.episode else 0.0


class EnvironmentReward(_OfEpisodes):
    """What ``get_reward`` gave, on one of TRL's environments. It is added for an environment that has one."""

    judges_answer = True

    def score(self, completion: Completion) -> float | None:
        return completion.episode.reward if completion.episode else None


class CropIoU(_OfEpisodes):
    """Intersection over union between the last crop or clip and the record's. For clips, this is LongVT's reward.

    Args:
        column: Where the record has its box, in the original image's pixels, or its start and end in seconds. A dot
            reaches into a dict.
        weight: As for every reward.
        name: As for every reward.
    """

    def __init__(
        self, column: str = "extra_info.video_segment", weight: float = 1.0, name: str | None = "crop_iou"
    ) -> None:
        super().__init__(weight, name)
        self.column = column

    def score(self, completion: Completion) -> float | None:
        given = completion.sample.columns
        for key in self.column.split("."):
            given = given.get(key) if isinstance(given, dict) else None  # type: ignore[assignment]
        if given is None:
            return None
        numbers = [float(each) for each in re.findall(r"-?\d+(?:\.\d+)?", str(given))]
        if len(numbers) not in (2, 4):
            raise RewardError(
                f"{completion.sample.where}: its {self.column!r} is {given!r:.60}. Make it [x1, y1, x2, y2] or "
                "[start, end]."
            )
        regions = filter(None, map(_region, completion.episode.calls if completion.episode else []))
        if not (alike := [each for each in regions if len(each) == len(numbers)]):
            return 0.0
        return float(overlaps(*(np.reshape(each, (1, 2, -1)) for each in (alike[-1], numbers)))[0, 0])


def _region(call: Call) -> tuple[float, ...] | None:
    """LongVT's own tool does not say what it showed, but its arguments do."""
    times = [call.arguments.get(key) for key in ("start_time", "end_time")]
    given = tuple(each for each in times if isinstance(each, int | float) and abs(each) < 1e9)
    return None if call.error else call.region or (given if len(given) == 2 else None)
