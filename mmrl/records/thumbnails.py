"""Thumbnails of a prompt's media, for the HTML pages."""

import io
from dataclasses import dataclass

from PIL import Image

from mmrl.records.clip import Clip

_IMAGE_SIDE = 448
_FRAME_SIDE = 192
_MOST_FRAMES = 8


def size_of(item: Image.Image | Clip) -> tuple[int, int]:
    """Width and height."""
    return (item.frames.shape[2], item.frames.shape[1]) if isinstance(item, Clip) else item.size


@dataclass
class Preview:
    """An image, or a few of a video's frames.

    Attributes:
        size: The width and height of the original, upright.
        jpegs: The thumbnails.
        times: For a video, each frame's time in seconds. Empty for an image.
    """

    size: tuple[int, int]
    jpegs: list[bytes]
    times: list[float]

    @classmethod
    def of(cls, item: Image.Image | Clip) -> "Preview":
        if not isinstance(item, Clip):
            return cls(item.size, [_jpeg(item, _IMAGE_SIDE)], [])
        shown = sorted({round(place * (len(item) - 1) / (_MOST_FRAMES - 1)) for place in range(_MOST_FRAMES)})
        jpegs = [_jpeg(Image.fromarray(item.frames[index]), _FRAME_SIDE) for index in shown]
        return cls(size_of(item), jpegs, [item.times[index] for index in shown])


def _jpeg(image: Image.Image, side: int) -> bytes:
    small = image.convert("RGB")  # a copy, since thumbnail works in place
    small.thumbnail((side, side), Image.Resampling.BILINEAR)
    file = io.BytesIO()
    small.save(file, "JPEG", quality=80)
    return file.getvalue()
