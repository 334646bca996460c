"""What the Qwen and GLM families share: media of any shape, cut into patches, with positions on three axes."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, UInt8
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from transformers import vision_utils
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video

from mmrl.policy.adapters.family import KEEP_8_BIT, FamilyAdapter
from mmrl.policy.adapters.timing import video_metadata
from mmrl.policy.speedups.varlen import VISION_ATTENTION
from mmrl.records.clip import Clip
from mmrl.records.prompt import Medium, Prompt
from mmrl.records.sample import Sample
from mmrl.records.thumbnails import size_of
from mmrl.utils.devices import upload

# From the vision encoder's order to (time, frame, colour, cell row, patch row, y, cell column, patch column, x).
_FROM_PATCHES = (0, 6, 5, 1, 3, 7, 2, 4, 8)
_CPU = torch.device("cpu")


class GridAdapter(FamilyAdapter):
    """For Qwen2-VL, and the base of the families that grew from it."""

    def __init__(self, processor: Any, config: Any, processor_kwargs: Mapping[str, Any]) -> None:
        super().__init__(processor, config, processor_kwargs)
        self.patch = processor.image_processor.patch_size
        self.merge = processor.image_processor.merge_size
        self.frames_per_unit = processor.image_processor.temporal_patch_size

    def _frame_size(self, clip: Clip) -> tuple[int, int]:
        size = self.processor.video_processor.size
        most = clip.max_pixels or size["longest_edge"]
        width, height = size_of(clip)
        return smart_resize(height, width, self.cell, min(size["shortest_edge"], most // 4), most)

    def _expand(self, sample: Sample, text: str, media: Sequence[Image | Clip], do_resize: bool) -> Prompt:
        images = [item for item in media if isinstance(item, Image)]
        limits = [sample.image_options.get(index, {}).get("max_pixels") for index in range(len(images))]
        sized = not do_resize or any(limits)
        if do_resize and sized:
            images = [self._within(image, most) for image, most in zip(images, limits, strict=True)]
        videos, metadata = [], []
        for clip in (item for item in media if isinstance(item, Clip)):
            videos.append(self._resized(clip, *(self._frame_size(clip) if do_resize else clip.frames.shape[1:3])))
            metadata.append(clip.metadata or video_metadata(clip.times, len(videos[-1].pixels)))
        options = self._text_options(text)
        options["images_kwargs"] = KEEP_8_BIT | ({"do_resize": False} if sized else {})
        if videos:
            as_given = {"do_resize": False, **self._video_options(metadata), **KEEP_8_BIT}
            options |= {"videos": [video.pixels for video in videos], "videos_kwargs": as_given}
        output = self.processor(text=[text], images=images or None, **options)
        prepared_images = []
        if images:
            grids = output["image_grid_thw"]
            for patches, grid in zip(output["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True):
                prepared_images.append(Medium.of(self._from_patches(patches, grid)[:1].clone()))
        prepared = [(videos if isinstance(item, Clip) else prepared_images).pop(0) for item in media]
        ids = output["input_ids"][0]
        vision_mask = self._vision_mask(ids)
        return Prompt(sample, text, ids, vision_mask, self._positions(vision_mask, prepared, metadata), prepared)

    def _within(self, image: Image, max_pixels: int | None) -> Image:
        """The image as the processor resizes it, but never enlarged beyond its record's own limit."""
        resizer = self.processor.image_processor
        least, most = resizer.size["shortest_edge"], resizer.size["longest_edge"]
        size = {"shortest_edge": min(least, int(max_pixels) // 4) if max_pixels else least, "longest_edge": most}
        output = resizer([image], size=size, return_tensors="pt", **KEEP_8_BIT)
        return to_pil_image(self._from_patches(output["pixel_values"], output["image_grid_thw"][0])[0])

    def _positions(
        self, vision_mask: Bool[Tensor, "token"], media: Sequence[Medium], metadata: Sequence[dict[str, Any]]
    ) -> Int[Tensor, "3 token"]:
        """Text counts up on all three axes. A grid counts time, rows and columns from where the text left off."""
        of_videos = iter(metadata)
        grids = (grid for medium in media for grid in self._grids(medium, next(of_videos) if medium.times else None))
        runs, start = [], 0
        for is_vision, tokens in groupby(vision_mask.tolist()):
            runs.append(start + (next(grids) if is_vision else torch.arange(len(list(tokens))).expand(3, -1)))
            start = int(runs[-1].max()) + 1
        return torch.cat(runs, dim=1)

    def _grids(self, medium: Medium, metadata: dict[str, Any] | None) -> list[Int[Tensor, "3 token"]]:
        """Positions from 0 for each unbroken run of the medium's tokens."""
        return [self._grid(medium, torch.arange(self._units(medium)))]

    def _units(self, medium: Medium) -> int:
        return max(1, len(medium.pixels) // self.frames_per_unit)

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
        """One transfer and one gather, whatever the units' shapes. An image is read once for each frame of a unit."""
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
        if videos := [medium.pixels for medium in media if medium.times]:
            patches = self._to_patches([unit for video in videos for unit in video.split(self.frames_per_unit)], _CPU)
            inputs |= {"pixel_values_videos": patches, "video_grid_thw": self._patch_grids(videos)}
        return inputs

    def use_varlen(self, model: Any, varlen: bool) -> None:
        model.base_model.visual.config._attn_implementation = VISION_ATTENTION if varlen else "sdpa"

    def _encoder_inputs(self, encoder: Any, grids: Int[Tensor, "unit 3"], device: torch.device) -> dict[str, Any]:
        """What the vision encoder would compute from the grids, with kernel launches and host syncs for each."""
        positions = vision_utils.get_vision_position_ids(grids, self.merge)
        return {"grid_thw": grids, "position_ids": upload(positions, device)}

    def encode(self, model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        encoder, grids, device = model.base_model.visual, self._patch_grids(units), model.device
        output = encoder(
            self._to_patches(units, device).to(model.dtype), **self._encoder_inputs(encoder, grids, device)
        )
        levels = [output.pooler_output, *output.get("deepstack_features", [])]
        return torch.stack(levels, dim=1).split((grids.prod(1) // self.merge**2).tolist())


class TimestampAdapter(GridAdapter):
    """For the families that write the time beside each unit of a video, which then has positions like an image."""

    writes_times = True

    def _frame_size(self, clip: Clip) -> tuple[int, int]:
        # These families' sizes count the pixels of all the frames together.
        size, frames = self.processor.video_processor.size, len(clip) + -len(clip) % self.frames_per_unit
        most = clip.max_pixels * frames if clip.max_pixels else size["longest_edge"]
        least = min(size["shortest_edge"], most // 4)
        width, height = size_of(clip)
        return smart_resize_video(frames, height, width, self.frames_per_unit, self.cell, least, most)

    def _grids(self, medium: Medium, metadata: dict[str, Any] | None) -> list[Int[Tensor, "3 token"]]:
        return [self._grid(medium, torch.arange(1))] * self._units(medium)
