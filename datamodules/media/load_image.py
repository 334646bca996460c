"""Loads an image as upright RGB."""

import base64
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmrl.utils.errors import RecordError, brief
from mmrl.utils.internal_errors import raise_if_internal

from ..limits import MAX_IMAGE_PIXELS
from .download import is_url, reject_url

# Those that Pillow both reads and writes, with a library that a build may lack or have broken.
_COMMON_FORMATS = ("AVIF", "JPEG", "JPEG2000", "PNG", "TIFF", "WEBP")


def load_image(source: Any) -> Image.Image:
    """An upright RGB image, with any transparency composited on white.

    Args:
        source: A path, a data URI, bytes, a PIL image, or ``{"bytes": ..., "path": ...}`` as parquet files hold.
    """
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path")
    if is_url(source):
        reject_url(source)
    name = f"the image {os.fspath(source)[:200]!r}" if isinstance(source, str | os.PathLike) else "an embedded image"
    if isinstance(source, str) and source.startswith("data:"):
        name = "an embedded image"
    kind = "PNG"
    try:
        with _opened(source) as image:
            kind = image.format or kind
            upright = ImageOps.exif_transpose(image)  # a decoded copy
    except Image.DecompressionBombError:
        raise RecordError(f"{name} is over the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise _unreadable(name, kind, error) from error
    try:
        return _rgb(upright)
    except ValueError as error:  # a mode or a palette that Pillow cannot convert
        raise _unreadable(name, kind, error) from error


def image_size(source: Any) -> tuple[int, int]:
    """The upright width and height, from the header where that is enough."""
    with suppress(Exception), _opened(source) as image:  # load_image says what is wrong
        if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image.size
    return load_image(source).size


def _unreadable(name: str, kind: str, error: Exception) -> RecordError:
    def read_a_good_one() -> None:
        file = io.BytesIO()
        Image.new("RGB", (16, 16)).save(file, kind if kind in _COMMON_FORMATS else "PNG")
        with _opened(file.getvalue()) as image:
            _rgb(ImageOps.exif_transpose(image))

    raise_if_internal(f"Reading {name}", error, read_a_good_one)
    cause = "it is empty, or in no known format" if isinstance(error, UnidentifiedImageError) else brief(error)
    return RecordError(f"{name} cannot be read ({cause}). Replace it, or remove the record.")


@contextmanager
def _opened(source: Any) -> Iterator[Image.Image]:
    if isinstance(source, np.ndarray | Image.Image):
        yield Image.fromarray(source) if isinstance(source, np.ndarray) else source
        return
    if isinstance(source, str) and source.startswith("data:"):
        source = base64.b64decode(source.partition(",")[2])
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except UnidentifiedImageError:
        _check_support(source)
        raise
    with image:
        if image.width * image.height > MAX_IMAGE_PIXELS:  # known from the header, before any decoding
            raise Image.DecompressionBombError
        if image.format == "EPS":
            raise ValueError("PostScript is a program, and is not run")
        yield image


def _check_support(source: Any) -> None:
    """Pillow calls a format that it was built without unknown. Its test of a file's start then gives a message."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            source = file.read(16)
    for kind in ("AVIF", "WEBP") if isinstance(source, bytes) else ():
        accepts = Image.OPEN.get(kind, (None, None))[1]
        if accepts and isinstance(accepts(source[:16]), str):
            raise ImportError(f"this Pillow was built without {kind}")


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bit(image: Image.Image) -> Image.Image:
    """16-bit or float grey, scaled by its apparent range. Plain conversion would clip nearly all of it to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float64), posinf=0, neginf=0)
    low, high = min(0.0, values.min()), values.max()
    ranges = (1, 255, 65535) if image.mode == "F" else (255, 4095, 65535)
    top = next((top for top in ranges if high <= top), high)
    return Image.fromarray(np.rint((values - low) * 255 / (top - low)).astype(np.uint8))
