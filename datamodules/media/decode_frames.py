"""Chooses and decodes a video's frames, in the subprocess that ``decoder_process`` starts.

It imports nothing of mmrl but ``utils``, so that the subprocess starts in a fraction of a second.
"""

import errno
import io
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from mmrl.utils.errors import MMRLError, brief
from mmrl.utils.internal_errors import InternalError, as_internal_error, missing

MAX_FRAME_PIXELS = 2**26  # twice an 8K frame
MAX_VIDEO_BYTES = 2**32
# Containers that store when each frame is shown. In others, frames are found by counting from the start.
_INDEXED = {"mov", "matroska"}
_SLACK = 1e-6
_GOOD_VIDEO = b"YUV4MPEG2 W16 H16 F1:1 C420jpeg\n" + 2 * (b"FRAME\n" + bytes(384))
_COMMON_CODECS = {"h264", "hevc", "mpeg4", "vp9"}


class Unusable(MMRLError):
    """The video is bad, and no other decoder would do better. Its message includes the fix."""


class Undecodable(MMRLError):
    """One decoder failed on a video."""


class DecoderBroken(MMRLError):
    """A decoder failed for a reason other than the video. Its arguments are the cause and the traceback."""


def check_size(frames: int, bytes_each: int) -> None:
    """Reject a video that would fill the memory."""
    if frames * bytes_each > MAX_VIDEO_BYTES:
        raise Unusable(f"would take over {MAX_VIDEO_BYTES >> 30} GiB as {frames} frames. Ask for fewer.")


def choose_frames(
    times: np.ndarray,
    *,
    num_frames: int,
    fps: float | None,
    max_frames: int,
    start: float | None,
    end: float | None,
) -> list[int]:
    """Which frames to keep, given when each is shown. They are spread evenly in time, and none comes twice."""
    step = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    start = start or 0.0
    if start >= times[-1] + step:
        raise Unusable(f"ends at {times[-1] + step:g} s, before its start time of {start:g} s. Correct the start time.")
    inside = np.flatnonzero((times >= start - _SLACK) & (times <= (np.inf if end is None else end + _SLACK)))
    if not len(inside):  # one frame is on screen throughout
        return [int(np.searchsorted(times, start)) - 1]
    times = times[inside]

    def nearest(targets: np.ndarray) -> np.ndarray:
        return np.rint(np.interp(targets, times, np.arange(len(times))) + _SLACK).astype(int)

    if fps is not None:
        num_frames = int((times[-1] - times[0]) * fps + _SLACK) + 1
        if num_frames <= max_frames:
            return inside[np.unique(nearest(times[0] + np.arange(num_frames) / fps))].tolist()
        num_frames = max_frames
    count = min(num_frames, len(times))
    targets = np.linspace(times[0], times[-1], count) if count > 1 else np.array([(times[0] + times[-1]) / 2])
    # Where frames are sparse, several targets fall on one. Each then moves to the next frame that is free.
    places = np.arange(count)
    skipped = np.minimum(np.maximum.accumulate(nearest(targets) - places), len(times) - count)
    return inside[skipped + places].tolist()


@dataclass
class StreamInfo:
    """What a pass over a file's packets shows. Both decoders work from it, so they pick the same frames."""

    times: np.ndarray
    stamps: list[int] | None
    """Each frame's time in the stream's own units, if the container can seek by them."""
    keyframe_pts: list[int]
    size: tuple[int, int]
    display: tuple[int, ...]
    """The signs of the four numbers that turn or mirror the image."""
    codec: str
    rate: float
    """The mean frames a second, as the file states it."""


def _open(source: str | bytes) -> Any:
    import av

    # A playlist in the guise of a video must not reach the network.
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    # Tags are often not in UTF-8. From release 19 on, PyAV lets that pass, and has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    return av.open(file, "r", options={"protocol_whitelist": "file"}, **lenient)


