"""Qwen2.5-VL, Qwen3-VL and Qwen3.5. The last two have mixtures of experts too, which read media in the same way."""

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import vision_utils

from mmrl.policy.adapters.grid import GridAdapter, TimestampAdapter
from mmrl.records.prompt import Medium
from mmrl.utils.devices import upload


class Qwen25Adapter(GridAdapter):
    """For Qwen2.5-VL, whose positions count time in fractions of a second, and whose encoder attends in windows."""

    def _grids(self, medium: Medium, metadata: dict[str, Any] | None) -> list[Int[Tensor, "3 token"]]:
        if metadata is None:
            return super()._grids(medium, metadata)
        units = self._units(medium)
        # Multiplied before it is rounded. Some releases of transformers round the step first, even to 0.
        step = self.config.vision_config.tokens_per_second * metadata["total_num_frames"] / metadata["fps"] / units
        return [self._grid(medium, (torch.arange(units) * step).long())]

    def _encoder_inputs(self, encoder: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
        order, windows = vision_utils.get_vision_window_index(grids, self.merge, encoder.window_size, self.patch)
        inputs = {"window_index": upload(order, device), "cu_window_seqlens": windows}
        return super()._encoder_inputs(encoder, grids, device) | inputs


class Qwen35Adapter(TimestampAdapter):
    """For Qwen3.5, whose vision encoder stretches a table of position embeddings over each image."""

    def _encoder_inputs(self, encoder: Any, grids: Tensor, device: torch.device) -> dict[str, Any]:
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            encoder.num_grid_per_side,
            encoder.interpolation_mode,
            encoder.interpolation_align_corners,
            self.merge,
        )
        inputs = {"interp_indices": upload(indices, device), "interp_weights": upload(weights, device)}
        return super()._encoder_inputs(encoder, grids, device) | inputs


class Qwen3Adapter(Qwen35Adapter):
    """For Qwen3-VL, where that vision encoder also adds features to the first layers of the language model."""

    def language_inputs(self, features: Tensor, vision_mask: Tensor) -> dict[str, Any]:
        vision_mask = upload(vision_mask, features.device)
        return {"visual_pos_masks": vision_mask, "deepstack_visual_embeds": list(features.unbind(1)[1:])}
