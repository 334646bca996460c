"""Which images and videos a record has."""

import re
from collections.abc import Mapping
from typing import Any

from mmrl.utils.errors import RecordError

from ..media.locate import VIDEO_SUFFIXES, MediaResolver
from .chat import Chat
from .fields import Fields, as_list, as_number, fold

VIDEO_FILE = re.compile(rf"[^\n]*\.({'|'.join(VIDEO_SUFFIXES)})", re.IGNORECASE)


def media_sources(fields: Fields, chat: Chat, media: MediaResolver) -> tuple[list[Any], list[Any], set[str]]:
    """The images, the videos, and the fields that they came from."""
    found = {"image": fields.find("images"), "video": fields.find("videos")}
    kind = fold(fields.get("data_type"))  # Video-R1 has one field for both
    if kind in found and found[kind][0] is None and f"{kind}s" not in fields.columns.mapping:
        if fields.get("path") is None and not chat.media[kind]:
            raise RecordError(f"its data_type is {kind}, but it has no 'path'. Add one.")
        found[kind] = ("path", fields.get("path"))
    name, videos = found["video"]
    if name not in (None, "videos") and isinstance(videos, list) and not all(map(_is_video, videos)):
        found["video"] = (name, [videos])  # one video, as a list of frames
    sources = {}
    for kind, (name, value) in found.items():
        if value is not None and chat.media[kind]:
            raise RecordError(f"it has {kind}s both in {name!r} and inside its messages. Keep one of the two.")
        sources[kind] = as_list(value) or chat.media[kind]
    timing = {"start": "video_start", "end": "video_end", "frame_rate": "frame_rate"}
    settings = {name: as_number(fields.find(role)[1]) for name, role in timing.items()} if sources["video"] else {}
    return (
        sources["image"],
        [media.video(source, settings) for source in sources["video"]],
        {name.partition(".")[0] for name, _ in found.values() if name},
    )


def _is_video(source: Any) -> bool:
    """Whether this is a whole video, and not one frame."""
    if isinstance(source, Mapping):
        return source.get("video") is not None or _is_video(source.get("path"))
    return isinstance(source, list) or (
        isinstance(source, str) and bool(VIDEO_FILE.fullmatch(source.partition("?")[0]))
    )
