"""GLM-4V: Qwen2-VL's patches, with the time in seconds after each pair of frames."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils

from mmrl.policy.adapters.grid import TimestampAdapter
from mmrl.records.prompt import Medium
from mmrl.utils.devices import upload


class GLM4VAdapter(TimestampAdapter):
    """For GLM-4.1V, and the later dense models of its class."""

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        # All as images. The two have one placeholder, so the model's forward cannot take images beside a video.
        units = [unit for medium in media for unit in medium.pixels.split(self.frames_per_unit)]
        return {
            "pixel_values": self._to_patches(units, torch.device("cpu")),
            "image_grid_thw": self._patch_grids(units),
        }

    def _encoder_inputs(self, encoder: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
        # Its position embeddings index the grids on the device.
        return super()._encoder_inputs(encoder, grids, device) | {
            "grid_thw": upload(grids, device),
            "cu_seqlens": upload(vision_utils.get_vision_cu_seqlens(grids), device),
            "max_seqlen": int(grids.prod(1).max()),
        }