def _stream(container: Any) -> Any:
    import av

    streams = [each for each in container.streams.video if not each.disposition & type(each.disposition).attached_pic]
    if not streams:
        raise Unusable("has no video stream. Replace it, or take the record out.")
    if streams[0].codec_context is None:
        if lacking := _COMMON_CODECS - av.codecs_available:
            raise RuntimeError(f"this PyAV was built without {', '.join(sorted(lacking))}")
        raise Unusable("is in a codec that PyAV lacks. Convert it: ffmpeg -i VIDEO -c:v libx264 NEW.mp4")
    streams[0].codec_context.thread_count = 1  # the loader's workers are the parallelism
    return streams[0]


def _probe(source: str | bytes) -> StreamInfo:
    with _open(source) as container:
        stream = _stream(container)
        width, height = stream.codec_context.width, stream.codec_context.height
        if width * height > MAX_FRAME_PIXELS:
            raise Unusable(
                f"has frames of {width} x {height}, over the limit of {MAX_FRAME_PIXELS:,} pixels. Scale it down."
            )
        stamps, keys, first, reached, broken = [], [], None, 0.0, False
        for packet in container.demux():
            if packet.size:
                broken = packet.is_corrupt
                stamp = packet.dts if packet.pts is None else packet.pts
                reached = max(reached, float(((stamp or 0) + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            first = first or next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:
                stamps.append(stamp)
            if packet.is_keyframe and packet.pts is not None:
                keys.append(packet.pts)
        if first is None or not stamps:
            raise Unusable("has no frames. Replace it, or take the record out.")
        timed = None not in stamps and len(set(stamps)) == len(stamps)
        if timed:
            stamps.sort()
            times = (np.array(stamps) - stamps[0]) * stream.time_base.numerator / stream.time_base.denominator
        else:
            times = np.arange(len(stamps)) / float(stream.guessed_rate or stream.average_rate or 25)
        stated = (container.duration or 0) / 1e6
        if container.format.name == "avi" and stream.frames:  # FFmpeg scales the duration down to what is left
            stated = float(stream.frames * stream.time_base)
        if broken or (timed and stated - reached > max(0.02 * stated, 0.5 + np.diff(times).max(initial=0))):
            raise Unusable(
                f"is truncated: it states {stated:.1f} s, and breaks off at {reached:.1f} s. "
                "Fetch it again, or keep what is there: ffmpeg -i VIDEO NEW.mp4"
            )
        matrix = first.side_data.get("DISPLAYMATRIX")
        turn = [1, 0, 0, 1] if matrix is None else np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]] / 2**16
        seeks = timed and container.format.name.partition(",")[0] in _INDEXED
        return StreamInfo(
            times,
            stamps if seeks else None,
            sorted(keys),
            (first.height, first.width),
            tuple(np.sign(np.rint(turn)).astype(int).tolist()),
            stream.codec_context.codec.canonical_name,
            float(stream.average_rate or stream.guessed_rate or 25),
        )


def _suits_decord(info: StreamInfo) -> bool:
    """decord has no AV1, ignores mirroring, and counts the frames that an edit list hides."""
    whole = info.stamps is not None and info.keyframe_pts[:1] == info.stamps[:1]
    return whole and info.codec != "av1" and info.display == (1, 0, 0, 1) and find_spec("decord") is not None


def _with_decord(source: str | bytes, info: StreamInfo, chosen: list[int]) -> np.ndarray:
    import decord

    reader = decord.VideoReader(io.BytesIO(source) if isinstance(source, bytes) else source, num_threads=1)
    if len(reader) != len(info.times):
        raise Undecodable(f"it counts {len(reader)} frames where there are {len(info.times)}")
    return reader.get_batch(chosen).asnumpy()


def _with_pyav(source: str | bytes, info: StreamInfo, chosen: list[int]) -> np.ndarray:
    size = info.size if info.display[0] or info.display[3] else info.size[::-1]
    frames = np.empty((len(chosen), *size, 3), np.uint8)
    for find in (_by_seeking, _by_counting):
        count = 0
        with _open(source) as container:
            for count, frame in enumerate(find(container, info, chosen), 1):
                frames[count - 1] = _upright(frame, info)
        if count == len(chosen):
            return frames
    raise Undecodable(f"frame {chosen[count] + 1} of {len(info.times)} does not decode")


def _by_seeking(container: Any, info: StreamInfo, chosen: list[int]) -> Iterator[Any]:
    if info.stamps is None:
        return
    stream, keys = _stream(container), np.array(info.keyframe_pts)
    frames, at = container.decode(stream), info.stamps[0]
    for stamp in (info.stamps[index] for index in chosen):
        if ((keys > at) & (keys <= stamp)).any():
            container.seek(int(keys[keys <= stamp][-1]), stream=stream)
            frames = container.decode(stream)
        frame = next((frame for frame in frames if frame.pts is None or frame.pts >= stamp), None)
        if frame is None or frame.pts != stamp:
            return
        at = stamp
        yield frame


def _by_counting(container: Any, info: StreamInfo, chosen: list[int]) -> Iterator[Any]:
    wanted = set(chosen)
    for index, frame in zip(range(chosen[-1] + 1), container.decode(_stream(container)), strict=False):
        if index in wanted:
            if info.stamps is not None and frame.pts is not None and frame.pts > info.stamps[index]:
                return  # a frame was lost, so this one is not shown at the time that would be stated
            yield frame


def _upright(frame: Any, info: StreamInfo) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", height=info.size[0], width=info.size[1])
    a, b, c, d = info.display  # a pixel at (x, y) is shown at (ax + cy, bx + dy)
    return pixels[:: d or 1, :: a or 1] if a or d else pixels.transpose(1, 0, 2)[:: b or 1, :: c or 1]


@contextmanager
def _classified(source: str | bytes) -> Iterator[None]:
    """Only an FFmpeg error on a file that can be read counts against the video."""
    import av

    try:
        yield
    except (Unusable, Undecodable):
        raise
    except av.FFmpegError as error:
        # FFmpeg also reports corrupt data with the system's error numbers, so the system is asked itself.
        try:
            if error.errno == errno.ENOMEM:
                np.empty(2**30, np.uint8)
            if isinstance(error, OSError) and isinstance(source, str):
                with suppress(FileNotFoundError, PermissionError), open(source, "rb") as file:
                    while file.read(2**20):
                        pass
        except (MemoryError, OSError) as cause:
            raise _broken(cause) from None
        raise Undecodable(_first_line(error)) from None
    except Exception as error:
        raise _broken(error) from None


def _broken(error: Exception) -> DecoderBroken:
    return DecoderBroken(f"{type(error).__name__}: {_first_line(error)}", "".join(traceback.format_exception(error)))


def _first_line(error: Exception) -> str:
    lines = (getattr(error, "strerror", None) or str(error)).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


class Decoder:
    """Decodes a video in two calls, so that the parent knows which library was at work if the second never returns."""

    def __init__(self) -> None:
        # An installation that can decode nothing shows here, and so is not taken for a bad record.
        try:
            _with_pyav(_GOOD_VIDEO, _probe(_GOOD_VIDEO), [0, 1])
        except ImportError as error:
            raise InternalError(missing("av", "Decoding a video file", brief(error))) from None
        except Exception as error:
            raise as_internal_error("Trying PyAV on a built-in video", error) from None
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):  # FFmpeg logs straight to these
            os.dup2(nowhere, descriptor)

    def probe(self, source: str | bytes, try_decord: bool) -> tuple[str, str, np.ndarray, float]:
        """The library that will decode the file, its codec, each frame's timestamp, and the frame rate."""
        with _classified(source):
            info = _probe(source)
            use_decord = try_decord and _suits_decord(info)
        self._job = _with_decord if use_decord else _with_pyav, source, info
        return "decord" if use_decord else "PyAV", info.codec, info.times, info.rate

    def read(self, chosen: list[int]) -> tuple[np.ndarray, list[float]]:
        """These frames of the probed file, as uint8 [frame, height, width, 3], and their timestamps."""
        decode, source, info = self._job
        check_size(len(chosen), info.size[0] * info.size[1] * 3)
        with _classified(source):
            return decode(source, info, chosen), info.times[chosen].tolist()
