"""The padded path: whole sequences side by side, for recurrent or sliding layers. Vision features are still shared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from mmrl.policy.paths.base import CACHE_ARGUMENT, Group
from mmrl.policy.paths.language_model import LanguageModelPath
from mmrl.policy.paths.owners import Owners
from mmrl.policy.paths.packing import completion_positions
from mmrl.policy.routing import routed
from mmrl.policy.similarity import SimilarityMeter
from mmrl.records.insert import Tail
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


@dataclass
class PaddedBatch:
    """A row for each prompt with one completion, on the CPU.

    Attributes:
        groups: For each row, its prompt and its completion, if it has one.
        starts: Where each of those begins, in the flattened batch.
        ids: The token ids.
        positions: Rotary positions.
        real: False on padding.
        vision: True on vision tokens.
        owners: The prompts and observations whose media the batch has.
    """

    groups: list[Group]
    starts: list[int]
    ids: Int[Tensor, "row token"]
    positions: Int[Tensor, "axis row token"]
    real: Bool[Tensor, "row token"]
    vision: Bool[Tensor, "row token"]
    owners: Owners

    @classmethod
    def of(
        cls, groups: Sequence[Group], feed_last_token: bool = True, side: Literal["left", "right"] = "right"
    ) -> "PaddedBatch":
        """A completion's last token predicts nothing, so it may be left out unless its own state is wanted."""

        def padded(each: list[Tensor]) -> Tensor:
            return pad_sequence(each, batch_first=True, padding_side=side)

        apart = [each for group in groups for each in group.apart() or [group]]
        tails = [
            g.tails[0].fed(feed_last_token) if g.completions else Tail.of(g.prompt, g.prompt.ids[:0]) for g in apart
        ]
        rows = [tail.after(group.prompt) for group, tail in zip(apart, tails, strict=True)]
        width, starts, owners = max(map(len, rows)), [], Owners()
        for number, (group, tail, row) in enumerate(zip(apart, tails, rows, strict=True)):
            ahead = width - len(row) if side == "left" else 0
            starts += [number * width + ahead + offset for offset in (0, *[len(group.prompt)] * len(group.completions))]
            owners.skip(ahead)
            owners.add(group.prompt, [tail])
            owners.skip(width - ahead - len(row))
        # Positions go on through padding on the right, or transformers would take it for further sequences.
        positions = [
            torch.cat([row.positions, completion_positions(row, 0 if side == "left" else width - len(row))], dim=1).T
            for row in rows
        ]
        return cls(
            groups=apart,
            starts=starts,
            ids=padded([row.ids for row in rows]),
            positions=padded(positions).permute(2, 0, 1),
            real=padded([torch.ones_like(row.vision_mask) for row in rows]),
            vision=padded([row.vision_mask for row in rows]),
            owners=owners,
        )


class PaddedPath(LanguageModelPath):
    """A pass calls each layer once, whatever its rows, so that FSDP ranks stay in lockstep."""

    shares_prefix = False

    def states(self, groups: Sequence[Group], similarity: bool) -> tuple[Tensor, Tensor | None]:
        batch = PaddedBatch.of(groups, feed_last_token=similarity)
        meter = batch.owners.meter(self.model.device) if similarity else None
        pairs = zip(batch.starts[1::2], batch.groups, strict=True)
        predictors = torch.cat([start - 1 + group.tails[0].places for start, group in pairs])
        hidden = self.run_batch(batch, meter).flatten(0, 1)
        return hidden[upload(predictors, hidden.device)], meter.result() if meter else None

    def decoder(
        self, prompts: Sequence[Prompt], group_size: int, max_new_tokens: int, similarity: bool, compiled: bool
    ) -> "PaddedDecoder":
        return PaddedDecoder(self, prompts, group_size, similarity)

    def run_batch(
        self, batch: PaddedBatch, meter: SimilarityMeter | None, cache: Any = None
    ) -> Float[Tensor, "row token dim"]:
        """The last hidden states."""
        device, prompts = self.model.device, batch.owners.contexts
        embeddings, extra = self.embed(upload(batch.ids, device), batch.vision, prompts)
        # No token sees padding on the right, and without a mask attention takes its fastest kernel. But transformers
        # would then take a gap in the positions, where vision tokens were left out, for the start of a new sequence.
        gaps = len(batch.positions) == 1 and any(prompt.next_position != len(prompt) for prompt in prompts)
        real = upload(batch.real, device) if gaps or not batch.real[:, 0].all() else None
        with routed(batch.groups, batch.starts):
            return self.run_layers(
                embeddings,
                meter,
                position_ids=upload(batch.positions, device).squeeze(0),
                attention_mask=self.adapter.attention_mask(self.model, embeddings, real, batch.vision, cache),
                use_cache=cache is not None,
                **{CACHE_ARGUMENT: cache},
                **extra,
            )


class PaddedDecoder:
    """Prefills each prompt once, padded on the left, and copies its state in the model's own cache to its group."""

    def __init__(self, path: PaddedPath, prompts: Sequence[Prompt], group_size: int, similarity: bool) -> None:
        device = path.model.device
        batch = PaddedBatch.of([Group(prompt, []) for prompt in prompts], side="left")
        self.path = path
        self.axes = len(batch.positions)
        self.meter = batch.owners.meter(device) if similarity else None
        self.cache = DynamicCache(config=path.language_model.config)
        last = path.run_batch(batch, self.meter, self.cache)[:, -1]
        self.real = None if batch.real.all() else upload(batch.real, device)
        self.positions = upload(torch.tensor([prompt.next_position for prompt in prompts]), device)
        self.prompts = upload(torch.arange(len(prompts)), device)
        self.completions = torch.arange(len(prompts) * group_size)
        self._select(self.completions // group_size)
        self.logits = path.project(last)[self.prompts]

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        self._select(torch.searchsorted(self.completions, completions))
        self.completions = completions

    def _select(self, rows: Int[Tensor, "row"]) -> None:
        index: Any = upload(rows, self.prompts.device)
        self.cache.reorder_cache(index)  # the one such method that recurrent layers have too
        self.prompts, self.positions = self.prompts[index], self.positions[index]
        self.real = None if self.real is None else self.real[index]

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], Float[Tensor, "row"] | None]:
        self.real = None if self.real is None else pad(self.real, (0, 1), value=True)
        output = self.path.language_model(
            input_ids=tokens[:, None],
            position_ids=self.positions[:, None].expand(self.axes, -1, -1).squeeze(0),
            attention_mask=self.real,
            use_cache=True,
            output_hidden_states=self.meter is not None,
            **{CACHE_ARGUMENT: self.cache},
        )
        self.positions = self.positions + 1
        similarity = self.meter.of_step(output.hidden_states, self.prompts) if self.meter else None
        return self.path.project(output.last_hidden_state[:, 0]), similarity
