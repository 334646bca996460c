"""A video, cut down to the frames that a model will see."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import UInt8


@dataclass
class Clip:
    """Upright RGB frames, in the order they are shown.

    Attributes:
        frames: The pixels.
        times: When each frame is shown, in seconds from the start of the file.
        max_pixels: The most pixels that a frame may have once the model's adapter has resized it, which it does once.
            None leaves that to the model's processor.
        options: Further keys for qwen-vl-utils' resizing. A list of frames, and no file, has ``sample_fps``.
        metadata: The ``VideoMetadata`` fields that qwen-vl-utils gives the processor. None derives them from ``times``.
        is_cut: Whether the file's start was left out, so that a model which counts from the first frame must be told.
    """

    frames: UInt8[np.ndarray, "frame height width 3"]
    times: list[float]
    max_pixels: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] | None = None
    is_cut: bool = False

    @property
    def time_note(self) -> str:
        """What to write ahead of the frames for a model that is not given each frame's time as text."""
        span = f"from {self.times[0]:.1f} to {self.times[-1]:.1f} seconds"
        return f"This clip shows the video {span}.\n" if self.is_cut else ""

    @property
    def part_options(self) -> dict[str, Any]:
        """The keys that bear on its size, as a content part of qwen-vl-utils would hold them."""
        return {**self.options, "max_pixels": self.max_pixels} if self.max_pixels else self.options

    def __len__(self) -> int:
        return len(self.frames)
