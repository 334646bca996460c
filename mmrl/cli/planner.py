"""Builds a run from the options of ``fit``, as rank 0 on the CPU, with nothing that would write a file."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from mmrl.cli.trainer import TrainerCLI, _listed, _quieten
from mmrl.datamodules import ImageDataModule
from mmrl.modules.training import TrainingModule
from mmrl.planning.collectives import FirstRank
from mmrl.planning.gpu import Device
from mmrl.planning.ledger import GIB
from mmrl.planning.plan import Plan, make_plan
from mmrl.planning.workload import Workload
from mmrl.training.hooks import having
from mmrl.utils.errors import ConfigError, require

_ONE_QUIET_STEP = {
    "accelerator": "cpu",
    "logger": False,
    "profiler": None,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "fast_dev_run": False,
    "max_epochs": 1,
    "min_epochs": None,
    "min_steps": None,
    "max_time": None,
    "limit_train_batches": None,
    "overfit_batches": 0,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "num_sanity_val_steps": 0,
}


class PlannerCLI(TrainerCLI):
    """Parses the command line as ``fit`` does, without the options that ``plan`` has for itself."""

    def __init__(self, options: list[str]) -> None:
        self._not_run: list[str] = []
        _quieten()
        try:
            with _quiet():
                super().__init__(None, options)
        except MisconfigurationException as error:
            raise ConfigError(f"{error} Check the --trainer options.") from error

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--ckpt_path", type=str | None, help="As in fit. A plan does not depend on it.")
        parser.add_argument("--weights_only", type=bool | None, help="As in fit. A plan does not depend on it.")

    def before_instantiate_classes(self) -> None:
        self.config.ckpt_path = None
        super().before_instantiate_classes()
        trainer = self.config.trainer
        self._on_gpus = trainer.accelerator != "cpu"
        trainer.devices = _count(trainer.devices)
        trainer.limit_val_batches = 0 if trainer.limit_val_batches == 0 else None
        for name, value in _ONE_QUIET_STEP.items():
            trainer[name] = value

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        if getattr(given.strategy, "cpu_offload", False):
            given.strategy.cpu_offload = False
            self._not_run.append("cpu_offload: shards, gradients and the optimiser are counted as if on the GPU.")
        trainer = super().instantiate_trainer(plugins=[FirstRank()], **kwargs)
        # The others only watch and write.
        given_callbacks = _listed(given.callbacks)
        hooked = [*having("on_after_credit", given_callbacks), *having("loss_term", given_callbacks)]
        trainer.callbacks = [each for each in given_callbacks if each in hooked or hasattr(each, "needs")]  # type: ignore[attr-defined]
        return trainer

    def plan(self, workload: Workload, gpu_gib: float) -> Plan:
        require(isinstance(self.model, TrainingModule), "mmrl plan needs a method that trains. Set --model GRPO.")
        require(
            isinstance(self.datamodule, ImageDataModule),
            "mmrl plan takes the sizes of batches from mmrl's own DataModules. Set --data ImageDataModule or "
            "VideoDataModule, with --data.batch_size.",
        )
        device = Device(int(gpu_gib * GIB), self._on_gpus)
        with _quiet():
            plan = make_plan(self.trainer, self.model, self.datamodule, workload, device)
        plan.not_run += self._not_run
        return plan


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning would report on this CPU and this one step, which say nothing of the run."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU available but not used|You defined a `validation_step`")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _count(devices: list[int] | str | int) -> int:
    """The GPUs on each node. Where the config asks for all of them, those of this machine, or one."""
    if str(devices) in ("auto", "-1"):
        return max(1, torch.cuda.device_count())
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(",").split(","))
    return len(devices) if isinstance(devices, list) else devices  # type: ignore[return-value]
