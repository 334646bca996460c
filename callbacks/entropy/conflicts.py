"""Finds entropy callbacks that are listed twice, or that must agree with each other."""

from typing import Any, TypeVar

from lightning.pytorch import Trainer

from mmrl.records.part import Traits
from mmrl.training.hooks import TokenCallback
from mmrl.utils.errors import require

Kind = TypeVar("Kind")


def others(callback: object, trainer: Any, kind: type[Kind]) -> list[Kind]:
    """The trainer's other callbacks of some kind."""
    return [each for each in trainer.callbacks if each is not callback and isinstance(each, kind)]


def require_single(callback: object, trainer: Any) -> None:
    """For a callback of which a second would compound or overwrite the first."""
    require(not others(callback, trainer, type(callback)), listed_twice(callback))


def listed_twice(callback: object) -> str:
    return f"{type(callback).__name__} is in --trainer.callbacks twice. Keep one: += adds to the config's callbacks."


class KeepsEntropy(TokenCallback):
    """A callback that works to keep entropy up."""

    traits: Traits = ("raises_entropy",)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self.check(trainer, pl_module)

    def check(self, trainer: Trainer, pl_module: Any) -> None:
        """Raise a ``ConfigError`` if it cannot work with the rest of the run."""
        require_single(self, trainer)
