"""The teachers of one run: their models, and what they make of each rollout."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.policy.loading import load_adapter
from mmrl.policy.origin import Origin, find_origin
from mmrl.policy.policy import Policy, may_end_at
from mmrl.policy.preparer import Preparer
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.ranks import Ranks
from mmrl.signals import Signal
from mmrl.signals.teacher import TEACHER, TeacherDistribution, teacher_gap
from mmrl.teachers.alignment import Alignment
from mmrl.teachers.follower import Follower
from mmrl.teachers.lessons import Lesson, keys_of
from mmrl.teachers.passes import Logp, Scorer
from mmrl.teachers.prompts import TeachingPreparer, view_of
from mmrl.teachers.served import ServedTeacher
from mmrl.teachers.teacher import Teacher
from mmrl.utils.devices import upload
from mmrl.utils.errors import ConfigError

# Gives the reference model, or else the policy, ready for passes without gradient.
Running = Callable[[bool], AbstractContextManager[Policy]]

_OWN_OPTION = re.compile(r"--model\.(?=model_name|revision|processor_kwargs|chat_template_kwargs)")


@dataclass
class _Seat:
    """One member of a teacher, made ready."""

    teacher: Teacher
    member: Teacher
    origin: Origin
    adapter: Adapter
    scorer: Scorer
    context_length: int | None
    server: ServedTeacher | None = None

    @property
    def weights(self) -> str:
        """The same for members that share them."""
        member = self.member
        if member.model_name:
            return f"{member.model_name}@{member.revision}"
        return "average" * bool(member.ema_decay) or "copy" * ((member.sync_steps or 1) > 1)


class Roster:
    """It is made before any weights load, and rejects a teacher that cannot score the policy.

    Args:
        teachers: Each with its own name.
        origin: The policy's.
        adapter: Likewise.

    Attributes:
        models: The other models, once they are loaded.
    """

    def __init__(self, teachers: Sequence[Teacher], origin: Origin, adapter: Adapter) -> None:
        self.teachers = teachers
        self.models: dict[str, Policy] = {}
        self._followers: dict[str, Follower] = {}
        self._warned: set[str] = set()
        self._views: dict[str | None, tuple[Origin, Adapter, Alignment]] = {}
        self._seats: list[_Seat] = []
        for teacher in teachers:
            for member in teacher.members:
                if (view := view_of(member)) not in self._views:
                    self._views[view] = _open(member, origin, adapter)
                found, own, alignment = self._views[view]
                self._seats.append(_Seat(teacher, member, found, own, Scorer(alignment, None), own.context_length))

    @property
    def needs_reference(self) -> bool:
        """Whether one is the starting model."""
        return any(_is_start(seat.member) for seat in self._seats)

    @property
    def adapters(self) -> dict[str, Adapter]:
        """What prepares each view."""
        return {view: adapter for view, (_, adapter, _) in self._views.items() if view}

    @property
    def origins(self) -> list[Origin]:
        return [seat.origin for seat in self._seats]

    def preparer(self, preparer: Preparer) -> Preparer:
        """The policy's, which now prepares the teachers' prompts too."""
        return TeachingPreparer(**vars(preparer), teachers=self.teachers, adapters=self.adapters)

    def set_up(self, signals: Iterable[Signal], sampling: Sampling) -> None:
        """Learn from the run's signals what each teacher must keep, and check those behind a server."""
        wanted = {each.teacher: each for each in signals if isinstance(each, TeacherDistribution)}
        for seat in self._seats:
            seat.scorer = Scorer(seat.scorer.alignment, wanted.get(seat.teacher.name))
            if seat.member.url:
                seat.server = ServedTeacher(seat.member.url, seat.adapter, seat.scorer.alignment, seat.scorer.wanted)
                seat.context_length = seat.server.check(sampling)

    def load(self, load: Callable[[Origin, Adapter], Policy]) -> None:
        """Load the other models."""
        for seat in self._seats:
            if seat.member.model_name and not seat.member.url and seat.weights not in self.models:
                self.models[seat.weights] = load(seat.origin, seat.adapter)

    def model_of(self, teacher: Teacher) -> tuple[Policy, str | None, Alignment]:
        """Of a teacher that is another model: that model, the name of its view, and its alignment."""
        seat = next(seat for seat in self._seats if seat.member is teacher)
        return self.models[seat.weights], view_of(teacher), seat.scorer.alignment

    def start(self, policy: Policy, stored: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Make the copies of the policy, from ``state`` where a checkpoint has it."""
        members = {seat.weights: seat.member for seat in self._seats if seat.weights and not seat.member.model_name}
        self._followers = {
            name: Follower(policy, member.sync_steps or 1, member.ema_decay or 0.0, stored.get(name, {}))
            for name, member in members.items()
        }

    def state(self) -> dict[str, dict[str, Tensor]]:
        return {name: dict(follower.weights) for name, follower in self._followers.items()}

    def finish(self, rollouts: Rollouts | None, before: int, after: int) -> None:
        """After a rollout's updates, which went from one step to another."""
        for follower in self._followers.values():
            follower.follow(before, after)
        for model in self.models.values():
            model.forget_features()
        for seat in self._seats:
            seat.scorer.head = []
        for prompt in rollouts.prompts if rollouts else ():
            prompt.taught.clear()

    def score(self, own: Rollouts, policy: Policy, ranks: Ranks, running: Running) -> None:
        """Give this rank's completions each teacher's signals. Every rank must call it."""
        for teacher in (each for each in self.teachers if each.scores):
            own.signals |= {f"{teacher.name}_{kind}": torch.zeros_like(own.old_logp) for kind in ("logp", "mask")}
        for number, seat in enumerate(self._seats):
            if not seat.teacher.scores:
                continue
            with ranks.together():
                lesson = Lesson(own, seat.teacher, seat.member, seat.adapter, seat.context_length)
            own._tally.total("train/teacher_too_long", lesson.too_long)
            for kind in lesson.warnings.keys() - self._warned:
                self._warned.add(kind)
                warnings.warn(lesson.warnings[kind], stacklevel=1)
            if seat.server:
                with ranks.together():
                    if len(lesson.rollouts):
                        lesson.keep(number, range(len(lesson.rollouts)), *seat.server.read(lesson.rollouts))
                continue
            with self._running(seat, ranks, running) as model, ranks.together():
                seat.scorer.take_head(model)
                for rows in model.micro_batches(lesson.rollouts):
                    lesson.keep(number, rows, *seat.scorer.read(model, policy, lesson.rollouts.select(rows)))

    def log(self, own: Rollouts) -> None:
        """The share of completions that had the teacher, and its gap on their tokens."""
        if len(own) and f"{TEACHER}_mask" in own.signals:
            scored = own.signals[f"{TEACHER}_mask"] > 0
            own.log("teacher_share", scored.any(dim=1))
            if not own.sampling.recorded:
                gap = teacher_gap(own)[scored]
                own.log("teacher_gap", gap)
                own.log("teacher_abs_gap", gap.abs())

    @contextmanager
    def _running(self, seat: _Seat, ranks: Ranks, running: Running) -> Iterator[Policy]:
        if seat.member.model_name:
            with in_lockstep(self.models[seat.weights], ranks):
                yield self.models[seat.weights]
        else:
            swapped = self._followers[seat.weights].in_place() if seat.weights else nullcontext()
            with swapped, running(_is_start(seat.member)) as model:
                yield model

    def distribution(self, name: str, part: Rollouts, policy: Policy) -> Callable[[Logp, Int[Tensor, "token"]], Logp]:
        """For a micro-batch: a teacher's log-probs at some of its tokens, or the policy's where it did not score."""
        may_end, lengths, members = may_end_at(part), part.lengths.tolist(), []
        rows: list[tuple[Prompt, Any]] = keys_of(part)
        for number, seat in enumerate(self._seats):
            kept = [prompt.taught.get((number, key)) for prompt, key in rows]
            like = next((each for each in kept if each is not None), None)
            if seat.teacher.name == name and like is not None:
                pairs = list(zip(kept, lengths, strict=True))
                values = torch.cat([like.new_zeros(n, like.shape[1]) if each is None else each for each, n in pairs])
                own = torch.tensor([each is not None for each, n in pairs for _ in range(n)])
                mask = None if own.all() else upload(own, policy.device)
                members.append((seat.scorer.distribution(policy, part.sampling), upload(values, policy.device), mask))

        @torch.no_grad()
        def at(logp: Logp, places: Int[Tensor, "token"]) -> Logp:
            found = logp.detach()
            for restore, values, mask in members:
                own = restore(values[places], may_end[places])
                found = own if mask is None else own.where(mask[places, None], found)
            return found

        return at


def _is_start(member: Teacher) -> bool:
    return not (member.model_name or member.sync_steps or member.ema_decay)


def _open(member: Teacher, origin: Origin, adapter: Adapter) -> tuple[Origin, Adapter, Alignment]:
    """The teacher's processor has the policy's settings, then those of its checkpoint if it is one, then its own."""
    if not (member.model_name or member.processor_kwargs or member.chat_template_kwargs):
        return origin, adapter, Alignment(adapter, adapter, None)
    try:
        found = origin
        if member.model_name:
            found = find_origin(member.model_name, revision=member.revision, trust_remote_code=origin.trust_remote_code)
        elif not (origin.processor is None or isinstance(origin.processor, str)):
            raise ConfigError("Its settings have no effect on the policy's loaded processor. Give that by its name.")
        merged: dict[str, Any] = {
            name: getattr(origin, name) | getattr(found, name) | getattr(member, name)
            for name in ("processor_kwargs", "chat_template_kwargs")
        }
        merged = {name: {k: v for k, v in own.items() if v is not None} for name, own in merged.items()}
        found = replace(found, **merged)
        own = load_adapter(found)
    except ConfigError as error:
        raise ConfigError(f"The teacher: {_OWN_OPTION.sub('--model.teacher.', str(error))}") from error
    return found, own, Alignment(adapter, own, member.model_name)
