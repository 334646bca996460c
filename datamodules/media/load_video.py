"""Reads the frames of a clip that a model will see, with the times at which they are shown."""

import base64
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mmrl.records.clip import Clip
from mmrl.utils.errors import ConfigError, RecordError, require, suggestion
from mmrl.utils.files import path_type

from ..warn_once import warn_once
from .decode_frames import Unusable, check_size, choose_frames
from .decoder_process import decode
from .download import is_url, reject_url
from .load_image import load_image

_SOURCE_KEYS = ("video", "frames", "bytes", "path", "url")
_SETTINGS = ("start", "end", "num_frames", "fps", "max_frames", "max_pixels", "frame_rate")
_COUNTS = ("num_frames", "max_frames", "max_pixels")
# qwen-vl-utils' names, which verl's records use.
_SYNONYMS = {"video_start": "start", "video_end": "end", "nframes": "num_frames", "sample_fps": "frame_rate"}
_WITHOUT_EFFECT = ("min_frames", "min_pixels", "total_pixels", "resized_height", "resized_width", "raw_fps")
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
    """Upright RGB frames at their own size, with their true times. A short clip gives the frames that it has.

    Args:
        source: A path, a data URI, bytes, a list or a folder of frames, or a dict that holds one of these as ``video``
            beside settings of its own, which win over the arguments.
        num_frames: How many frames to take, evenly in time from the first to the last.
        fps: Take this many frames a second instead.
        max_frames: Where a rate would give more frames than this, take this many, evenly.
        start: Leave out the frames before this time, in seconds.
        end: Leave out the frames after this time.
        max_pixels: Stored in the clip, for the model's adapter to resize to.
        frame_rate: The frames a second of a list of frames.
        decoder: ``auto`` is decord where it is installed and suits the file, and otherwise PyAV.
        decode_timeout: Seconds that each decoder may spend on the clip.
    """
    reader = ClipReader(num_frames, fps, max_frames, start, end, max_pixels, frame_rate, decoder, decode_timeout)
    return reader(source)


@dataclass(frozen=True)
class ClipReader:
    """The settings of ``load_video``, checked once."""

    num_frames: int = 8
    fps: float | None = None
    max_frames: int = 64
    start: float | None = None
    end: float | None = None
    max_pixels: int | None = None
    frame_rate: float | None = None
    decoder: str = "auto"
    decode_timeout: float = 30.0

    def __post_init__(self) -> None:
        for name in (*_SETTINGS, "decode_timeout"):
            value: Any = getattr(self, name)
            if value is None and name not in ("num_frames", "max_frames", "decode_timeout"):
                continue
            is_number = isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
            kind = "a whole number" if name in _COUNTS else "a number"
            require(
                is_number and (value > 0 or name == "start") and (name not in _COUNTS or value == int(value)),
                f"{name} must be {kind} {'of 0 or more' if name == 'start' else 'above 0'}, got {value!r:.40}.",
            )
        require(
            self.end is None or (self.start or 0) < self.end,
            f"start ({self.start}) must come before end ({self.end}).",
        )
        require(self.decoder in ("auto", "pyav"), f"decoder must be auto or pyav, got {self.decoder!r}.")

    def __call__(self, source: Any) -> Clip:
        source, settings = split_video(source)
        if "num_frames" in settings:
            settings["fps"] = None
        for budget in ("max_frames", "max_pixels"):  # a record may ask for less than the run allows, never for more
            if budget in settings and getattr(self, budget) is not None:
                settings[budget] = min(settings[budget], getattr(self, budget))
        reader = replace(self, **settings)
        if is_url(source):
            reject_url(source)
        is_path = isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))
        try:
            clip = reader._read(Path(source).expanduser() if is_path else source)
        except Unusable as error:
            name = f"the clip {os.fspath(source)[:200]!r}" if is_path else "the clip"
            raise RecordError(f"{name} {error}") from None
        return replace(clip, max_pixels=clip.max_pixels or reader.max_pixels)

    def _read(self, source: Any) -> Clip:
        if isinstance(source, Clip):
            return _checked(source)
        if isinstance(source, Path) and os.path.isdir(source):
            source = _frames_in(source)
        if isinstance(source, list | tuple | np.ndarray):
            return self._from_frames(source)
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
        return decode(source, self._choice, self.decoder == "auto", self.decode_timeout)

    @property
    def _choice(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("num_frames", "fps", "max_frames", "start", "end")}

    def _from_frames(self, sources: Any) -> Clip:
        if not len(sources):
            raise Unusable("has no frames. List some, or take the record out.")
        if self.frame_rate is None:
            warn_once(
                "A list of frames has no frame rate, so its frames are taken to be one second apart. "
                "Set --data.frame_rate, or frame_rate in the record."
            )
        times = np.arange(len(sources)) / (self.frame_rate or 1.0)
        chosen = choose_frames(times, **self._choice)
        frames: list[np.ndarray] = []
        for index in chosen:
            frames.append(np.asarray(load_image(sources[index])))
            if frames[-1].shape != frames[0].shape:
                sizes = " and ".join(f"{frame.shape[1]} x {frame.shape[0]}" for frame in (frames[0], frames[-1]))
                raise Unusable(
                    f"has frames of {sizes} (frame {index + 1}). Give them one size, or list them as images."
                )
            check_size(len(chosen), frames[0].nbytes)
        return Clip(np.stack(frames), times[chosen].tolist())


def split_video(source: Any) -> tuple[Any, dict[str, Any]]:
    """A record's clip as its frames or file, and its own settings under ``load_video``'s names."""
    if not isinstance(source, Mapping):
        return source, {}
    given = {_SYNONYMS.get(key, key): value for key, value in source.items() if value is not None and key != "type"}
    for key in given:
        if key in _WITHOUT_EFFECT:
            warn_once(f"A clip's {key!r} has no effect in mmrl. It reads {', '.join(_SETTINGS)}.")
        elif key not in (*_SOURCE_KEYS, *_SETTINGS):
            raise RecordError(
                f"a clip has the unknown key {key!r}.{suggestion(str(key), _SETTINGS)} "
                f"Beside 'video' it may have {', '.join(_SETTINGS)}."
            )
    inner, settings = split_video(next((given[key] for key in _SOURCE_KEYS if key in given), None))
    settings |= {name: given[name] for name in _SETTINGS if name in given}
    if isinstance(inner, list | tuple) and "fps" in settings and "frame_rate" not in settings:
        settings["frame_rate"] = settings.pop("fps")  # which is what it means to qwen-vl-utils
    if "fps" in settings and "num_frames" in settings:
        raise RecordError("a clip has both fps and num_frames. Keep one of the two.")
    try:
        ClipReader(**settings)
    except ConfigError as error:
        raise RecordError(f"a clip's {error} Correct the record.") from None
    return inner, {name: int(value) if name in _COUNTS else value for name, value in settings.items()}


def _frames_in(folder: Path) -> list[Path]:
    """In the order that a person would expect: 2.png comes before 10.png."""
    files = (file for file in folder.iterdir() if file.suffix.lower() in _FRAME_TYPES and file.name[0] != ".")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


def _checked(clip: Clip) -> Clip:
    frames = clip.frames
    is_rgb = isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.ndim == 4 and frames.shape[3] == 3
    if not (is_rgb and 0 < len(frames) == len(clip.times)):
        raise Unusable("must have its frames as a uint8 array [frame, height, width, 3], and one time for each.")
    return clip
