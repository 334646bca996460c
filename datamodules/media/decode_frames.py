"""The process that decodes video. It reads pickled requests, and writes a reply and raw frames for each.

It runs as a file and imports nothing of mmrl, so that it starts in a fraction of a second.
"""

import errno
import faulthandler
import io
import os
import pickle
import signal
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

MAX_FRAME_PIXELS = 2**26  # twice an 8K frame
MAX_CLIP_BYTES = 2**32
# Containers that store when each frame is shown. In others, frames are found by counting from the start.
_INDEXED = {"mov", "matroska"}
_SLACK = 1e-6
_GOOD_CLIP = b"YUV4MPEG2 W16 H16 F1:1 C420jpeg\n" + 2 * (b"FRAME\n" + bytes(384))
_COMMON_CODECS = {"h264", "hevc", "mpeg4", "vp9"}


class Unusable(Exception):
    """A fault of the clip that no other decoder would mend. Its message includes the fix."""


class Undecodable(Exception):
    """One decoder's failure on a clip."""


def check_size(frames: int, bytes_each: int) -> None:
    """Refuse a clip that would fill the memory."""
    if frames * bytes_each > MAX_CLIP_BYTES:
        raise Unusable(f"would take over {MAX_CLIP_BYTES >> 30} GiB as {frames} frames. Ask for fewer.")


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
class Survey:
    """What a pass over a file's packets shows. Both decoders work from it, so they pick the same frames."""

    times: np.ndarray
    stamps: list[int] | None
    """Each frame's time in the stream's own units, if the container can seek by them."""
    key_stamps: list[int]
    size: tuple[int, int]
    display: tuple[int, ...]
    """The signs of the four numbers that turn or mirror the picture."""
    codec: str


def _open(source: str | bytes) -> Any:
    import av

    # A playlist in the guise of a clip must not reach the network.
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
        raise Unusable("is in a codec that PyAV lacks. Convert it: ffmpeg -i CLIP -c:v libx264 NEW.mp4")
    streams[0].codec_context.thread_count = 1  # the loader's workers are the parallelism
    return streams[0]


def _survey(source: str | bytes) -> Survey:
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
                f"is cut short: it states {stated:.1f} s, and breaks off at {reached:.1f} s. "
                "Fetch it again, or keep what is there: ffmpeg -i CLIP NEW.mp4"
            )
        matrix = first.side_data.get("DISPLAYMATRIX")
        turn = [1, 0, 0, 1] if matrix is None else np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]] / 2**16
        seeks = timed and container.format.name.partition(",")[0] in _INDEXED
        return Survey(
            times,
            stamps if seeks else None,
            sorted(keys),
            (first.height, first.width),
            tuple(np.sign(np.rint(turn)).astype(int).tolist()),
            stream.codec_context.codec.canonical_name,
        )


def _suits_decord(survey: Survey) -> bool:
    """decord has no AV1, ignores mirroring, and counts the frames that an edit list hides."""
    whole = survey.stamps is not None and survey.key_stamps[:1] == survey.stamps[:1]
    return whole and survey.codec != "av1" and survey.display == (1, 0, 0, 1) and find_spec("decord") is not None


def _with_decord(source: str | bytes, survey: Survey, chosen: list[int]) -> list[np.ndarray]:
    import decord

    reader = decord.VideoReader(io.BytesIO(source) if isinstance(source, bytes) else source, num_threads=1)
    if len(reader) != len(survey.times):
        raise Undecodable(f"it counts {len(reader)} frames where there are {len(survey.times)}")
    return list(reader.get_batch(chosen).asnumpy())


def _with_pyav(source: str | bytes, survey: Survey, chosen: list[int]) -> list[np.ndarray]:
    for find in (_by_seeking, _by_counting):
        with _open(source) as container:
            frames = [_upright(frame, survey) for frame in find(container, survey, chosen)]
        if len(frames) == len(chosen):
            return frames
    raise Undecodable(f"frame {chosen[len(frames)] + 1} of {len(survey.times)} does not decode")


