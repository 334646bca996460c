"""Which completions one teacher scores, and after which prompts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.policy.conversation import prepare_context
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.runtime.completions import completions_of
from mmrl.teachers.hints import with_hint
from mmrl.teachers.passes import Kept
from mmrl.teachers.prompts import view_of
from mmrl.teachers.teacher import Teacher
from mmrl.utils.devices import upload
from mmrl.utils.errors import require
from mmrl.utils.seeds import derive_seed

Key = tuple[int | bytes, ...]

_ASKS_FOR_PLACE = re.compile(r"\b(bbox|(provide|output|give|return)\b[^.?]{0,40}\b(bounding box|coordinates))", re.I)
_BOX = re.compile(r"[\[(]\s*\d[\d.]*(?:\s*\)?\s*,\s*\(?\s*\d[\d.]*){3}\s*[\])]")


def keys_of(rollouts: Rollouts) -> list[tuple[Prompt, Key]]:
    """Each row's prompt, ids and observations. They find what a teacher kept of it, on whichever rank runs it."""
    columns = (each.tolist() for each in (rollouts.group, rollouts.completion_ids, rollouts.lengths))
    return [
        (rollouts.prompts[index], (*ids[:length], *(insert.key for insert in inserts)))
        for index, ids, length, inserts in zip(*columns, rollouts.inserts, strict=True)
    ]


class Lesson:
    """A rank's completions as one member of a teacher sees them. Equal completions of a prompt are there once.

    Attributes:
        rollouts: Those that it scores, with its own prompts.
        too_long: How many it skips for the length of that prompt.
        warnings: By their kind.
    """

    def __init__(self, own: Rollouts, teacher: Teacher, member: Teacher, adapter: Adapter, context: int | None) -> None:
        self.too_long = 0
        self.warnings: dict[str, str] = {}
        self._own, self._name, self._keys = own, teacher.name, keys_of(own)
        read = own.read_lengths()
        prompts: list[Prompt] = []
        self._copies: list[list[int]] = []
        group = []
        for prompt, rows in self._prompts(teacher, member, adapter):
            # By its own completions alone, so that the rest of the batch and the number of ranks do not matter.
            room = context - max(read[each[0]] for each in rows) if context else torch.inf
            if len(prompt) > (limit := min(member.max_prompt_tokens or torch.inf, room)):
                self.too_long += sum(map(len, rows))
                self.warnings["too long"] = (
                    f"{prompt.sample.where}: the teacher's prompt has {len(prompt)} tokens, over its limit of {limit}. "
                    "A prompt is never truncated, so such completions get no teacher: train/teacher_too_long counts "
                    "them. Raise the teacher's max_prompt_tokens, or shorten its hint or its media."
                )
                continue
            group += [len(prompts)] * len(rows)
            prompts.append(prompt)
            self._copies += rows
        chosen = own.select([rows[0] for rows in self._copies])
        group_tensor = upload(torch.tensor(group, dtype=torch.long), own.group.device)
        self.rollouts = replace(chosen, prompts=prompts, group=group_tensor)
        self._lengths = chosen.lengths.tolist()
        if view_of(member):  # its own processor sizes what came back
            self.rollouts.inserts = [
                tuple(_for(adapter, each, own.prompts[index]) for each in inserts)
                for index, inserts in zip(chosen.group.tolist(), chosen.inserts, strict=True)
            ]

    def _prompts(self, teacher: Teacher, member: Teacher, adapter: Adapter) -> Iterator[tuple[Prompt, list[list[int]]]]:
        """Each of the teacher's prompts, and for each distinct completion that follows it, the rows that hold that."""
        own, view, correct = self._own, view_of(member), self._own.correct.tolist()
        completions = completions_of(own) if member.hint else []
        for index, rows in own.groups().items():
            source = own.prompts[index]
            prompt = source.for_teachers.get(view) if view else source
            if prompt is None or teacher.member_for(source.sample) is not member:
                continue
            require(
                not ((view or member.hint) and any(not each.at for row in rows for each in own.inserts[row])),
                "The environment's reset adds to the prompt, which a teacher with a prompt of its own would not see. "
                "Put that content in the records.",
            )
            if member.crop and (
                _ASKS_FOR_PLACE.search(source.sample.question) or _BOX.search(source.sample.answer or "")
            ):
                self.warnings["grounding"] = (
                    f"{source.sample.where}: it asks for coordinates, and the teacher sees a crop, in which every box "
                    "is elsewhere. So the teacher will punish right answers. Give such records no crop."
                )
            hints: list[str | None] = [""] * len(rows)
            if member.hint:
                seed = derive_seed(own.sampling.seed, source.seed)
                hints = member.hint([completions[row] for row in rows], [correct[row] for row in rows], seed)
            by_hint: dict[str, dict[Key, list[int]]] = {}
            first: dict[Key, str] = {}
            for row, hint in zip(rows, hints, strict=True):
                ids = self._keys[row][1]
                if (
                    ids
                    and hint is not None
                    and member.completions in ("all", "correct" if correct[row] else "incorrect")
                ):
                    by_hint.setdefault(first.setdefault(ids, hint), {}).setdefault(ids, []).append(row)
            for hint, copies in by_hint.items():
                yield with_hint(prompt, hint, adapter) if hint else prompt, list(copies.values())

    def keep(self, seat: int, rows: Sequence[int], logp: Float[Tensor, "token"], kept: Kept) -> None:
        """Hand what the teacher found for these rows of ``rollouts`` to the completions that they stand for."""
        own, copies = self._own, [self._copies[row] for row in rows]
        lengths = [self._lengths[row] for row in rows]
        places = [row for each in copies for row in each]
        values = torch.cat([piece for piece, each in zip(logp.split(lengths), copies, strict=True) for _ in each])
        mask = own.completion_mask[places]
        own.signals[f"{self._name}_logp"][places] = values.new_zeros(mask.shape).masked_scatter(mask, values)
        own.signals[f"{self._name}_mask"][places] = mask.float()
        for piece, each in zip(kept.split(lengths), copies, strict=True) if kept.shape[1] else ():
            prompt, ids = self._keys[each[0]]
            prompt.taught[seat, ids] = piece


def _for(adapter: Adapter, insert: Insert, prompt: Prompt) -> Insert:
    context = insert.context
    return (
        replace(insert, context=prepare_context(adapter, context.sample, context.text, prompt))
        if context.media
        else insert
    )
