"""Sources decide which completions a training step gets for its prompts."""

from mmrl.samplers.branches import Branch
from mmrl.sources.ahead import SampleAhead
from mmrl.sources.base import Draw, Request, Source
from mmrl.sources.hints import SolutionHints
from mmrl.sources.latr import LATR
from mmrl.sources.mentor import MENTOR
from mmrl.sources.noisy import NoisyRollout
from mmrl.sources.recorded import Recorded
from mmrl.sources.replay import Replay
from mmrl.sources.resum import ReSum
from mmrl.sources.sampled import Sampled

__all__ = [
    "LATR",
    "MENTOR",
    "Branch",
    "Draw",
    "NoisyRollout",
    "ReSum",
    "Recorded",
    "Replay",
    "Request",
    "SampleAhead",
    "Sampled",
    "SolutionHints",
    "Source",
]