def _by_seeking(container: Any, survey: Survey, chosen: list[int]) -> Iterator[Any]:
    if survey.stamps is None:
        return
    stream, keys = _stream(container), np.array(survey.key_stamps)
    frames, at = container.decode(stream), survey.stamps[0]
    for stamp in (survey.stamps[index] for index in chosen):
        if ((keys > at) & (keys <= stamp)).any():
            container.seek(int(keys[keys <= stamp][-1]), stream=stream)
            frames = container.decode(stream)
        frame = next((frame for frame in frames if frame.pts is None or frame.pts >= stamp), None)
        if frame is None or frame.pts != stamp:
            return
        at = stamp
        yield frame


def _by_counting(container: Any, survey: Survey, chosen: list[int]) -> Iterator[Any]:
    wanted = set(chosen)
    for index, frame in zip(range(chosen[-1] + 1), container.decode(_stream(container)), strict=False):
        if index in wanted:
            if survey.stamps is not None and frame.pts is not None and frame.pts > survey.stamps[index]:
                return  # a frame was lost, so this one is not shown at the time that would be stated
            yield frame


def _upright(frame: Any, survey: Survey) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", height=survey.size[0], width=survey.size[1])
    a, b, c, d = survey.display  # a pixel at (x, y) is shown at (ax + cy, bx + dy)
    return pixels[:: d or 1, :: a or 1] if a or d else pixels.transpose(1, 0, 2)[:: b or 1, :: c or 1]


def _verdict(error: Exception, source: str | bytes) -> tuple[str, ...]:
    """The reply for an exception. Only FFmpeg's own refusal of a file that can be read counts against the clip."""
    import av

    if isinstance(error, Unusable):
        return "unusable", str(error)
    if isinstance(error, Undecodable):
        return "failed", _first_line(error)
    if not isinstance(error, av.FFmpegError):
        return _fault(error)
    # FFmpeg also answers damaged data with the system's error numbers, so the system is asked itself.
    try:
        if error.errno == errno.ENOMEM:
            np.empty(2**30, np.uint8)
        if isinstance(error, OSError) and isinstance(source, str):
            with suppress(FileNotFoundError, PermissionError), open(source, "rb") as file:
                while file.read(2**20):
                    pass
    except (MemoryError, OSError) as cause:
        return _fault(cause)
    return "failed", _first_line(error)


def _fault(error: Exception) -> tuple[str, ...]:
    return "fault", f"{type(error).__name__}: {_first_line(error)}", "".join(traceback.format_exception(error))


def _first_line(error: Exception) -> str:
    lines = (getattr(error, "strerror", None) or str(error)).strip().splitlines()
    return lines[0][:200].rstrip(". ") if lines else type(error).__name__


def _self_check() -> tuple[str, ...]:
    """The first reply. An installation that can decode nothing shows here, before there is a clip to blame."""
    try:
        _with_pyav(_GOOD_CLIP, _survey(_GOOD_CLIP), [0, 1])
    except ImportError as error:
        return "missing", _fault(error)[1]
    except Exception as error:
        return _fault(error)
    return ("ready",)


def serve() -> None:
    """Answer until the input closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    requests, replies = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    greeting = _self_check()  # while what a crash prints can still be seen

    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):  # decoders write their remarks straight to these
        os.dup2(nowhere, descriptor)

    def say(*reply: Any) -> None:
        pickle.dump(reply, replies)
        replies.flush()

    def answer(source: str | bytes, try_decord: bool, choice: dict[str, Any]) -> None:
        survey = _survey(source)
        chosen = choose_frames(survey.times, **choice)
        check_size(len(chosen), survey.size[0] * survey.size[1] * 3)
        with_decord = try_decord and _suits_decord(survey)
        say("decoder", "decord" if with_decord else "PyAV", survey.codec)
        frames = (_with_decord if with_decord else _with_pyav)(source, survey, chosen)
        say("frames", (len(frames), *frames[0].shape), survey.times[chosen].tolist())
        for frame in frames:
            replies.write(np.ascontiguousarray(frame).data)
        replies.flush()

    say(*greeting)
    while requests.peek(1):
        timeout, source, try_decord, choice = pickle.load(requests)
        # The trainer kills this process at the limit. This is for when the trainer has been killed first.
        faulthandler.dump_traceback_later(timeout + 5, exit=True, file=nowhere)
        try:
            answer(source, try_decord, choice)
        except Exception as error:
            say(*_verdict(error, source))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve()
