"""Callbacks. The ``mmrl`` command adds the logs and monitors by itself; in Python, give them to the Trainer."""

from .entropy.bonus import AdaptiveEntropyBonus
from .entropy.collapse import CollapseGuard
from .entropy.covariance import ClipCov, KLCov
from .entropy.minimisation import EntropyMinimisation
from .entropy.stare import STARE
from .entropy.top_entropy import TopEntropyMask
from .run.checkpoint import LastCheckpoint
from .run.completions import CompletionsLog
from .run.preemption import SaveOnSigterm
from .run.progress import ProgressBar
from .run.report import RunReport
from .run.requeue import SlurmRequeue
from .run.rollout_monitor import RolloutMonitor
from .run.sampler_gap import SamplerGapMonitor
from .run.scores import ScoreTable
from .run.summary import RunSummary
from .run.tables import CompletionsTable

__all__ = [
    "STARE",
    "AdaptiveEntropyBonus",
    "ClipCov",
    "CollapseGuard",
    "CompletionsLog",
    "CompletionsTable",
    "EntropyMinimisation",
    "KLCov",
    "LastCheckpoint",
    "ProgressBar",
    "RolloutMonitor",
    "RunReport",
    "RunSummary",
    "SamplerGapMonitor",
    "SaveOnSigterm",
    "ScoreTable",
    "SlurmRequeue",
    "TopEntropyMask",
]
