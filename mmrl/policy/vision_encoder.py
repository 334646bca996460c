"""Runs the vision encoder once for each distinct image."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

from mmrl.policy.adapters import FamilyAdapter
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import is_accelerator, upload

# Bounds the activations: the encoder takes about this many pixels in one call.
_PIXELS_ON_A_CPU, _PIXELS_ON_A_GPU = 2**18, 2**24

Key = tuple[bytes, ...]
Features = Float[Tensor, "token level dim"]


class VisionEncoder:
    """The vision encoder's features for a list of prompts, with a cache.

    Media are split into the units that are encoded independently, and a unit is keyed by its content.
    Features stay on the device for the rest of a step. A frozen encoder's are also kept in host memory for
    later epochs, until the budget is full. Nothing is evicted: epochs visit every record, so eviction only loses hits.

    Args:
        model: The whole vision-language model.
        adapter: Its family's adapter.
        frozen: Whether the encoder is frozen.
        budget: Bytes of host memory for later epochs.
    """

    def __init__(self, model: Any, adapter: FamilyAdapter, frozen: bool, budget: int) -> None:
        self.model = model
        self.adapter = adapter
        self.frozen = frozen
        self.budget = budget if frozen else 0
        self.this_step: dict[Key, Features] = {}
        self.stored: dict[Key, Features] = {}
        self.stored_bytes = 0

    def __call__(self, prompts: Sequence[Prompt]) -> Features | None:
        """The features of all the prompts' vision tokens, in order, or None if there are none."""
        size = self.adapter.frames_per_unit
        media = [medium for prompt in prompts for medium in prompt.media]
        by_medium = [
            [(each.digests[at : at + size], each.pixels[at : at + size]) for at in range(0, len(each.pixels), size)]
            for each in media
        ]
        units = [unit for own in by_medium for unit in own]
        if not units:
            return None
        learning = torch.is_grad_enabled() and not self.frozen
        known = {key: self.this_step[key] for key, _ in units if key in self.this_step and not learning}
        stored = {key: self.stored[key] for key, _ in units if key not in known and key in self.stored}
        fetched = _moved(stored, self.model.device)
        known |= fetched
        self.this_step |= fetched
        missing = {key: pixels for key, pixels in units if key not in known}
        with torch.set_grad_enabled(learning):
            known |= zip(missing, self._encode(list(missing.values())), strict=True)
            pieces = [
                piece
                for medium, own in zip(media, by_medium, strict=True)
                for piece in self.adapter.arrange(self.model, medium, [known[key] for key, _ in own])
            ]
        if not learning:
            transient = {digest for medium in media if medium.transient for digest in medium.digests}
            self._keep({key: known[key] for key in missing if key[0] not in transient})
        return torch.cat(pieces)

    def _keep(self, found: dict[Key, Features]) -> None:
        self.this_step |= found
        fitting = {}
        for key, features in found.items():
            if self.stored_bytes + features.nbytes <= self.budget:
                fitting[key] = features
                self.stored_bytes += features.nbytes
        self.stored |= _moved(fitting, torch.device("cpu"))

    def _encode(self, units: list[UInt8[Tensor, "frame 3 height width"]]) -> list[Features]:
        limit = _PIXELS_ON_A_GPU if is_accelerator(self.model.device) else _PIXELS_ON_A_CPU
        if self.budget and not is_accelerator(self.model.device):
            limit = 1  # rounding depends on the rest of the call, and a resumed run must find the same stored features
        calls: list[list[Tensor]] = []
        pixels = limit
        for unit in units:
            if pixels >= limit:
                calls.append([])
                pixels = 0
            calls[-1].append(unit)
            pixels += unit[0, 0].numel()
        return [features for call in calls for features in self.adapter.encode(self.model, call)]

    def forget(self, everything: bool = False) -> None:
        """Drop this step's features, and if the weights were replaced, the stored ones too."""
        self.this_step.clear()
        if everything:
            self.stored.clear()
            self.stored_bytes = 0


def _moved(units: dict[Key, Features], device: torch.device) -> dict[Key, Features]:
    """Copies on the device, made in one transfer."""
    if not units:
        return {}
    together = upload(torch.cat(list(units.values())), device)
    return dict(zip(units, together.split([len(features) for features in units.values()]), strict=True))
