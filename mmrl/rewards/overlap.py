"""Rewards for grounding: how far boxes, or time intervals, overlap the reference's."""

import re
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.commitment import is_firm
from mmrl.rewards.extract import breaks_off, given_answer, reference_answer
from mmrl.rewards.markup import tidy
from mmrl.rewards.score import Score
from mmrl.utils.errors import RewardError, require

Frame = Literal["original", "resized", "0-1000", "0-1"]
Convention = Literal["xyxy", "xywh"]
Regions = Float[np.ndarray, "region corner axis"]

# A digit within a word, as in bbox_2d or x1, is no coordinate.
_COORDINATE = re.compile(r"(?<![\w.])-?(?:\d+(?:\.\d+)?|\.\d+)(?:e-\d+)?")
_TIME = re.compile(r"(?<![\w.])\d+(?::\d\d){0,2}(?:\.\d+)?")
_BETWEEN_COORDINATES = re.compile(r"(?:[\s,;()\[\]]|px)*")
_FARTHEST = 1e9
_LABEL = re.compile(r'"[^"\d\n]{0,200}"')
_OR = re.compile(r"\bor\b", re.IGNORECASE)


class BoxIoU(Reward):
    """Intersection over union between the answer's boxes and the reference's, in the prompt's first image.

    Several boxes are paired one to one, and the sum is divided by the larger count.

    Args:
        frame: What the model's coordinates count: pixels of the ``resized`` image that it saw (Qwen2.5-VL), a scale of
            ``0-1000`` (Qwen2-VL, Qwen3-VL) or ``0-1``, or pixels of the ``original`` image.
        reference_convention: Whether the dataset gives two corners, or a corner, a width and a height, as COCO does.
        reference_frame: What the dataset's coordinates count.
        convention: How the model writes a box.
        threshold: The score from which a completion counts as right.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(
        self,
        frame: Frame,
        reference_convention: Convention,
        reference_frame: Frame = "original",
        convention: Convention = "xyxy",
        threshold: float = 0.5,
        weight: float = 1.0,
        name: str | None = "box_iou",
    ) -> None:
        super().__init__(weight, name)
        for kind, values in [(Frame, (frame, reference_frame)), (Convention, (convention, reference_convention))]:
            for value in values:
                require(value in get_args(kind), f"BoxIoU does not know {value!r}. Use one of {get_args(kind)}.")
        self.frame, self.reference_frame = frame, reference_frame
        self.convention, self.reference_convention = convention, reference_convention
        self.threshold = _checked(threshold)

    def score(self, completion: Completion) -> Score | None:
        reference = _boxes(reference_answer(completion.sample) or "", self.reference_convention)
        if not len(reference):
            return None
        if (reference[:, 1] < reference[:, 0]).any():
            raise RewardError(
                f"{completion.sample.where}: the reference box {completion.sample.answer!r:.60} ends before it starts. "
                f"Correct it, or set the reference_convention of {self.name!r} to xywh if it holds a width and height."
            )
        if self.frame != self.reference_frame:
            reference = reference * self._size(self.frame, completion) / self._size(self.reference_frame, completion)
        return _scored(_boxes(_firm_answer(completion), self.convention), reference, self.threshold)

    def _size(self, frame: Frame, completion: Completion) -> Float[np.ndarray, "2"]:
        pixels = {"original": completion.original_size, "resized": completion.resized_size}
        size = {**pixels, "0-1000": (1000, 1000), "0-1": (1, 1)}[frame]
        if size is None:
            raise RewardError(
                f"{completion.sample.where}: {self.name!r} needs the size of the {frame} image, but the record has no "
                "image, or this model does not see it as one resized image. Choose another frame."
            )
        return np.array(size)


class TemporalIoU(Reward):
    """Intersection over union between the answer's start and end times and the reference's.

    Times are seconds, ``m:ss`` or ``h:mm:ss``. Several intervals are paired as ``BoxIoU`` pairs boxes.

    Args:
        threshold: The score from which a completion counts as right.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(self, threshold: float = 0.5, weight: float = 1.0, name: str | None = "temporal_iou") -> None:
        super().__init__(weight, name)
        self.threshold = _checked(threshold)

    def score(self, completion: Completion) -> Score | None:
        reference = _intervals(reference_answer(completion.sample) or "")
        if not len(reference):
            return None
        return _scored(_intervals(_firm_answer(completion)), reference, self.threshold)


def _checked(threshold: float) -> float:
    require(0 < threshold <= 1, f"threshold must be above 0 and at most 1, got {threshold}. Try 0.5.")
    return threshold


def _firm_answer(completion: Completion) -> str:
    """The given answer, or nothing if it denies or doubts its numbers, or offers others after an "or"."""
    text = tidy(given_answer(completion))
    words = _LABEL.sub("", text)
    if len({tuple(_COORDINATE.findall(part)) for part in _OR.split(words)} - {()}) > 1:
        return ""
    before, *rest = _COORDINATE.split(words)
    if not rest:
        return ""
    after = rest[-1].removeprefix(" seconds").removeprefix("s")
    return text if is_firm(before.rstrip("[( "), after) and not breaks_off(completion, after) else ""


def _boxes(text: str, convention: Convention) -> Regions:
    runs: list[list[float]] = []
    end = 0
    for match in _COORDINATE.finditer(text):
        if not runs or not _BETWEEN_COORDINATES.fullmatch(text, end, match.start()):
            runs.append([])
        runs[-1].append(float(match[0]))
        end = match.end()
    numbers = [number for run in runs if len(run) % 4 == 0 for number in run]
    if sum(map(len, runs)) == 4:  # with words between them, as in x1=10, y1=20
        numbers = [number for run in runs for number in run]
    boxes = np.array(numbers).clip(-_FARTHEST, _FARTHEST).reshape(-1, 2, 2)
    return boxes.cumsum(axis=1) if convention == "xywh" else boxes


def _intervals(text: str) -> Regions:
    clocks = [time.split(":") for time in _TIME.findall(text)]
    times = [sum(float(part) * 60**place for place, part in enumerate(reversed(clock))) for clock in clocks]
    return np.array([] if len(times) % 2 else times).clip(0, _FARTHEST).reshape(-1, 2, 1)


def overlaps(answer: Regions, reference: Regions) -> Float[np.ndarray, "answer reference"]:
    """Intersection over union for each pair."""

    def volume(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high - low).clip(min=0).prod(axis=-1)

    (low, high), (reference_low, reference_high) = answer.transpose(1, 0, 2)[:, :, None], reference.transpose(1, 0, 2)
    both = volume(np.maximum(low, reference_low), np.minimum(high, reference_high))
    either = volume(low, high) + volume(reference_low, reference_high) - both
    return np.divide(both, either, out=np.zeros_like(both), where=either > 0)


def _scored(answer: Regions, reference: Regions, threshold: float) -> Score:
    total = _best_pairing(overlaps(answer, reference)) / max(len(answer), len(reference))
    return Score(total, logs={"accuracy": total >= threshold})


def _best_pairing(overlaps: Float[np.ndarray, "answer reference"]) -> float:
    from scipy.optimize import linear_sum_assignment  # slow to import, and every reward subprocess imports this file

    return float(overlaps[linear_sum_assignment(overlaps, maximize=True)].sum())
