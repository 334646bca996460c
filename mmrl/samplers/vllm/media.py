"""A prompt's media as vLLM's own processors would leave them.

vLLM gets the trainer's expanded ids and normalised pixels, so it never resizes, picks frames or writes times itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from mmrl.policy.adapters import FamilyAdapter, Qwen25Adapter, SmolVLMAdapter
from mmrl.records.prompt import Medium, Prompt


@dataclass
class Item:
    """What fills one unbroken run of vision tokens.

    Attributes:
        modality: ``image`` or ``video``.
        offset: Where the run starts in the prompt.
        length: How many tokens it has.
        key: Stands for it in vLLM's prefix and encoder caches.
        pixels: The vision encoder's inputs that are concatenated over items.
        layout: The small ones that are stacked.
    """

    modality: str
    offset: int
    length: int
    key: str
    pixels: dict[str, Tensor]
    layout: dict[str, Tensor]

    def for_vllm(self) -> Any:
        """The same as a ``MultiModalKwargsItem``."""
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        fields = {
            name: MultiModalFieldConfig.flat(self.modality, [slice(0, len(values))])
            for name, values in self.pixels.items()
        }
        fields |= {name: MultiModalFieldConfig.batched(self.modality, keep_on_cpu=True) for name in self.layout}
        return MultiModalKwargsItems.from_hf_inputs(self.pixels | self.layout, fields)[self.modality][0]


def media_items(adapter: FamilyAdapter, prompt: Prompt, dtype: torch.dtype) -> list[Item]:
    """One item for each run of vision tokens, in the order of the prompt."""
    parts = [part for medium in prompt.media for part in _parts(adapter, medium)]
    items = []
    for part, (offset, length) in zip(parts, _runs(prompt.vision_mask.tolist()), strict=True):
        inputs = adapter.media_inputs([part])
        if isinstance(adapter, SmolVLMAdapter):
            tile = inputs["pixel_values"][0].to(dtype)
            pixels = {"pixel_values": tile, "pixel_attention_mask": torch.ones_like(tile[:, 0], dtype=torch.bool)}
            layout = {"num_patches": torch.tensor([1])}
        else:
            pixels = {name: values.to(dtype) for name, values in inputs.items() if name.startswith("pixel_values")}
            layout = {name: values for name, values in inputs.items() if name not in pixels}
        step = None
        if part.times:
            units = len(part.pixels) // adapter.frames_per_unit
            step = _time_step(prompt.positions[0, offset : offset + length : length // units].tolist())
            seconds = step / adapter.config.vision_config.tokens_per_second
            layout["second_per_grid_ts"] = torch.tensor([seconds], dtype=torch.float64)
        # Times set the positions, so the KV cache does not hold for the same frames at another frame rate.
        key = blake2b(repr((part.digests, part.times, step)).encode(), digest_size=16).hexdigest()
        items.append(Item("video" if part.times else "image", offset, length, key, pixels, layout))
    return items


def _parts(adapter: FamilyAdapter, medium: Medium) -> list[Medium]:
    """A medium cut at the text within it. The vision encoder reads each tile or unit alone, like an image."""
    if isinstance(adapter, Qwen25Adapter):
        return [medium]
    size = adapter.frames_per_unit
    return [
        Medium(medium.pixels[start : start + size], medium.digests[start : start + size])
        for start in range(0, len(medium.pixels), size)
    ]


def _time_step(positions: list[int]) -> float:
    """The least step whose multiples round down to the trainer's positions in time.

    The video's own step would not do: vLLM rounds in another precision, and at 0.7 s a unit it puts some a place early.
    Where float32 has left the trainer's positions with no one step, some units are still a place off.
    """
    return max(((at - positions[0]) / unit for unit, at in enumerate(positions) if unit), default=1.0) * (1 + 1e-9)


def _runs(mask: list[bool]) -> Iterator[tuple[int, int]]:
    offset = 0
    for is_vision, tokens in groupby(mask):
        length = len(list(tokens))
        if is_vision:
            yield offset, length
        offset += length


def by_modality(items: list[Item]) -> dict[str, list[Item]]:
    """The items of each modality that there is, in order."""
    return {kind: [item for item in items if item.modality == kind] for kind in {item.modality for item in items}}
