"""Reads the frames of a video that a model will see, with the times at which they are shown."""

import base64
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import UInt8

from mmrl.records.clip import Clip
from mmrl.utils.errors import ConfigError, RecordError, require, suggestion
from mmrl.utils.files import path_type
from mmrl.utils.qwen_vl import check_size_keys, vision_process

from ..warn_once import warn_once
from .decode_frames import Unusable, check_size, choose_frames
from .decoder_process import decode
from .download import is_url, reject_url
from .load_image import load_image

_SOURCE_KEYS = ("video", "frames", "bytes", "path", "url")
_QWEN_ONLY = ("min_frames", "min_pixels", "total_pixels", "resized_height", "resized_width", "raw_fps")
_SETTINGS = ("start", "end", "num_frames", "fps", "max_frames", "max_pixels", "frame_rate")
_COUNTS = ("num_frames", "max_frames", "max_pixels")
_LIMITS = ("max_frames", "max_pixels")
# qwen-vl-utils' names, which verl's records use.
_SYNONYMS = {"video_start": "start", "video_end": "end", "nframes": "num_frames", "sample_fps": "frame_rate"}
_QWEN_NAMES = {ours: theirs for theirs, ours in _SYNONYMS.items()}
_FOR_FILES = ("nframes", "fps", "min_frames", "max_frames", "video_start", "video_end")
_FOR_LISTS = ("sample_fps", "raw_fps")
_FRAME_TYPES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}


def load_video(
    source: Any,
    num_frames: int = 8,
    *,
    fps: float | None = None,
    max_frames: int = 64,
    start: float | None = None,
    end: float | None = None,
    max_pixels: int | None = None,
    frame_rate: float | None = None,
    decoder: Literal["auto", "pyav"] = "auto",
    decode_timeout: float = 30.0,
) -> Clip:
    """Upright RGB frames at their own size, with their true times. A short video gives the frames that it has.

    Args:
        source: A path, a data URI, bytes, a list or a folder of frames, or a dict that holds one of these as ``video``
            beside settings of its own, which win over the arguments.
        num_frames: How many frames to take, evenly in time from the first to the last.
        fps: Take this many frames a second instead.
        max_frames: Where a rate would give more frames than this, take this many, evenly.
        start: Leave out the frames before this time, in seconds.
        end: Leave out the frames after this time.
        max_pixels: Stored in the ``Clip``, for the model's adapter to resize to.
        frame_rate: The frames a second of a list of frames.
        decoder: ``auto`` is decord where it is installed and suits the file, and otherwise PyAV.
        decode_timeout: Seconds that each decoder may spend on the video.
    """
    reader = ClipReader(num_frames, fps, max_frames, start, end, max_pixels, frame_rate, decoder, decode_timeout)
    return reader(source)


