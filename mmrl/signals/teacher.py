"""What a part may ask of a teacher. The teachers run first, so these signals are there before any other is taken."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.policy import LOGP, Reduction
from mmrl.records.rollouts import Rollouts
from mmrl.signals.base import Models, Signal
from mmrl.utils.errors import ConfigError

TEACHER = "teacher"
Logp = Float[Tensor, "token vocabulary"]


class TeacherLogp(Signal):
    """``<teacher>_logp``: each token's log-prob under a teacher. ``<teacher>_mask`` is 1 where it scored."""

    def __init__(self, teacher: str = TEACHER) -> None:
        self.teacher = teacher
        self.name = f"{teacher}_logp"

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        raise ConfigError(f"The signal {self.name!r} needs a teacher. Set --model.teacher.")


class TeacherDistribution(TeacherLogp):
    """Has a teacher keep what a ``Comparison`` needs: its ``top_k`` log-probs, or else its last hidden states."""

    def __init__(self, teacher: str = TEACHER, top_k: int | None = None) -> None:
        super().__init__(teacher)
        self.name = f"{teacher}_mask"
        self.top_k = top_k


class Comparison(Signal):
    """Reduces the policy's whole distribution, and those of teachers, to a value for each token, in chunks.

    As a ``live`` signal it shares the update's own forward pass. It is 0 where one of the teachers did not score.

    Args:
        name: Its key in ``Rollouts.signals``.
        teachers: Their names.
        top_k: If it reads only this many of a teacher's likeliest tokens.
    """

    def __init__(self, name: str, teachers: Sequence[str] = (TEACHER,), top_k: int | None = None) -> None:
        self.name = name
        self.teachers = tuple(teachers)
        self.top_k = top_k

    @property
    def needs(self) -> Sequence[Signal]:  # type: ignore[override]
        return [TeacherDistribution(each, self.top_k) for each in self.teachers]

    @abstractmethod
    def compare(self, tokens: Int[Tensor, "token"], policy: Logp, *teachers: Logp) -> Float[Tensor, "token"]:
        """The value, from the sampled ids and each model's log-probs."""

    def reduction(self, rollouts: Rollouts, models: Models) -> Reduction:
        """For the policy's pass over this micro-batch."""
        mask = rollouts.completion_mask
        tokens, scored = rollouts.completion_ids[mask], has_teacher(rollouts, *self.teachers)[mask]
        teachers = [models.teachers.distribution(name, rollouts, models.policy) for name in self.teachers]

        def reduce(logp: Logp, places: Int[Tensor, "token"]) -> Float[Tensor, "token"]:
            values = self.compare(tokens[places], logp, *(teacher(logp, places) for teacher in teachers))
            return values.where(scored[places], 0)

        return Reduction(self.name, reduce)

    @torch.no_grad()
    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        values = torch.zeros_like(rollouts.old_logp)
        for rows in models.policy.micro_batches(rollouts):
            part = rollouts.select(rows)
            values[rows] = models.policy.score(part, [self.reduction(part, models)]).signals[self.name]
        return values


def has_teacher(rollouts: Rollouts, *teachers: str) -> Bool[Tensor, "batch token"]:
    """The tokens that all these teachers scored."""
    masks = [rollouts.signals[f"{name}_mask"] > 0 for name in teachers or [TEACHER]]
    return torch.stack([rollouts.completion_mask, *masks]).all(dim=0)


def teacher_gap(rollouts: Rollouts, logp: Float[Tensor, "batch token"] | None = None) -> Float[Tensor, "batch token"]:
    """The teacher's log-prob less the policy's, and 0 without a teacher. Default: the policy before it learns."""
    logp = rollouts.signals.get(LOGP, rollouts.old_logp) if logp is None else logp
    return (rollouts.signals[f"{TEACHER}_logp"] - logp).where(has_teacher(rollouts), 0)
