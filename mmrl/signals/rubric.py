"""The same completion, scored after a prompt that lacks its rubric."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mmrl.policy.policy import LOGP
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.signals.base import Models, Signal
from mmrl.signals.counterfactual import ViewLogp
from mmrl.signals.views import View
from mmrl.utils.errors import RecordError


@dataclass
class RubricFreeLogp(Signal):
    """Each token's log-prob once the text of a column is cut from the prompt. Without any, it is ``logp``."""

    column: str

    name = "logp_no_rubric"
    needs = (LOGP,)

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        return ViewLogp(WithoutRubric(self.column, models.policy.adapter.tokenizer))(rollouts, models)


@dataclass
class WithoutRubric(View):
    """Cuts the rubric out, and tokenises the text around it again. The vision encoder's output is reused."""

    column: str
    tokenizer: Any

    name = "no_rubric"

    def __call__(self, prompt: Prompt, stream: torch.Generator) -> Prompt:
        for piece in rubric_of(prompt.sample, self.column):
            prompt = self._cut(prompt, piece)
        return prompt

    def _cut(self, prompt: Prompt, piece: str) -> Prompt:
        """Take out the piece's last occurrence. A chat template may have trimmed it, and a tokenizer normalised it."""
        forms = [self._decode(self._encode(form)) for form in (piece, piece.strip())]
        stop = len(prompt)
        for is_vision, run in groupby(reversed(prompt.vision_mask.tolist())):
            start = stop - len(list(run))
            text = "" if is_vision else self._decode(prompt.ids[start:stop].tolist())
            if form := next((form for form in forms if form in text), None):
                return _spliced(prompt, start, stop, self._encode("".join(text.rsplit(form, 1))))
            stop = start
        raise RecordError(
            f"{prompt.sample.where}: its prompt does not hold {piece[:60]!r}, from its {self.column!r} column. "
            "Write the rubric into the prompt, word for word as that column has it."
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def rubric_of(sample: Sample, column: str) -> list[str]:
    """The pieces of a record's rubric, which may be none."""
    value = sample.columns.get(column)
    pieces = [] if value is None else value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(piece, str) for piece in pieces):
        raise RecordError(
            f"{sample.where}: its {column!r} column holds {repr(value)[:60]}. Make it the rubric's text, or a list of "
            "its pieces."
        )
    return [piece for piece in pieces if piece.strip()]


def _spliced(prompt: Prompt, start: int, stop: int, ids: list[int]) -> Prompt:
    """Other ids in the place of a run of text. What follows moves up, on every axis."""
    positions, shift = prompt.positions, len(ids) - (stop - start)
    counted = positions[:, start, None] + torch.arange(len(ids))
    return replace(
        prompt,
        ids=torch.cat([prompt.ids[:start], prompt.ids.new_tensor(ids), prompt.ids[stop:]]),
        vision_mask=torch.cat([prompt.vision_mask[:start], torch.zeros(len(ids)).bool(), prompt.vision_mask[stop:]]),
        positions=torch.cat([positions[:, :start], counted, positions[:, stop:] + shift], dim=1),
    )
