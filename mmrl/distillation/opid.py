"""OPID: a model that has read the finished episode writes skills, and the policy teaches itself with them."""

from jaxtyping import Float
from torch import Tensor

from mmrl.credit import TokenCredit
from mmrl.records.part import Run, Traits
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import TeacherLogp, has_teacher, teacher_gap
from mmrl.teachers import Teacher
from mmrl.utils.errors import at_least_one, not_negative, require


class OPIDCredit(TokenCredit):
    """Adds ``coef`` times the gap under each turn's skill. Checked against the authors' code.

    The teacher's ``hint_function`` writes the skills. It returns the episode's, or a dict of that under ``"episode"``
    and one for any turn under its number, counted from 0. A turn's own skill takes a further pass.

    Args:
        coef: The weight of the gap.
        max_turns: At least the module's.
    """

    traits: Traits = ("reads_episodes",)

    def __init__(self, coef: float = 0.001, max_turns: int = 5) -> None:
        not_negative(coef=coef)
        at_least_one(max_turns=max_turns)
        self.coef = coef
        self.names = [f"turn_{number}" for number in range(max_turns)]
        self.needs = ("logp", TeacherLogp(), *map(TeacherLogp, self.names))

    def check(self, module: Run) -> None:
        require(
            module.max_turns <= len(self.names), f"Set OPIDCredit's max_turns to {module.max_turns}, as the module's."
        )

    def teachers(self, teacher: Teacher | None) -> list[Teacher]:
        hint = teacher.hint if teacher else None
        require(
            bool(hint and hint.function),
            "OPIDCredit needs a function that writes the skills. Set --model.teacher "
            "'{sync_steps: 1, hint_function: skills.py:write}'.",
        )
        assert teacher is not None
        assert hint is not None
        return [teacher.named(name, hint=hint.for_turn(number)) for number, name in enumerate(self.names)]

    def __call__(self, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
        gap, turn = teacher_gap(rollouts), rollouts.turn
        for number, name in enumerate(self.names):
            own = rollouts.signals[f"{name}_logp"] - rollouts.signals["logp"]
            gap = own.where(has_teacher(rollouts, name) & (turn == number), gap)
        return rollouts.token_advantage + self.coef * gap
