"""Finds the files that a record names, without opening them."""

import base64
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError
from mmrl.utils.files import path_type

from ..warn_once import warn_once
from .download import is_url, reject_url
from .load_video import has_qwen_start, split_video

# How a JPEG, a PNG, a GIF, a WebP and a TIFF start in base64.
BASE64_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUkqA|TU0AK)[A-Za-z0-9+/=\r\n]{40,}")
_IMAGE_KEYS = ("bytes", "path", "image", "url")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
VIDEO_SUFFIXES = ("mp4", "mkv", "webm", "avi", "mov", "m4v", "mpg", "mpeg", "wmv", "flv")
# Where the archives of Video-Holmes, TempCompass and Video-MME are unpacked.
_VIDEO_FOLDERS = ("videos", "video", "data", "videos_cropped")


@dataclass
class MediaResolver:
    """Makes paths absolute, and checks them. Embedded media pass through.

    Attributes:
        is_default: Whether the root is only the data file's folder, so that a benchmark's videos may lie beside it.
    """

    root: Path
    fetch_urls: bool
    is_default: bool = False

    def within(self, names: Sequence[str], folders: Sequence[str] = ()) -> str | None:
        """The first of these names that is in the root, or else in one of these folders of it."""
        tops = (self.root, self.root.parent) if self.is_default else (self.root,)
        places = chain([str(self.root)], (os.path.join(top, folder) for top in tops for folder in folders))
        return next((path for place in places for name in names if path_type(path := os.path.join(place, name))), None)

    def image(self, source: Any) -> Any:
        while isinstance(source, Mapping) and (keys := [k for k in _IMAGE_KEYS if source.get(k)]):
            source = source[keys[0]]
        if isinstance(source, str) and BASE64_IMAGE.fullmatch(source):
            return base64.b64decode(source + "==") if len("".join(source.split()).rstrip("=")) % 4 != 1 else b""
        return self._find(source, "image")

    def video(self, source: Any, record_settings: dict[str, Any]) -> Any:
        """A source for ``load_video``. A video's own settings win over its record's."""
        is_qwens = has_qwen_start(source)
        source, settings = split_video(source)
        source = [self.image(frame) for frame in source] if isinstance(source, list) else self._find(source, "video")
        if not (isinstance(source, list) or (isinstance(source, str) and os.path.isdir(source))):
            record_settings = {**record_settings, "frame_rate": None}  # a file has times of its own
        source, settings = split_video({"video": source, **record_settings, **settings})
        if is_qwens:
            settings["video_start"] = settings.pop("start")
        return {"video": source, **settings} if settings else source

    def _find(self, source: Any, kind: str) -> Any:
        if source is None or isinstance(source, int | float | list | Mapping):
            raise RecordError(f"{source!r:.80} is not {'an image' if kind == 'image' else 'a video'}. Give a path.")
        if not isinstance(source, str) or source.startswith("data:"):
            return source
        if is_url(source):
            return source if self.fetch_urls else reject_url(source)
        name = source.removeprefix("file://")
        for spelling in _spellings(name, is_uri=name != source):
            path = os.path.join(self.root, os.path.expanduser(spelling))
            if (found := path_type(path)) == "file" or (found == "folder" and kind == "video" and spelling):
                return str(Path(path))
        looked_for = str(self.root / name)[:400]
        if kind == "video" and name.strip() and not name.lower().endswith(tuple(f".{s}" for s in VIDEO_SUFFIXES)):
            if by_id := self.within([f"{name}.{suffix}" for suffix in VIDEO_SUFFIXES], _VIDEO_FOLDERS):
                return by_id
            looked_for += f", also as .mp4 and the like, and in the folders {', '.join(_VIDEO_FOLDERS)}"
        raise RecordError(
            f"the {kind} {source[:200]!r} does not exist (looked for {looked_for}). Correct the "
            "record, or point --data.media_root at the folder that holds it."
        )


def image_options(source: Any) -> dict[str, Any]:
    """The keys that stand beside an image's source, such as qwen-vl-utils' ``max_pixels``."""
    if not isinstance(source, Mapping):
        return {}
    own = {key: value for key, value in source.items() if value is not None and key not in (*_IMAGE_KEYS, "type")}
    return image_options(next((source[key] for key in _IMAGE_KEYS if source.get(key)), None)) | own


def with_size_keys_only(sample: Sample) -> Sample:
    """An image's other keys, such as OpenAI's ``detail``, are named in a warning."""
    given = sample.image_options
    for key in {key for options in given.values() for key in options}.difference(_SIZE_KEYS):
        warn_once(f"An image's {key!r} has no effect. Beside 'image' it may have {', '.join(_SIZE_KEYS)}.")
    sizes = {index: {key: keys[key] for key in _SIZE_KEYS if key in keys} for index, keys in given.items()}
    return replace(sample, image_options=sizes)


def _spellings(name: str, is_uri: bool) -> Any:
    """The name as written, and then as Windows, a spreadsheet or macOS may have changed it."""
    yield name
    name = (unquote(name) if is_uri else name).strip().replace("\\", "/")
    yield from (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
