"""Real video files whose frames can be told apart."""

from fractions import Fraction

import numpy as np

WIDTH, HEIGHT = 96, 64


def numbered(number):
    """A frame with its number in binary along the bottom, and a red corner at the top left."""
    frame = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    frame[:16, :16, 0] = 255
    for bit in range(8):
        frame[32:, bit * 12 : bit * 12 + 12] = 255 * (number >> bit & 1)
    return frame


def numbers(clip):
    return [sum(int(frame[48, bit * 12 + 6, 1] > 128) << bit for bit in range(8)) for frame in clip.frames]


def write_clip(path, count=30, rate=10, codec="libx264", times=None, rotation=None, first=0, title=None, **options):
    """``times`` are in milliseconds. ``rotation`` is degrees anticlockwise, and whether to mirror."""
    import av  # not above, so that the tests can be collected on a machine without it

    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate=rate, options={"g": "12"})
        stream.width, stream.height = WIDTH, HEIGHT
        if title:
            file.metadata["title"] = stream.metadata["title"] = title
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
            stream.codec_context.max_b_frames = 0
        if rotation:
            stream.set_display_rotation(rotation[0], hflip=rotation[1])
        for number, stamp in enumerate(times or range(first, first + count)):
            frame = av.VideoFrame.from_ndarray(numbered(number), "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 1000 if times else rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
