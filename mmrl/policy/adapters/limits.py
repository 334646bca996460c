"""Keeps an image or a video to a record's own pixel limits, before any model's processor sees it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from mmrl.records.clip import Clip
from mmrl.records.thumbnails import size_of
from mmrl.utils.errors import RecordError, suggestion
from mmrl.utils.qwen_vl import check_size_keys

_IMAGE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")


def check_image_options(options: Mapping[str, Any]) -> None:
    """Reject an image's keys that are unknown or invalid."""
    for key, value in options.items():
        if key not in _IMAGE_KEYS:
            raise RecordError(
                f"an image has the unknown key {key!r}.{suggestion(str(key), _IMAGE_KEYS)} "
                f"Beside 'image' it may have {', '.join(_IMAGE_KEYS)}."
            )
        if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < 2**31):
            raise RecordError(f"an image's {key} must be a number above 0, got {value!r:.40}. Correct the record.")
    check_size_keys(options)
    if options.get("max_pixels", math.inf) < options.get("min_pixels", 0):
        raise RecordError(
            f"max_pixels of {options['max_pixels']} is below min_pixels, {options['min_pixels']}. Raise it."
        )


def limited_image(image: Image.Image, options: Mapping[str, Any], cell: int) -> Image.Image:
    """The image within its limits. ``cell`` is the side, in pixels, to which the processor will round its size."""
    size = _limited_size(image.size, options, cell)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def limited_clip(clip: Clip, cell: int) -> Clip:
    """The video with each frame within ``max_pixels``."""
    size = _limited_size(size_of(clip), {"max_pixels": clip.max_pixels or math.inf}, cell)
    if size == size_of(clip):
        return clip
    frames = [Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC) for frame in clip.frames]
    return replace(clip, frames=np.stack(list(map(np.asarray, frames))))


def _limited_size(size: tuple[int, int], options: Mapping[str, Any], cell: int) -> tuple[int, int]:
    if "resized_height" in options:
        return math.ceil(options["resized_width"]), math.ceil(options["resized_height"])
    least, most = options.get("min_pixels", 0), options.get("max_pixels", math.inf)

    def rounded_area(size: tuple[int, int]) -> int:
        return math.prod(max(1, round(side / cell)) * cell for side in size)

    width, height = size
    if rounded_area(size) < least:
        width, height = (math.ceil(side * math.sqrt(least / math.prod(size)) / cell) * cell for side in size)
    if rounded_area((width, height)) > most:
        scale = math.sqrt(most / math.prod(size))
        width, height = (max(1, int(side * scale / cell)) * cell for side in size)
        # A thin image's short side cannot go below a cell, so its long side gives way.
        width, height = (min(a, max(1, int(most / b / cell)) * cell) for a, b in ((width, height), (height, width)))
    return width, height
