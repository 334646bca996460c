"""RLCSD: a token gains credit if a right sibling, as a hint, makes it likelier than wrong ones do."""

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.records.part import Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import TeacherLogp, has_teacher
from mmrl.teachers import Teacher
from mmrl.utils.errors import at_least_one, not_negative, positive, require

_HINT = "Here is one solution:\n{{ sibling }}\nNow answer the question yourself."


class RLCSDCredit(TokenCredit):
    """Adds that contrast to the advantage, and never turns its sign. Checked against the authors' code.

    The tokens that it moves and the others each get a mean of their own. A completion that lacks a right or a wrong
    sibling leaves the loss. Without ``teacher``, that is a copy of the policy which is refreshed every 10 steps.

    Args:
        strength: The most that is added.
        tau: The contrast is divided by this, and goes through tanh. At 0.02, bf16's rounding alone can move a token.
        threshold: A smaller change is not made.
        eta: The weight of the moved tokens' mean.
        wrong_hints: The most wrong siblings. Each takes a pass.
    """

    traits: Traits = ("reads_correct", "assumes_token_mean")

    def __init__(
        self, strength: float = 0.5, tau: float = 0.02, threshold: float = 0.02, eta: float = 1.0, wrong_hints: int = 4
    ) -> None:
        not_negative(strength=strength, threshold=threshold, eta=eta)
        positive(tau=tau)
        at_least_one(wrong_hints=wrong_hints)
        self.strength = strength
        self.tau = tau
        self.threshold = threshold
        self.eta = eta
        self.wrong = [f"wrong_{number}" for number in range(wrong_hints)]
        self.needs = (TeacherLogp(), *map(TeacherLogp, self.wrong))

    def teachers(self, teacher: Teacher | None) -> list[Teacher]:
        teacher = teacher or Teacher(sync_steps=10, hint=_HINT)
        hint = teacher.hint
        require(
            hint is not None and hint.reads_sibling,
            "RLCSDCredit shows its teacher right and wrong siblings. Put {{ sibling }} in the teacher's hint.",
        )
        assert hint is not None
        return [teacher, *(teacher.named(name, hint=hint.with_wrong_sibling(n)) for n, name in enumerate(self.wrong))]

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        valid = torch.stack([has_teacher(rollouts, name) for name in self.wrong])
        wrong = torch.stack([rollouts.signals[f"{name}_logp"] for name in self.wrong]).where(valid, -1e30)
        contrast = rollouts.signals["teacher_logp"] - wrong.logsumexp(dim=0) + valid.sum(dim=0).clamp(min=1).log()
        change, advantage = self.strength * (contrast / self.tau).tanh(), rollouts.token_advantage
        mask = rollouts.loss_mask = rollouts.loss_mask & has_teacher(rollouts) & valid.any(dim=0)
        moved = mask & (change.abs() > self.threshold)
        rest = mask & ~moved
        rollouts.log("contrasted_tokens", moved[mask])
        changed = (advantage + change).where((advantage + change) * advantage > 0, 0)
        means = self.eta * changed * moved / moved.sum().clamp(min=1) + advantage * rest / rest.sum().clamp(min=1)
        return means * mask.sum()
