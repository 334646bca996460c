"""Carries a run across SLURM's time limit."""

import signal
import subprocess
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from mmrl.scaling.slurm import job_id, note_run
from mmrl.utils.errors import MMRLError, brief

from .checkpoint import last_checkpoint, save_last


class SlurmRequeue(Checkpoint):
    """On SIGUSR1, finishes the rollout, saves, and puts the job back in the queue. ``mmrl fit`` then resumes by itself.

    Lightning's own handler would save at once, in the middle of a step, which ranks do not reach together.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.signalled = self.saved = False
        if stage == "fit":
            self.previous = signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "signalled", True))
            checkpoint = last_checkpoint(trainer)
            if trainer.is_global_zero:
                note_run(trainer.default_root_dir, checkpoint)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        at_edge = pl_module.between_rollouts and trainer.global_step < pl_module.total_updates
        if at_edge and any(pl_module.ranks.gather(self.signalled)):
            save_last(trainer)
            self.saved = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.saved:  # only now has Lightning logged the saved step, and validated it if that was due
            with pl_module.ranks.together():
                if trainer.is_global_zero:
                    print(f"\nSaved step {trainer.global_step}. Requeueing job {job_id()}.", flush=True)
                    self._requeue()
            raise SystemExit(0)

    def _requeue(self) -> None:
        try:
            subprocess.run(["scontrol", "requeue", job_id() or ""], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise MMRLError(
                f"The run is saved, but the job was not requeued ({brief(error)}). Submit it again with --ckpt_path."
            ) from error

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            signal.signal(signal.SIGUSR1, self.previous)
