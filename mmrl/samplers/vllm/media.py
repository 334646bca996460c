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

from mmrl.policy.adapters import FamilyAdapter
from mmrl.policy.adapters.gemma import Gemma3Adapter
from mmrl.policy.adapters.grid import GridAdapter, TimestampAdapter
from mmrl.policy.adapters.internvl import InternVLAdapter
from mmrl.policy.adapters.llava_onevision import LlavaOnevisionAdapter
from mmrl.policy.adapters.smolvlm import SmolVLMAdapter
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
        stacked: Whether the pixels are stacked too, and so have a first axis of one.
    """

    modality: str
    offset: int
    length: int
    key: str
    pixels: dict[str, Tensor]
    layout: dict[str, Tensor]
    stacked: bool = False

    def for_vllm(self) -> Any:
        """The same as a ``MultiModalKwargsItem``."""
        from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems

        fields = {
            name: MultiModalFieldConfig.batched(self.modality)
            if self.stacked
            else MultiModalFieldConfig.flat(self.modality, [slice(0, len(values))])
            for name, values in self.pixels.items()
        }
        fields |= {name: MultiModalFieldConfig.batched(self.modality, keep_on_cpu=True) for name in self.layout}
        return MultiModalKwargsItems.from_hf_inputs(self.pixels | self.layout, fields)[self.modality][0]


def media_items(adapter: FamilyAdapter, prompt: Prompt, dtype: torch.dtype) -> list[Item]:
    """The items that fill the vision tokens, in the order of the prompt."""
    parts = [part for medium in prompt.media for part in _parts(adapter, medium)]
    items = []
    for part, (offset, length) in zip(parts, _spans(adapter, prompt), strict=True):
        inputs = adapter.media_inputs([part])
        pixels = {name: values.to(dtype) for name, values in inputs.items() if name.startswith("pixel_values")}
        layout = {name: values for name, values in inputs.items() if name.endswith(("grid_thw", "image_sizes"))}
        step = None
        if isinstance(adapter, SmolVLMAdapter):
            tile = pixels["pixel_values"][0]
            pixels = {"pixel_values": tile, "pixel_attention_mask": torch.ones_like(tile[:, 0], dtype=torch.bool)}
        if isinstance(adapter, SmolVLMAdapter | Gemma3Adapter):
            layout["num_patches"] = torch.tensor([1])
        elif isinstance(adapter, InternVLAdapter):
            layout["image_num_patches"] = torch.tensor([len(part.pixels)])
            layout["image_token_id"] = torch.tensor([adapter.config.image_token_id])
        elif isinstance(adapter, GridAdapter) and part.times:
            units = len(part.pixels) // adapter.frames_per_unit
            step = _time_step(prompt.positions[0, offset : offset + length : length // units].tolist())
            seconds = step / getattr(adapter.config.vision_config, "tokens_per_second", 1)
            layout["second_per_grid_ts"] = torch.tensor([seconds], dtype=torch.float64)
        # Times set the positions, so the KV cache does not hold for the same frames at another frame rate.
        key = blake2b(repr((part.digests, part.times, part.size, step)).encode(), digest_size=16).hexdigest()
        stacked = isinstance(adapter, LlavaOnevisionAdapter)
        items.append(Item("video" if part.times else "image", offset, length, key, pixels, layout, stacked))
    return items


def _parts(adapter: FamilyAdapter, medium: Medium) -> list[Medium]:
    """A medium cut at the text within it. The vision encoder reads each tile or unit alone, like an image."""
    has_text = isinstance(adapter, SmolVLMAdapter | TimestampAdapter)
    if not (has_text or (isinstance(adapter, InternVLAdapter) and medium.times)):
        return [medium]
    size = adapter.frames_per_unit
    return [
        Medium(medium.pixels[start : start + size], medium.digests[start : start + size])
        for start in range(0, len(medium.pixels), size)
    ]


def _spans(adapter: FamilyAdapter, prompt: Prompt) -> Iterator[tuple[int, int]]:
    """The offset and length of each item. Text stands between them, except in LLaVA-OneVision's prompts."""
    if isinstance(adapter, LlavaOnevisionAdapter):
        lengths = [adapter.token_count(medium) for medium in prompt.media]
    else:
        lengths = [len(list(tokens)) for is_vision, tokens in groupby(prompt.vision_mask.tolist()) if is_vision]
    return ((int(places[0]), len(places)) for places in prompt.vision_mask.nonzero().split(lengths) if len(places))


def _time_step(positions: list[int]) -> float:
    """The least step whose multiples round down to the trainer's positions in time.

    The video's own step would not do: vLLM rounds in another precision, and at 0.7 s a unit it puts some a place early.
    Where float32 has left the trainer's positions with no one step, some units are still a place off.
    """
    return max(((at - positions[0]) / unit for unit, at in enumerate(positions) if unit), default=1.0) * (1 + 1e-9)


def by_modality(items: list[Item]) -> dict[str, list[Item]]:
    """The items of each modality that there is, in order."""
    return {kind: [item for item in items if item.modality == kind] for kind in {item.modality for item in items}}
