"""The zoom tool."""

import re
from math import ceil, floor
from typing import Any, get_args

from PIL.Image import Image

from mmrl.environments.base import Observation, Tool, ToolError, schema_of
from mmrl.environments.calls import as_number
from mmrl.environments.media import Media
from mmrl.rewards.overlap import Frame
from mmrl.utils.errors import not_negative, require

_UNITS = {"original": "in pixels", "resized": "in pixels", "0-1000": "from 0 to 1000", "0-1": "from 0 to 1"}
_LONGEST_ASPECT = 100


class CropImage(Tool):
    """Shows a box of the record's image, cut from the full-size original. The box is clamped to the image.

    Args:
        frame: What the model's coordinates count: pixels of the ``resized`` image that it saw (Qwen2.5-VL), a scale of
            ``0-1000`` (Qwen3-VL) or ``0-1``, or pixels of the ``original`` image, as DeepEyes takes them.
        name: What the model calls it.
        argument: The name of its box.
        padding: Added to each side, as a share of the image's width or height.
        image_argument: The name of an argument that chooses the image. It counts from 1 through the record's images
            and then the episode's crops, so that zooms can nest. Default: always the first image.
    """

    def __init__(
        self,
        frame: Frame = "0-1000",
        name: str = "crop_image",
        argument: str = "bbox_2d",
        padding: float = 0.0,
        image_argument: str | None = None,
    ) -> None:
        require(frame in get_args(Frame), f"CropImage does not know the frame {frame!r}. Use one of {get_args(Frame)}.")
        require(
            frame != "resized" or not image_argument,
            "The size at which the model sees a crop is not known to the next. With image_argument, use another frame.",
        )
        not_negative(padding=padding)
        self.frame = frame
        self.argument = argument
        self.padding = padding
        self.image_argument = image_argument
        box = {"type": "array", "items": {"type": "number"}, "description": f"[x1, y1, x2, y2] {_UNITS[frame]}."}
        chosen = {"type": "integer", "description": "Which image, counted from 1. Earlier crops count too."}
        parameters = {argument: box} | ({image_argument: chosen} if image_argument else {})
        self.schema = schema_of(name, "Zoom in on a region of the image.", parameters, image_argument)

    def __call__(self, arguments: dict[str, Any], media: Media) -> Observation:
        image, (left, top) = self._source(arguments, media)
        given = arguments.get(self.argument)
        numbers = [as_number(each) for each in given] if isinstance(given, list) else []
        box = [each for each in numbers if each is not None]
        if not len(box) == len(numbers) == 4:
            raise ToolError(f"{self.argument} must be four numbers, [x1, y1, x2, y2] {_UNITS[self.frame]}.")
        scale = {"original": image.size, "0-1000": (1000, 1000), "0-1": (1, 1)}.get(self.frame) or media.resized_size()
        require(
            scale is not None,
            f"{media.sample.where}: this model splits the image into tiles, so it has no resized frame. Choose another "
            "frame for CropImage.",
        )
        assert scale is not None
        (x1, x2), (y1, y2) = (self._side(box[n], box[n + 2], scale[n], image.size[n], media.cell) for n in (0, 1))
        if max(x2 - x1, y2 - y1) > _LONGEST_ASPECT * min(x2 - x1, y2 - y1):
            raise ToolError(f"The box is over {_LONGEST_ASPECT} times as long as it is wide.")
        media.crops.append((image.crop((x1, y1, x2, y2)), (left + x1, top + y1)))
        return Observation(media.crops[-1][0], region=(left + x1, top + y1, left + x2, top + y2))

    def _source(self, arguments: dict[str, Any], media: Media) -> tuple[Image, tuple[float, float]]:
        own = len(media.sample.images)
        if not own:
            raise ToolError("There is no image.")
        given = arguments.get(self.image_argument or "", 1) if self.image_argument else 1
        named = re.fullmatch(r"original_image|observation_(\d{1,4})", str(given))  # as Mini-o3 names them
        number = (own + int(named[1]) if named[1] else 1) if named else as_number(given)
        if number is None or number not in range(1, own + len(media.crops) + 1):
            raise ToolError(f"{self.image_argument} must be from 1 to {own + len(media.crops)}.")
        return (media.image(int(number) - 1), (0, 0)) if number <= own else media.crops[int(number) - own - 1]

    def _side(self, low: float, high: float, scale: int, size: int, least: int) -> tuple[int, int]:
        """The pixels along one axis. A side shorter than the model takes grows about its middle."""
        low, high = (min(max(value, 0), scale) * size / scale for value in (low, high))
        if low >= high:
            raise ToolError(f"The box is empty. It needs x1 < x2 and y1 < y2, {_UNITS[self.frame]}, within the image.")
        first = max(0, floor(low - self.padding * size + 1e-6))
        last = min(size, ceil(high + self.padding * size - 1e-6))
        length = min(size, max(last - first, least))
        first = min(max(0, (first + last - length) // 2), size - length)
        return first, first + length
