"""What a run prints when it ends."""

from lightning.pytorch import Callback, LightningModule, Trainer

_HEADLINES = {
    "val/pass@1": "accuracy",
    "val/pass@1_hidden": "accuracy with the media hidden",
    "val/pass@1_shuffled": "accuracy with the frames shuffled",
    "val/reward": "reward",
    "val/loss": "loss",
}


class RunSummary(Callback):
    """Prints the held-out scores before and after training, and where the run folder is."""

    def __init__(self) -> None:
        self.validations: list[tuple[int, dict[str, float]]] = []

    def state_dict(self) -> dict[str, list[tuple[int, dict[str, float]]]]:
        return {"validations": self.validations}

    def load_state_dict(self, state_dict: dict[str, list[tuple[int, dict[str, float]]]]) -> None:
        self.validations = list(state_dict["validations"])

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scores = {
            name: float(trainer.callback_metrics[name]) for name in _HEADLINES if name in trainer.callback_metrics
        }
        self.validations = [*self.validations[:1], (trainer.global_step, scores)]

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir
        if stage == "fit" and self.validations:
            for name, label in _HEADLINES.items():
                found = [f"{scores[name]:.3f} {_when(step)}" for step, scores in self.validations if name in scores]
                if found:
                    trainer.print(f"Held-out {label} ({name}): {' -> '.join(found)}")
        trainer.print(f"Run folder: {folder}")


def _when(step: int) -> str:
    return f"after {step} step{'s' * (step > 1)}" if step else "before training"
