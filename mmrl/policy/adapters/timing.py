"""Tells a processor the true times of a video's frames."""

import math
from collections.abc import Sequence
from typing import Any

_TICKS = 1_000_000


def video_metadata(times: Sequence[float], frames: int) -> dict[str, Any]:
    """The fields of transformers' ``VideoMetadata``.

    Processors work times out as index / fps, and the sampling rate as frames / total * fps. So the video is described
    as if it had a frame every microsecond, which gives the right times at any frame rate, constant or not.

    Args:
        times: The seconds of each frame.
        frames: How many frames there are once the last is repeated.
    """
    interval = (times[-1] - times[0]) / (len(times) - 1) if times[-1] > times[0] else 1.0
    ticks = [round(time * _TICKS) for time in times]
    return {
        "fps": float(_TICKS),
        "frames_indices": ticks + ticks[-1:] * (frames - len(ticks)),
        # Rounded up, or three steps of a third of a second would fall short of the second.
        "total_num_frames": math.ceil(frames * interval * _TICKS - 1e-3),
        "duration": round(times[-1] + interval, 3),
    }
