"""What a user says of a teacher."""

import os
from copy import copy
from typing import Any, Literal, Self

from mmrl.records.sample import Sample
from mmrl.signals.teacher import TEACHER
from mmrl.teachers.hints import Hint
from mmrl.utils.arguments import KeepsArguments
from mmrl.utils.errors import RecordError, at_least_one, require


class Teacher(KeepsArguments):
    """Scores the policy's completions, without gradient. By default it is the starting model, on the policy's prompt.

    Args:
        model_name: Another model: a Hub id, a model's folder, a PEFT folder or an mmrl checkpoint.
        revision: Its branch, tag or commit on the Hub.
        url: A vLLM server that runs that model, in the place of loading it.
        sync_steps: In the place of a model, a copy of the policy that is refreshed after this many steps.
        ema_decay: Or a moving average of the policy, which keeps this share of itself after each rollout.
        processor_kwargs: Settings over the policy's, such as a higher resolution. null takes one out.
        chat_template_kwargs: Likewise, variables for the chat template.
        crop: Show the record's ``crop`` in the place of its first image. Default: only under VisionOPD.
        num_frames: Frames to take from each video, in the place of the DataModule's.
        max_pixels: The most pixels in a frame, in the place of the DataModule's.
        hint: Jinja for text that follows the question. It gets the record's columns, ``answer``, ``completion``, and
            ``sibling``, another completion of the group that is correct.
        hint_function: Or ``file.py:function``, which gets a ``Completion`` and returns that text, or None.
        completions: Which of them it scores.
        max_prompt_tokens: It skips a longer prompt. Default: what its model's context leaves.
    """

    def __init__(
        self,
        model_name: str | None = None,
        *,
        revision: str | None = None,
        url: str | None = None,
        sync_steps: int | None = None,
        ema_decay: float | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        crop: bool | None = None,
        num_frames: int | None = None,
        max_pixels: int | None = None,
        hint: str | None = None,
        hint_function: str | None = None,
        completions: Literal["all", "correct", "incorrect"] = "all",
        max_prompt_tokens: int | None = None,
    ) -> None:
        at_least_one(
            sync_steps=sync_steps, num_frames=num_frames, max_pixels=max_pixels, max_prompt_tokens=max_prompt_tokens
        )
        require(model_name != "", "The teacher's model_name is empty. Give a Hub id or a folder.")
        require(ema_decay is None or 0 < ema_decay < 1, f"ema_decay must be between 0 and 1, got {ema_decay}.")
        require(
            [model_name, sync_steps, ema_decay].count(None) >= 2,
            "model_name, sync_steps and ema_decay each say what the teacher's weights are. Set one of them.",
        )
        require(
            bool(model_name) or not (url or revision),
            "The teacher's url and revision need its model_name, whose processor makes its prompts. Set that too.",
        )
        require(
            completions in ("all", "correct", "incorrect"),
            f"The teacher's completions must be all, correct or incorrect, got {completions!r}.",
        )
        self.model_name = None if model_name is None else os.fspath(model_name)
        self.revision = revision
        self.url = url
        self.sync_steps = sync_steps
        self.ema_decay = ema_decay
        self.processor_kwargs = dict(processor_kwargs or {})
        self.chat_template_kwargs = dict(chat_template_kwargs or {})
        self.crop = crop
        self.num_frames = num_frames
        self.max_pixels = max_pixels
        self.hint = Hint(hint, hint_function) if hint or hint_function else None
        self.completions = completions
        self.max_prompt_tokens = max_prompt_tokens
        self.name = TEACHER
        self.scores = True  # a source's teacher decodes, and scores nothing

    @property
    def members(self) -> list["Teacher"]:
        """The teachers that do its work, of which each record has one."""
        return [self]

    def member_for(self, sample: Sample) -> "Teacher":
        """The one for this record."""
        return self

    @property
    def reads_correct(self) -> bool:
        """Whether the rewards must have judged the completions."""
        return any(each.completions != "all" or (each.hint and each.hint.reads_sibling) for each in self.members)

    def named(self, name: str, **changes: Any) -> Self:
        """A copy with other attributes, whose log-probs are the signal ``<name>_logp``."""
        other = copy(self)
        vars(other).update(changes, name=name)
        return other

    def with_defaults(self, default: "Teacher") -> Self:
        """A copy that has the default's weights, crop and hint, wherever it names none of its own."""
        return self.named(
            self.name,
            ema_decay=self.ema_decay or (None if self.model_name or self.sync_steps else default.ema_decay),
            crop=default.crop if self.crop is None else self.crop,
            hint=self.hint or default.hint,
        )

    def with_model(self, name: str, model_name: str) -> "Teacher":
        """Another model, with this teacher's view."""
        own = Teacher(model_name) if isinstance(self, RoutedTeacher) else self
        return own.named(
            name, model_name=os.fspath(model_name), revision=None, url=None, sync_steps=None, ema_decay=None
        )


class RoutedTeacher(Teacher):
    """A teacher for each domain, as in MOPD.

    Args:
        teachers: For each value of the column, a model's name or a ``Teacher``.
        column: The records' column that chooses among them.
    """

    def __init__(self, teachers: dict[str, Teacher | str], column: str = "teacher_id") -> None:
        super().__init__()
        self.teachers = {str(value): as_teacher(each) for value, each in teachers.items()}
        self.column = column
        require(
            bool(teachers) and not any(isinstance(each, RoutedTeacher) for each in self.teachers.values()),
            "RoutedTeacher needs a model for each domain, as in teachers: {math: MODEL, charts: MODEL}.",
        )
        for name in ("ema_decay", "sync_steps"):
            require(
                len({getattr(each, name) for each in self.members} - {None, 1}) < 2,
                f"RoutedTeacher's teachers share one copy of the policy for {name}. Give them the same value.",
            )

    @property
    def members(self) -> list[Teacher]:
        return list(self.teachers.values())

    def with_defaults(self, default: Teacher) -> Self:
        return type(self)({key: each.with_defaults(default) for key, each in self.teachers.items()}, self.column)

    def member_for(self, sample: Sample) -> Teacher:
        value = sample.columns.get(self.column)
        if str(value) not in self.teachers:
            raise RecordError(
                f"{sample.where}: its {self.column!r} is {value!r:.80}, for which there is no teacher. Make it one of "
                f"{', '.join(self.teachers)}, or add a teacher for it."
            )
        return self.teachers[str(value)]


def as_teacher(given: Teacher | str) -> Teacher:
    """A model's name stands for that model, on the policy's prompt."""
    require(
        isinstance(given, Teacher | str | os.PathLike),
        f"A teacher is a model's name or a Teacher, not a {type(given).__name__}. Save a loaded model to a folder.",
    )
    return given if isinstance(given, Teacher) else Teacher(given)
