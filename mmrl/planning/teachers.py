"""Stand-ins for what a run's teachers would take from its records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from mmrl.planning.workload import Workload, blank_clip
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.base import Completion
from mmrl.teachers import RoutedTeacher
from mmrl.teachers.hints import Hint
from mmrl.teachers.prompts import reader_for, view_of
from mmrl.teachers.roster import Roster
from mmrl.teachers.served import ServedTeacher


def with_views(prompt: Prompt, roster: Roster, reader: Any, qwen_vl_utils: bool) -> Prompt:
    """The dummy prompt with each teacher's own. A crop is as large as the whole image."""
    sample, views = prompt.sample, {}
    for member in (each for teacher in roster.teachers for each in teacher.members):
        if view := view_of(member):
            sizes = [clip.frames.shape[1:3] for clip in sample.videos]
            clips = [blank_clip(height, width, reader_for(member, reader)) for height, width in sizes]
            views[view] = roster.adapters[view].prepare(sample, sample.images, clips, qwen_vl_utils)
    return replace(prompt, for_teachers=views)


@contextmanager
def dummy_teaching(workload: Workload, tokenizer: Any) -> Iterator[None]:
    """Every completion has a hint, if there is one, as long as a prompt's text. No server is contacted."""
    text = workload.text(tokenizer, workload.text_tokens)

    def hints(hint: Hint, group: Sequence[Completion], *_: Any) -> list[str]:
        if hint.function or "completion" in hint.variables:
            return [f"{number} {text}" for number in range(len(group))]
        return [text + group[0].text * hint.reads_sibling] * len(group)

    def served(teacher: ServedTeacher, part: Rollouts) -> tuple[torch.Tensor, torch.Tensor]:
        logp = torch.zeros_like(part.old_logp)[part.completion_mask]
        return logp, torch.zeros(len(logp), 2 * teacher.top_k, device="cpu")

    with (
        patch.object(Hint, "__call__", hints),
        patch.object(RoutedTeacher, "member_for", lambda own, sample: own.members[int(sample.id) % len(own.members)]),
        patch.object(ServedTeacher, "check", lambda *_: None),
        patch.object(ServedTeacher, "read", served),
    ):
        yield
