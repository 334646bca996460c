"""The tool that shows more frames."""

from dataclasses import replace
from typing import Any

from mmrl.environments.base import Observation, Tool, ToolError, schema_of
from mmrl.environments.calls import as_number
from mmrl.environments.media import Media
from mmrl.utils.errors import at_least_one


class SampleFrames(Tool):
    """Shows frames from a part of the record's video, with their true times. It never opens a path that it is given.

    Args:
        num_frames: How many, spread evenly.
        max_pixels: The most pixels in each. Default: as in the prompt.
        name: What the model calls it.
        start_argument: The name of its first time, in seconds from the start of the file.
        end_argument: That of its last.
    """

    def __init__(
        self,
        num_frames: int = 8,
        max_pixels: int | None = None,
        name: str = "sample_frames",
        start_argument: str = "start_time",
        end_argument: str = "end_time",
    ) -> None:
        at_least_one(num_frames=num_frames, max_pixels=max_pixels)
        self.num_frames = num_frames
        self.max_pixels = max_pixels
        self.arguments = (start_argument, end_argument)
        parameters = {each: {"type": "number", "description": "In seconds."} for each in self.arguments}
        self.schema = schema_of(name, "See more frames from a part of the video.", parameters)

    def __call__(self, arguments: dict[str, Any], media: Media) -> Observation:
        if not media.sample.videos:
            raise ToolError("There is no video.")
        start, end = (as_number(arguments.get(each)) for each in self.arguments)
        if start is None or end is None or not 0 <= start < end:
            raise ToolError("{0} and {1} must be seconds, with 0 <= {0} < {1}.".format(*self.arguments))
        if (clip := media.clip(start, end, self.num_frames, self.max_pixels)) is None:
            raise ToolError(f"The video has no frame from {start:g} to {end:g} seconds.")
        times = ", ".join(f"{round(time, 2):g}" for time in clip.times)
        return Observation([f"Frames at {times} seconds:\n", replace(clip, is_cut=False)], region=(start, end))
