"""Decoding on the shared-prefix path: one prefill for each prompt, and then steps of fixed shapes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mmrl.policy.paths.attention import Layout, Watcher
from mmrl.policy.paths.base import Group
from mmrl.policy.paths.kv_cache import KVCache
from mmrl.policy.paths.packing import PackedRow, fill_batches, pack, token_budget
from mmrl.policy.similarity import SimilarityMeter
from mmrl.policy.speedups.compiling import compiled_forward
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload


class RowRunner(Protocol):
    """What decoding uses of the shared-prefix path."""

    model: Any
    language_model: Any
    budget: int | None
    varlen: bool

    def run_row(self, row: PackedRow, meter: SimilarityMeter | None, watcher: Watcher | None) -> Tensor: ...


def _call(layer: nn.Module, *args: object, **kwargs: object) -> Tensor:
    return layer(*args, **kwargs)


class LayerSteps:
    """Runs the decoder layers on one token of each row."""

    def __init__(self, path: RowRunner, prompts: Sequence[Prompt], compiled: bool) -> None:
        self.path = path
        self.embed = path.model.get_input_embeddings()
        self.head = path.model.get_output_embeddings()
        self.run_layer: Callable[..., Tensor] = compiled_forward() if compiled else _call
        self.axes = len(prompts[0].positions)

    def run_layers(
        self, tokens: Int[Tensor, "row"], positions: Int[Tensor, "row"], layouts: Sequence[Layout]
    ) -> list[Float[Tensor, "row 1 dim"]]:
        """What ``output_hidden_states`` would list."""
        language_model, states = self.path.language_model, [self.embed(tokens[:, None])]
        rotary = language_model.rotary_emb(states[0], positions[:, None].expand(self.axes, -1, -1).squeeze(0))
        for layer, layout in zip(language_model.layers, layouts, strict=True):
            states.append(self.run_layer(layer, states[-1], position_embeddings=rotary, layout=layout))
        states[-1] = language_model.norm(states[-1])
        return states


class PackedDecoder(LayerSteps):
    """A ``Decoder`` whose ``feed`` has no host sync, and updates its state in place."""

    _cache_class: Callable[..., KVCache] = KVCache

    def __init__(
        self,
        path: RowRunner,
        prompts: Sequence[Prompt],
        group_size: int,
        max_new_tokens: int,
        similarity: bool,
        compiled: bool,
    ) -> None:
        device, lengths = path.model.device, [len(prompt) for prompt in prompts]
        super().__init__(path, prompts, compiled)
        self.first_position = upload(torch.tensor([prompt.next_position for prompt in prompts]), device)
        self.cache = self._cache_class(lengths, group_size, max_new_tokens, device, path.varlen)
        self.meter = SimilarityMeter(len(prompts)) if similarity else None
        batches = fill_batches(lengths, token_budget(path.budget, prompts, device))
        last = torch.cat([self._prefill(prompts, batch) for batch in batches])
        self.logits = self.head(last)[self.cache.prompts]

    def _prefill(self, prompts: Sequence[Prompt], batch: range) -> Float[Tensor, "prompt dim"]:
        device = self.cache.device
        row = pack([Group(prompts[index], []) for index in batch], False, device)
        if self.meter:
            vision_of = row.owners.vision_of
            self.meter.start(torch.where(vision_of >= 0, vision_of + batch.start, -1), row.owners.completion_of, device)
        hidden = self.path.run_row(row, self.meter, self.cache.storing(batch))
        return hidden[upload(torch.tensor(row.forest.starts[1:]) - 1, device)]

    def keep(self, completions: Int[Tensor, "row"]) -> None:
        self.cache.keep(completions)

    def _positions(self) -> Int[Tensor, "row"]:
        return self.first_position[self.cache.prompts] + self.cache.fed

    def feed(
        self, tokens: Int[Tensor, "row"], live: Bool[Tensor, "row"]
    ) -> tuple[Float[Tensor, "row vocabulary"], Float[Tensor, "row"] | None]:
        states = self.run_layers(tokens, self._positions(), self.cache.advance(live))
        return self.head(states[-1][:, 0]), self.meter.of_step(states, self.cache.prompts) if self.meter else None
