"""Rewards: a score for each completion. Reward subprocesses import this package, so it imports no torch."""

from mmrl.rewards.auto import AutoAnswer
from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.concordance import CCC
from mmrl.rewards.embedding import EmbeddingSimilarity
from mmrl.rewards.episodes import CropIoU, EnvironmentReward, StepReward
from mmrl.rewards.function import FunctionReward
from mmrl.rewards.length import LengthRange, Overlong
from mmrl.rewards.maths import MathAnswer
from mmrl.rewards.model_judge import ModelJudge
from mmrl.rewards.ocr import OCRAnswer
from mmrl.rewards.overlap import BoxIoU, TemporalIoU
from mmrl.rewards.score import Score, Span
from mmrl.rewards.span_judge import SpanJudge
from mmrl.rewards.text import ExactAnswer, Format, MultipleChoice, NumberAnswer, SetMatch, YesNo
from mmrl.rewards.video_r1 import VideoR1Answer

__all__ = [
    "CCC",
    "AutoAnswer",
    "BoxIoU",
    "Completion",
    "CropIoU",
    "EmbeddingSimilarity",
    "EnvironmentReward",
    "ExactAnswer",
    "Format",
    "FunctionReward",
    "LengthRange",
    "MathAnswer",
    "ModelJudge",
    "MultipleChoice",
    "NumberAnswer",
    "OCRAnswer",
    "Overlong",
    "Reward",
    "Score",
    "SetMatch",
    "Span",
    "SpanJudge",
    "StepReward",
    "TemporalIoU",
    "VideoR1Answer",
    "YesNo",
]
