"""Vision-OPD: a moving average of the policy teaches, and sees the part of the image that matters."""

from typing import Any

from mmrl.distillation import Distillation, TeacherDivergence
from mmrl.modules.distill import Distill, Form
from mmrl.teachers.teacher import Teacher, as_teacher

_TEACHER = Teacher(ema_decay=0.95, crop=True)


class VisionOPD(Distill):
    """``Distill`` with the defaults of the authors' script.

    Args:
        model_name: A Hub id, a model's folder, a PEFT folder or an mmrl checkpoint. In Python, also a loaded model.
        teacher: Unless it says otherwise, a moving average with a decay of 0.95, which sees the record's ``crop``.
        method: Default: the Jensen-Shannon divergence on the policy's top 100 and a tail, with a ratio cap of 2.
        group_size: Completions per prompt.
    """

    def __init__(
        self,
        model_name: str,
        *,
        teacher: Teacher | str | None = None,
        method: Distillation | Form | None = None,
        group_size: int = 8,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            model_name,
            teacher=as_teacher(Teacher() if teacher is None else teacher).with_defaults(_TEACHER),
            method=method or TeacherDivergence(0.5, top_k=100, support="student", ratio_cap=2.0),
            group_size=group_size,
            **kwargs,
        )
