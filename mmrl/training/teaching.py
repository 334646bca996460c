"""Which teachers a run has, and the start-up checks of them."""

from collections.abc import Iterable, Sequence

from lightning.pytorch.utilities import rank_zero_warn

from mmrl.records.part import Part
from mmrl.rewards import BoxIoU
from mmrl.signals import Signal
from mmrl.signals.teacher import TeacherLogp
from mmrl.teachers import Teacher
from mmrl.teachers.prompts import crop_of
from mmrl.training.checks import may_train_on
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import require


def teachers_of(teacher: Teacher | None, parts: Sequence[Part]) -> list[Teacher]:
    """The module's teacher, and those that parts bring with ``teachers(teacher)``. Each has a name of its own."""
    brought = [each for part in parts if hasattr(part, "teachers") for each in part.teachers(teacher)]
    return list({each.name: each for each in [*filter(None, [teacher]), *brought]}.values())


def check_teachers(loop: TrainingLoop, signals: Iterable[Signal]) -> None:
    """Reject a teacher that is missing, that nothing reads, or that the data or the rewards do not suit."""
    signals, teachers, module = list(signals), loop.teachers.teachers, type(loop).__name__
    read = {each.teacher for each in signals if isinstance(each, TeacherLogp)}
    names = {each.name for each in teachers if each.scores}
    require(
        read <= names,
        f"{module} needs a teacher here. Set --model.teacher to a model's name or a Teacher, under Distill, TGDPO or "
        "an RL method.",
    )
    require(
        names <= read,
        f"Nothing in {module} reads the teacher. Use --model Distill, or add a rule or a term that does, such as "
        "--model.credit OPDCredit or --model.loss_terms+=SDARLoss.",
    )
    for teacher in teachers:
        require(
            not teacher.reads_correct or (loop.uses_rewards and bool(loop.rewards.judges)),
            "The teacher must know which completions are correct, and no reward judges that in training. Add one to "
            "--model.rewards, such as ExactAnswer.",
        )
        for member in teacher.members:
            require(not (member.url and loop.environments), "A teacher behind a server cannot score episodes. Load it.")
            _check_view(loop, member)
    with loop.ranks.together():
        loop.teachers.set_up(signals, loop.sampling)


def _check_view(loop: TrainingLoop, teacher: Teacher) -> None:
    if any(isinstance(each, BoxIoU) for each in loop.rewards.rewards.values()):
        require(
            not teacher.crop,
            "BoxIoU makes this a grounding task, and in the teacher's crop every box is elsewhere, so it would punish "
            "right answers. Give the teacher a hint, or use another model, in the place of the crop.",
        )
        if teacher.processor_kwargs or teacher.max_pixels:
            rank_zero_warn(
                "The teacher sees this grounding task at another size. If the model writes boxes in pixels, and not "
                "on a fixed scale, the teacher will punish right answers."
            )
    require(
        not teacher.crop or may_train_on(loop, lambda sample: crop_of(sample) is not None),
        "The teacher sees each record's crop, and the training records have none beside an image. Add a column "
        "'crop', or name yours with --data.columns '{crop: NAME}'.",
    )
    require(
        not (teacher.num_frames or teacher.max_pixels) or may_train_on(loop, lambda sample: sample.videos),
        "The teacher's num_frames and max_pixels act on videos, and the training records have none. For images at "
        "another size, set its processor_kwargs.",
    )
    if hint := teacher.hint:
        require(
            may_train_on(loop, hint.applies_to),
            f"The teacher's hint reads {', '.join(sorted(hint.variables))}, and no training record has all of that. "
            "Name the records' own columns in it.",
        )
        require(
            not hint.reads_sibling or loop.sampling.group_size > 1,
            "The teacher's hint reads a sibling, and each prompt has one completion. Raise --model.group_size.",
        )
        if hint.function:
            hint.function.load()