@dataclass(frozen=True)
class ClipReader:
    """The settings of ``load_video``, checked once. With ``qwen_vl_utils``, that package chooses the frames."""

    num_frames: int | None = None
    fps: float | None = None
    max_frames: int | None = None
    start: float | None = None
    end: float | None = None
    max_pixels: int | None = None
    frame_rate: float | None = None
    decoder: str = "auto"
    decode_timeout: float = 30.0
    qwen_vl_utils: bool = False

    def __post_init__(self) -> None:
        _check_numbers({**self._settings, "decode_timeout": self.decode_timeout})
        require(self.decoder in ("auto", "pyav"), f"decoder must be auto or pyav, got {self.decoder!r}.")

    @property
    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS if getattr(self, name) is not None}

    def most_frames(self) -> int:
        """How many frames a long video gives."""
        if not self.qwen_vl_utils:
            return (self.max_frames or 64) if self.fps else self.num_frames or 8
        require(
            bool(self.num_frames or self.max_frames), "The frames have no limit to plan for. Set --data.max_frames."
        )
        return vision_process().smart_nframes(_qwen_names(self._settings), total_frames=2**30, video_fps=1)

    def between(self, source: Any, start: float, end: float, num_frames: int, max_pixels: int | None) -> Clip:
        """So many frames between two times, within the part of the video that its record names."""
        video, own = split_video(source)
        kept = {name: own[name] for name in ("frame_rate", "max_pixels") if name in own}
        times = {"start": max(start, own.get("start", 0)), "end": min(end, own.get("end", end))}
        if times["start"] >= times["end"]:
            raise RecordError("the video has no such part.")
        reader = replace(self, num_frames=num_frames, fps=None, max_frames=None, qwen_vl_utils=False)
        return replace(reader, max_pixels=max_pixels or self.max_pixels)({"video": video, **kept, **times})

    def __call__(self, source: Any) -> Clip:
        as_inference = self.qwen_vl_utils and has_qwen_start(source)
        source, own = split_video(source)
        if is_url(source):
            reject_url(source)
        settings = self._settings
        if "num_frames" in own or "fps" in own:
            settings = {name: value for name, value in settings.items() if name not in ("num_frames", "fps")}
        is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
        try:
            read = self._read_for_qwen if self.qwen_vl_utils else self._read
            clip = read(_resolved(Path(source).expanduser() if is_path else source), settings, own)
        except Unusable as error:
            name = f"the video {os.fspath(source)[:200]!r}" if is_path else "the video"
            raise RecordError(f"{name} {error}") from None
        if as_inference and clip.times[0] > 0:
            warn_once(
                "With qwen_vl_utils, a video's 'video_start' gives the tokens of qwen-vl-utils, in which Qwen2.5-VL "
                "counts time from the cut. If the references are times in the whole video, write 'start' in its place."
            )
        elif (settings | own).get("start") and clip.times[0] > 0 and not isinstance(source, Clip):
            return replace(clip, is_cut=True)
        return clip

    def _read(self, source: Any, settings: dict[str, Any], own: dict[str, Any]) -> Clip:
        """Frames that are spread evenly in time."""
        warn_unused("A video", own.keys() & _QWEN_ONLY)
        settings = {"num_frames": 8, "max_frames": 64, **settings}
        # A record may ask for less than the run allows, never for more.
        limits = {name: min(own[name], settings[name]) for name in _LIMITS if name in own and name in settings}
        settings |= own | limits
        _check_numbers(settings)
        choice: Any = {name: settings.get(name) for name in ("num_frames", "fps", "max_frames", "start", "end")}
        if isinstance(source, Clip):
            clip = source
        elif isinstance(source, str | bytes):
            clip = decode(
                source, lambda times, _: choose_frames(times, **choice), self.decoder == "auto", self.decode_timeout
            )
        else:
            if "frame_rate" not in settings:
                warn_once(
                    "A list of frames has no frame rate, so its frames are taken to be one second apart. "
                    "Set --data.frame_rate, or frame_rate in the record."
                )
            times = np.arange(len(source)) / settings.get("frame_rate", 1.0)
            chosen = choose_frames(times, **choice)
            clip = Clip(_load_frames(source, chosen), times[chosen].tolist())
        return replace(clip, max_pixels=clip.max_pixels or settings.get("max_pixels"))

    def _read_for_qwen(self, source: Any, settings: dict[str, Any], own: dict[str, Any]) -> Clip:
        """The frames that qwen-vl-utils takes. The run's settings stand in for the keys that a record leaves out."""
        own = _qwen_names(own)
        part = _qwen_names(settings) | own
        check_size_keys(own)
        if isinstance(source, Clip):
            _reject(own, (*_FOR_FILES, *_FOR_LISTS), "on a Clip, whose frames are chosen already")
            clip = source
        elif isinstance(source, str | bytes):
            _reject(own, _FOR_LISTS, "on a file, which has a frame rate of its own")
            if "nframes" in part:
                _reject(own, ("min_frames", "max_frames"), "beside nframes or --data.num_frames")
            clip = self._decode_for_qwen(source, part)
        else:
            _reject(own, _FOR_FILES, "on a list of frames, all of which qwen-vl-utils takes")
            rates = {"sample_fps": vision_process().FPS} | {key: part[key] for key in _FOR_LISTS if key in part}
            times = np.arange(len(source)) / rates.get("raw_fps", rates["sample_fps"])
            clip = Clip(_load_frames(source, range(len(source))), times.tolist(), options=rates)
        sizes = {key: value for key, value in own.items() if key not in (*_FOR_FILES, "max_pixels")}
        return replace(clip, max_pixels=clip.max_pixels or part.get("max_pixels"), options=clip.options | sizes)

    def _decode_for_qwen(self, source: str | bytes, part: dict[str, Any]) -> Clip:
        qwen, metadata = vision_process(), dict[str, Any]()

        def choose(times: np.ndarray, rate: float) -> list[int]:
            try:
                first, last, total = qwen.calculate_video_frame_range(part, len(times), rate)
                count = qwen.smart_nframes(part, total, rate)
            except ValueError as error:
                raise Unusable(
                    f"is rejected by qwen-vl-utils ({str(error).rstrip('.')}). "
                    "Ask for fewer frames or a longer time range, or take the record out."
                ) from None
            # In float32, as its readers do, so that ties round alike.
            indices = torch.linspace(first, last, count, dtype=torch.float32).round().long().tolist()
            metadata.update(fps=rate, frames_indices=indices, total_num_frames=total)
            return indices

        return replace(decode(source, choose, self.decoder == "auto", self.decode_timeout), metadata=metadata)


