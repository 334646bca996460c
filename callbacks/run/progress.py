"""The progress bar."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar


class ProgressBar(TQDMProgressBar):
    """One bar over all the run's updates, which shows the reward and the entropy."""

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """The bar goes on across epochs."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self.train_progress_bar.total is None:
            total = getattr(pl_module, "total_updates", float("inf"))
            self.train_progress_bar.total = None if total == float("inf") else int(total)
            self.train_progress_bar.n = self.train_progress_bar.initial = trainer.global_step
            self.train_progress_bar.unit = "step"
            self.train_progress_bar.refresh()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.train_progress_bar.n = trainer.global_step
        self.train_progress_bar.set_postfix(self.get_metrics(trainer, pl_module))

    def on_sanity_check_start(self, *_: Any) -> None:
        super().on_sanity_check_start()
        self.val_progress_bar.set_description(self.sanity_check_description)

    @property
    def sanity_check_description(self) -> str:
        return "Before training"

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        return {name.removeprefix("train/"): value for name, value in metrics.items() if name != "v_num"}
