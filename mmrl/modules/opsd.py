"""OPSD: the starting model teaches, with the solution in front of it."""

from typing import Any

from mmrl.distillation import Distillation
from mmrl.modules.distill import Distill, Form
from mmrl.teachers.teacher import Teacher, as_teacher

_HINT = "Here is a reference solution:\n{{ solution | default(answer) }}\nNow solve the problem in your own words."


class OPSD(Distill):
    """On-policy self-distillation, with the authors' defaults and our own wording of the hint.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        teacher: Default: the starting model. Without a hint of its own, it reads the record's ``solution`` or answer.
        method: As in ``Distill``.
        temperature: For sampling in training, and for every pass that scores those samples.
        max_new_tokens: A completion is truncated at this length.
    """

    def __init__(
        self,
        model_name: str,
        *,
        teacher: Teacher | str | None = None,
        method: Distillation | Form = "jsd",
        temperature: float = 1.1,
        max_new_tokens: int = 1024,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model_name,
            teacher=as_teacher(Teacher() if teacher is None else teacher).with_defaults(Teacher(hint=_HINT)),
            method=method,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            **kwargs,
        )
