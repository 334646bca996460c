"""Qwen2.5-VL and Qwen3-VL: media of any shape, cut into patches, with positions on three axes."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, UInt8
from PIL.Image import Image
from torch import Tensor
from transformers import vision_utils
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_clip

from mmrl.policy.adapters.family import KEEP_8_BIT, FamilyAdapter
from mmrl.policy.adapters.timing import video_metadata
from mmrl.policy.speedups.varlen import VISION_ATTENTION
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Sample
from mmrl.records.thumbnails import size_of
from mmrl.utils.devices import upload
from mmrl.utils.errors import require

# From the tower's order to (time, frame, colour, cell row, patch row, y, cell column, patch column, x).
_FROM_PATCHES = (0, 6, 5, 1, 3, 7, 2, 4, 8)
_CPU = torch.device("cpu")


class Qwen25Adapter(FamilyAdapter):
    """For Qwen2.5-VL."""

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config)
        self.patch = processor.image_processor.patch_size
        self.merge = processor.image_processor.merge_size
        self.cell = self.patch * self.merge
        self.frames_per_unit = processor.image_processor.temporal_patch_size
        require(
            not getattr(config.get_text_config(), "use_sliding_window", False),
            "Qwen's sliding-window attention is not supported. Set use_sliding_window to false in the model's config.",
        )

    def _frame_budget_fault(self, max_pixels: int) -> str | None:
        return None if self.cell**2 <= max_pixels else f"one vision token takes {self.cell**2} pixels. Raise it"

    def _frame_size(self, clip: Clip) -> tuple[int, int]:
        size = self.processor.video_processor.size
        most = clip.max_pixels or size["longest_edge"]
        width, height = size_of(clip)
        return smart_resize(height, width, self.cell, min(size["shortest_edge"], most // 4), most)

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip]) -> Prompt:
        images = [item for item in media if isinstance(item, Image)]
        clips = [self._resized(item, *self._frame_size(item)) for item in media if isinstance(item, Clip)]
        options = {"images_kwargs": dict(KEEP_8_BIT), **self._text_options(text)}
        if clips:
            timing = [video_metadata(clip.times, len(clip.pixels)) for clip in clips]
            as_given = {"do_resize": False, "do_sample_frames": False, "video_metadata": timing, **KEEP_8_BIT}
            options |= {"videos": [clip.pixels for clip in clips], "videos_kwargs": as_given}
        output = self.processor(text=[text], images=images or None, **options)
        stills = []
        if images:
            grids = output["image_grid_thw"]
            for patches, grid in zip(output["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
                stills.append(Medium.of(self._from_patches(patches, grid)[:1].clone()))
        prepared = [(clips if isinstance(item, Clip) else stills).pop(0) for item in media]
        ids = output["input_ids"][0]
        vision_mask = self._vision_mask(ids)
        return Prompt(sample, text, ids, vision_mask, self._positions(vision_mask, prepared), prepared)

    def _positions(self, vision_mask: Bool[Tensor, "token"], media: Sequence[Medium]) -> Int[Tensor, "3 token"]:
        """Text counts up on all three axes. A grid counts time, rows and columns from where the text left off."""
        grids = iter([grid for medium in media for grid in self._grids(medium)])
        runs, start = [], 0
        for is_vision, tokens in groupby(vision_mask.tolist()):
            runs.append(start + (next(grids) if is_vision else torch.arange(len(list(tokens))).expand(3, -1)))
            start = int(runs[-1].max()) + 1
        return torch.cat(runs, dim=1)

    def _grids(self, medium: Medium) -> list[Int[Tensor, "3 token"]]:
        """Positions from 0 for each unbroken run of the medium's tokens. Time counts in fractions of a second."""
        if not medium.times:
            return [self._grid(medium, torch.arange(1))]
        timing, units = video_metadata(medium.times, len(medium.pixels)), len(medium.pixels) // self.frames_per_unit
        # Multiplied before it is rounded. Some releases of transformers round the step first, even to 0.
        step = self.config.vision_config.tokens_per_second * timing["total_num_frames"] / timing["fps"] / units
        return [self._grid(medium, (torch.arange(units) * step).long())]

    def _grid(self, medium: Medium, time: Int[Tensor, "unit"]) -> Int[Tensor, "3 token"]:
        rows, columns = (torch.arange(side // self.cell) for side in medium.pixels.shape[2:])
        return torch.cartesian_prod(time, rows, columns).T

    def _from_patches(self, patches: Tensor, grid: Int[Tensor, "3"]) -> UInt8[Tensor, "frame 3 height width"]:
        time, rows, columns = grid.tolist()
        cells = (rows // self.merge, columns // self.merge, self.merge, self.merge)
        pixels = patches.to(torch.uint8).reshape(time, *cells, 3, self.frames_per_unit, self.patch, self.patch)
        return pixels.permute(_FROM_PATCHES).reshape(-1, 3, rows * self.patch, columns * self.patch)

    def _patch_grids(self, items: Sequence[UInt8[Tensor, "frame 3 height width"]]) -> Int[Tensor, "item 3"]:
        shapes = [item.shape for item in items]
        return torch.tensor(
            [[-(-f // self.frames_per_unit), h // self.patch, w // self.patch] for f, _, h, w in shapes]
        )

    def _to_patches(
        self, units: Sequence[UInt8[Tensor, "frame 3 height width"]], device: torch.device
    ) -> Float[Tensor, "patch value"]:
        """One transfer and one gather, whatever the units' shapes. A still is read once for each frame of a unit."""
        grids = self._patch_grids(units)
        lines = torch.cat([unit.reshape(-1, self.patch) for unit in units])  # each is one line of one patch
        _, rows, columns = grids.T
        plane, frames = rows * self.patch * columns, torch.tensor([len(unit) for unit in units])
        size = frames * 3 * plane
        # Where each patch's first line is, and how far it is to the next colour, frame and line.
        steps = torch.stack([size.cumsum(0) - size, plane, 3 * plane * (frames > 1), columns])
        steps = steps.repeat_interleave(rows * columns, dim=1)
        row, column = vision_utils.get_vision_position_ids(grids, self.merge).T
        steps[0] += row * self.patch * steps[3] + column
        index, *strides = upload(steps, device)
        for stride, count in zip(strides, (3, self.frames_per_unit, self.patch), strict=True):
            index = index[..., None] + stride.view(-1, *[1] * index.ndim) * torch.arange(count, device=device)
        return self._normalise(upload(lines, device)[index]).flatten(1)

    def media_inputs(self, media: Sequence[Medium]) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = {}
        if images := [medium.pixels for medium in media if not medium.times]:
            inputs |= {"pixel_values": self._to_patches(images, _CPU), "image_grid_thw": self._patch_grids(images)}
        if clips := [medium.pixels for medium in media if medium.times]:
            units = [unit for clip in clips for unit in clip.split(self.frames_per_unit)]
            inputs |= {"pixel_values_videos": self._to_patches(units, _CPU), "video_grid_thw": self._patch_grids(clips)}
        return inputs

    def use_varlen(self, model: Any, varlen: bool) -> None:
        model.base_model.visual.config._attn_implementation = VISION_ATTENTION if varlen else "sdpa"

    def _tower_inputs(self, tower: Any, grids: Int[Tensor, "unit 3"], device: torch.device) -> dict[str, Tensor]:
        """What the tower would work out from the grids, with operations and waits for each."""
        order, windows = vision_utils.get_vision_window_index(grids, self.merge, tower.window_size, self.patch)
        return {"window_index": upload(order, device), "cu_window_seqlens": windows}

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        tower, grids, device = model.base_model.visual, self._patch_grids(units), model.device
        output = tower(
            self._to_patches(units, device).to(model.dtype),
            grid_thw=grids,
            position_ids=upload(vision_utils.get_vision_position_ids(grids, self.merge), device),
            **self._tower_inputs(tower, grids, device),
        )
        levels = [output.pooler_output, *output.get("deepstack_features", [])]
        return torch.stack(levels, dim=1).split((grids.prod(1) // self.merge**2).tolist())


class Qwen3Adapter(Qwen25Adapter):
    """For Qwen3-VL, whose tower also adds features to the first layers of the language model."""

    def _frame_size(self, clip: Clip) -> tuple[int, int]:
        # This family's sizes count the pixels of all the frames together.
        size, frames = self.processor.video_processor.size, len(clip) + -len(clip) % self.frames_per_unit
        most = clip.max_pixels * frames if clip.max_pixels else size["longest_edge"]
        least = min(size["shortest_edge"], most // 4)
        width, height = size_of(clip)
        return smart_resize_clip(frames, height, width, self.frames_per_unit, self.cell, least, most)

    def _grids(self, medium: Medium) -> list[Int[Tensor, "3 token"]]:
        """Times are written as text, ahead of each unit."""
        return [self._grid(medium, torch.arange(1))] * max(1, len(medium.pixels) // self.frames_per_unit)

    def _tower_inputs(self, tower: Any, grids: Tensor, device: torch.device) -> dict[str, Tensor]:
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners, self.merge
        )
        return {"interp_indices": upload(indices, device), "interp_weights": upload(weights, device)}

    def language_inputs(self, features: Tensor, vision_mask: Tensor) -> dict[str, Any]:
        vision_mask = upload(vision_mask, features.device)
        return {"visual_pos_masks": vision_mask, "deepstack_visual_embeds": list(features.unbind(1)[1:])}
