"""Ends a run on SIGTERM without losing its work."""

import signal
import sys
import threading
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from .checkpoint import last_checkpoint, save_last


class StopOnSigterm(Callback):
    """On SIGTERM to any rank, finishes the rollout and exits with status 143.

    A validation that is due or under way is finished too, since a resumed run would skip it. A run that has had its
    last update ends as usual. Before training and outside ``fit``, it exits after the batch.
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._signalled = self._stopping = False

    def _listen(self, trainer: Trainer, pl_module: Any) -> None:
        # Lightning sets its handler just before these hooks, and restores the one before when the run ends. It would
        # stop in the middle of a rollout, and start a collective that the other ranks do not expect.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))

    on_train_start = on_validation_start = on_test_start = on_predict_start = _listen

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        # Only now has Lightning logged the saved step, and validated it if that was due.
        if self._stopping:
            self._exit(trainer, self._outcome(trainer))

    def _after_evaluation_batch(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if (trainer.state.fn != "fit" or trainer.sanity_checking) and any(pl_module.ranks.gather(self._signalled)):
            self._exit(trainer, "There was nothing to save.")

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _after_evaluation_batch

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self._heed_signal(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._heed_signal(trainer, pl_module)

    def _heed_signal(self, trainer: Trainer, pl_module: Any) -> None:
        at_edge = pl_module.between_rollouts and trainer.global_step < pl_module.total_updates
        if at_edge and any(pl_module.ranks.gather(self._signalled)):
            self._stopping = True
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        pass

    def _outcome(self, trainer: Trainer) -> str:
        return "Nothing was saved, since checkpoints are off."

    def _exit(self, trainer: Trainer, outcome: str) -> None:
        if trainer.is_global_zero:
            print(f"\nStopped by SIGTERM at step {trainer.global_step}. {outcome}", file=sys.stderr, flush=True)
        # Lightning's launcher answers a child's failure by killing the first rank, whose status is the command's.
        raise SIGTERMException(0 if trainer.local_rank else 128 + signal.SIGTERM)


class SaveOnSigterm(StopOnSigterm, Checkpoint):
    """On SIGTERM to any rank, finishes the rollout, saves ``checkpoints/last.ckpt``, and exits with status 143."""

    def _save(self, trainer: Trainer) -> None:
        save_last(trainer)

    def _outcome(self, trainer: Trainer) -> str:
        return f"Saved {last_checkpoint(trainer)}. Go on from it with --ckpt_path last."
