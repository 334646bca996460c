"""The callbacks that the ``mmrl`` command adds by itself."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.callbacks import ProgressBar as AnyProgressBar

from mmrl.scaling.slurm import job_id
from mmrl.utils.errors import require

from .entropy.conflicts import listed_twice
from .run.checkpoint import LastCheckpoint
from .run.completions import CompletionsLog
from .run.preemption import SaveOnSigterm, StopOnSigterm
from .run.progress import ProgressBar
from .run.report import RunReport
from .run.requeue import SlurmRequeue
from .run.rollout_monitor import RolloutMonitor
from .run.sampler_gap import SamplerGapMonitor
from .run.scores import ScoreTable
from .run.summary import RunSummary
from .run.tables import CompletionsTable, shows_tables


def with_defaults(callbacks: list[Callback], trainer: Any) -> list[Callback]:
    """Add each, unless the trainer's options switch it off or the user has given one of its kind."""
    keys = [each.state_key for each in callbacks]
    for each in callbacks:  # Lightning would reject these too, with a traceback
        stateless = type(each).state_dict is Callback.state_dict
        require(stateless or keys.count(each.state_key) == 1, listed_twice(each))
    writes = trainer.logger is not False and not trainer.fast_dev_run
    saves = trainer.enable_checkpointing is not False
    loggers = trainer.logger if isinstance(trainer.logger, list | tuple) else [trainer.logger]
    rivals = {ProgressBar: AnyProgressBar, LastCheckpoint: (LastCheckpoint, ModelCheckpoint)}
    wanted = {
        ProgressBar: trainer.enable_progress_bar is not False,
        LastCheckpoint: saves,
        SlurmRequeue: saves and job_id() is not None,
        SaveOnSigterm: saves,
        StopOnSigterm: not saves,
        CompletionsLog: writes,
        CompletionsTable: writes and any(map(shows_tables, loggers)),
        RunReport: writes,
        RunSummary: writes,
        ScoreTable: writes,
        SamplerGapMonitor: True,
        RolloutMonitor: True,
    }
    given = [kind for kind in wanted if any(isinstance(each, rivals.get(kind, kind)) for each in callbacks)]  # type: ignore[arg-type]
    return [*callbacks, *(kind() for kind in wanted if wanted[kind] and kind not in given)]