def split_video(source: Any) -> tuple[Any, dict[str, Any]]:
    """A record's video as its frames or file, and its own settings under ``load_video``'s names."""
    if not isinstance(source, Mapping):
        return source, {}
    given = {_SYNONYMS.get(key, key): value for key, value in source.items() if value is not None and key != "type"}
    known = (*_SETTINGS, *_QWEN_ONLY)
    for key in given:
        if key not in (*_SOURCE_KEYS, *known):
            raise RecordError(
                f"a video has the unknown key {key!r}.{suggestion(str(key), known)} "
                f"Beside 'video' it may have {', '.join(known)}."
            )
    inner, settings = split_video(next((given[key] for key in _SOURCE_KEYS if key in given), None))
    settings |= {name: given[name] for name in known if name in given}
    if isinstance(inner, list | tuple) and "fps" in settings and "frame_rate" not in settings:
        settings["frame_rate"] = settings.pop("fps")  # all of a list's frames were sampled at this rate
    if "fps" in settings and "num_frames" in settings:
        raise RecordError("a video has both fps and num_frames. Keep one of the two.")
    try:
        _check_numbers(settings)
    except ConfigError as error:
        raise RecordError(f"a video's {error} Correct the record.") from None
    return inner, {name: int(value) if name in _COUNTS else value for name, value in settings.items()}


def has_qwen_start(source: Any) -> bool:
    """Whether a video is cut with qwen-vl-utils' own key, which asks for exactly what that package gives."""
    return isinstance(source, Mapping) and bool(source.get("video_start") or has_qwen_start(source.get("video")))


def warn_unused(owner: str, keys: Iterable[str]) -> None:
    """A warning and no error, since a run without qwen-vl-utils keeps its sizes whatever a record says."""
    for key in keys:
        warn_once(f"{owner}'s {key!r} has no effect. With --data.qwen_vl_utils true, Qwen's own keys are honoured.")


def _check_numbers(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        is_number = isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
        kind, may_be_0 = (
            "a whole number" if name in _COUNTS else "a number",
            name in ("start", "min_frames", "min_pixels"),
        )
        require(
            is_number and (value > 0 or may_be_0) and (name not in _COUNTS or value == int(value)),
            f"{name} must be {kind} {'of 0 or more' if may_be_0 else 'above 0'}, got {value!r:.40}.",
        )
    start, end = settings.get("start"), settings.get("end")
    require(end is None or (start or 0) < end, f"start ({start}) must come before end ({end}).")


def _qwen_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {_QWEN_NAMES.get(name, name): value for name, value in settings.items()}


def _reject(own: Mapping[str, Any], keys: Iterable[str], where: str) -> None:
    if found := [key for key in keys if key in own]:
        raise Unusable(f"has {found[0]}, which has no effect {where}. Take it out.")


def _resolved(source: Any) -> Any:
    """A ``Clip``, a sequence of frames, or a file as its absolute path or its bytes."""
    if isinstance(source, Clip):
        return _checked(source)
    if isinstance(source, Path) and os.path.isdir(source):
        source = frames_in(source)
    if isinstance(source, list | tuple | np.ndarray):
        if not len(source):
            raise Unusable("has no frames. List some, or take the record out.")
        return source
    if isinstance(source, Path):
        if path_type(source) != "file":
            raise Unusable("does not exist. Correct its path.")
        source = str(source.absolute())
    elif isinstance(source, str):
        try:
            source = base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise Unusable("is a data URI that is not in base64. Encode it again.") from None
    elif not isinstance(source, bytes):
        raise Unusable(f"is {source!r:.80}. Give a path, or a list of frames.")
    if not (len(source) if isinstance(source, bytes) else os.path.getsize(source)):
        raise Unusable("is empty. Replace it, or take the record out.")
    return source


def _load_frames(sources: Any, chosen: Sequence[int]) -> UInt8[np.ndarray, "frame height width 3"]:
    frames: list[np.ndarray] = []
    for index in chosen:
        frames.append(np.asarray(load_image(sources[index])))
        if frames[-1].shape != frames[0].shape:
            sizes = " and ".join(f"{frame.shape[1]} x {frame.shape[0]}" for frame in (frames[0], frames[-1]))
            raise Unusable(f"has frames of {sizes} (frame {index + 1}). Give them one size, or list them as images.")
        check_size(len(chosen), frames[0].nbytes)
    return np.stack(frames)


def frames_in(folder: Path) -> list[Path]:
    """In the order that a person would expect: 2.png comes before 10.png."""
    files = (file for file in folder.iterdir() if file.suffix.lower() in _FRAME_TYPES and file.name[0] != ".")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def _checked(clip: Clip) -> Clip:
    frames = clip.frames
    is_rgb = isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.ndim == 4 and frames.shape[3] == 3
    if not (is_rgb and 0 < len(frames) == len(clip.times)):
        raise Unusable("must have its frames as a uint8 array [frame, height, width, 3], and one time for each.")
    return clip
