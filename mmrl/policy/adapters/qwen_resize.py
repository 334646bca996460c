"""Resizes images and videos as qwen-vl-utils' ``process_vision_info`` does, for a processor that then does not."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, resize  # v2 rounds 8-bit pixels differently

from mmrl.policy.adapters.limits import check_image_options
from mmrl.records.clip import Clip
from mmrl.records.thumbnails import size_of
from mmrl.utils.errors import RecordError, require
from mmrl.utils.qwen_vl import vision_process


class QwenResizer:
    """Resizes for one model.

    Args:
        processor: The model's processor.
        processor_kwargs: The user's settings for it. Their pixel limits hold for images that state none.
    """

    def __init__(self, processor: Any, processor_kwargs: Mapping[str, Any]) -> None:
        require(
            (name := type(processor).__name__).startswith("Qwen"),
            f"qwen-vl-utils is for Qwen models, and this model has a {name}. Set --data.qwen_vl_utils false.",
        )
        self.qwen = vision_process()
        self.patch = processor.image_processor.patch_size
        self.factor = self.patch * self.qwen.SPATIAL_MERGE_SIZE
        size = processor_kwargs.get("size") or {}
        self.image_limits = {
            key: processor_kwargs.get(key) or size.get(edge) or tokens * self.factor**2
            for key, edge, tokens in [
                ("min_pixels", "shortest_edge", self.qwen.IMAGE_MIN_TOKEN_NUM),
                ("max_pixels", "longest_edge", self.qwen.IMAGE_MAX_TOKEN_NUM),
            ]
        }

    def check(self, options: Mapping[str, Any]) -> None:
        """Reject pixel limits that no size can meet."""
        most, least = options.get("max_pixels"), max(options.get("min_pixels", 0), self.factor**2)
        if most is not None and most < least:
            bound = "min_pixels" if least > self.factor**2 else "the pixels of one vision token"
            raise RecordError(f"max_pixels of {most} is below {bound}, {least}. Raise it.")

    def check_image(self, options: Mapping[str, Any]) -> None:
        """Reject an image's keys that are unknown or invalid."""
        check_image_options(options)
        self.check(options)

    def image(self, image: Image.Image, options: Mapping[str, Any]) -> Image.Image:
        # A record's own limit moves the other limit with it where the two would cross.
        least = min(self.image_limits["min_pixels"], options.get("max_pixels", float("inf")))
        most = max(self.image_limits["max_pixels"], options.get("min_pixels", least))
        return self.qwen.fetch_image({"image": image, "min_pixels": least, "max_pixels": most, **options}, self.patch)

    def video(self, clip: Clip) -> Clip:
        options = clip.part_options
        if options.get("max_pixels", float("inf")) < self.qwen.VIDEO_MIN_TOKEN_NUM * self.factor**2:
            options = {"min_pixels": options["max_pixels"], **options}  # it asserts that the limits do not cross
        if "sample_fps" in options:
            part = {"video": [Image.fromarray(frame) for frame in clip.frames], **options}
            frames, metadata = self.qwen.fetch_video(part, self.patch, return_video_metadata=True)
            frames = frames[: len(clip)].byte()
        else:
            size, metadata = self._frame_size(clip, options), clip.metadata
            # Frame by frame, since each is converted to float at its full size.
            originals = (torch.tensor(frame).permute(2, 0, 1) for frame in clip.frames)
            frames = torch.stack([resize(each, size, InterpolationMode.BICUBIC, antialias=True) for each in originals])
        return replace(clip, frames=frames.permute(0, 2, 3, 1).numpy(), metadata=metadata)

    def _frame_size(self, clip: Clip, options: Mapping[str, Any]) -> tuple[int, int]:
        """``fetch_video`` has no entry for a decoded file, and its own decoding cannot be given a timeout."""
        qwen, token = self.qwen, self.factor**2
        if "resized_height" in options:
            return qwen.smart_resize(options["resized_height"], options["resized_width"], self.factor)
        least = options.get("min_pixels", qwen.VIDEO_MIN_TOKEN_NUM * token)
        share = options.get("total_pixels", qwen.MODEL_SEQ_LEN * token * 0.9) / len(clip) * qwen.FRAME_FACTOR
        most = max(min(qwen.VIDEO_MAX_TOKEN_NUM * token, share), int(least * 1.05))
        width, height = size_of(clip)
        return qwen.smart_resize(height, width, self.factor, least, min(options.get("max_pixels", most), most))
