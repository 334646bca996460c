"""What the model reads between its turns, and the one place where that is spliced into a completion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mmrl.records.prompt import Prompt


@dataclass(frozen=True)
class Insert:
    """An observation. It is read and never scored, so it enters no loss, ratio or length.

    Attributes:
        at: It stands before this token of the completion.
        context: Its ids and media, up to the opening of the model's next turn, with positions from 0.
        content: The range of those ids that the environment gave. The rest is the chat template's.
        state: The environment's own name for the state that it shows, if it has one.
    """

    at: int
    context: Prompt
    content: tuple[int, int] = (0, 0)
    state: str | None = None

    @cached_property
    def key(self) -> bytes:
        """The same for equal ids and pixels."""
        digests = [digest for medium in self.context.media for digest in medium.digests]
        return blake2b(b"".join([self.context.ids.numpy().tobytes(), *digests]), digest_size=16).digest()


@dataclass
class Tail:
    """All that follows a prompt in one sequence, on the CPU.

    Attributes:
        ids: The completion's, with those of its inserts among them.
        vision_mask: True on the inserts' vision tokens.
        positions: Rotary positions. Each piece starts one after the largest so far.
        places: Where each of the completion's own tokens is.
        contexts: The inserts'.
    """

    ids: Int[Tensor, "token"]
    vision_mask: Bool[Tensor, "token"]
    positions: Int[Tensor, "axis token"]
    places: Int[Tensor, "completion_token"]
    contexts: list[Prompt]

    @classmethod
    def of(cls, prompt: Prompt, completion: Int[Tensor, "token"], inserts: Sequence[Insert] = ()) -> "Tail":
        ids, vision, positions, places = [], [], [], []
        start, position, length = 0, prompt.next_position, 0
        for insert in (*inserts, None):
            own = completion[start : insert.at if insert else None]
            counted = torch.arange(len(own))
            ids.append(own)
            vision.append(torch.zeros(len(own), dtype=torch.bool))
            positions.append((position + counted).expand(len(prompt.positions), -1))
            places.append(length + counted)
            position, length = position + len(own), length + len(own)
            if insert:
                context = insert.context
                ids.append(context.ids)
                vision.append(context.vision_mask)
                positions.append(position + context.positions)
                start, position, length = insert.at, position + context.next_position, length + len(context)
        contexts = [insert.context for insert in inserts]
        return cls(torch.cat(ids), torch.cat(vision), torch.cat(positions, dim=1), torch.cat(places), contexts)

    def __len__(self) -> int:
        return len(self.ids)

    def fed(self, last_token: bool) -> "Tail":
        """The last token predicts nothing, so a pass leaves it out unless its own state is wanted."""
        if last_token or not len(self.places):
            return self
        return Tail(self.ids[:-1], self.vision_mask[:-1], self.positions[:, :-1], self.places[:-1], self.contexts)

    def after(self, prompt: Prompt) -> Prompt:
        """The whole sequence, as one prompt."""
        return replace(
            prompt,
            ids=torch.cat([prompt.ids, self.ids]),
            vision_mask=torch.cat([prompt.vision_mask, self.vision_mask]),
            positions=torch.cat([prompt.positions, self.positions], dim=1),
            media=[medium for each in (prompt, *self.contexts) for medium in each.media],
        )
