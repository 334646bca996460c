"""A video, cut down to the frames that a model will see."""

from dataclasses import dataclass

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
    """

    frames: UInt8[np.ndarray, "frame height width 3"]
    times: list[float]
    max_pixels: int | None = None

    def __len__(self) -> int:
        return len(self.frames)
