"""Names each field that looks like part of a prompt, and that the model would not get."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from PIL.Image import Image

from mmrl.records.options import listed_options
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError

from ..media.locate import BASE64_IMAGE
from ..warn_once import warn_once
from .fields import Fields, as_list, fold, holds_value
from .options import read_options
from .sources import VIDEO_FILE

_IMAGE_FILE = re.compile(r"[^\n]*\.(png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
_AUDIO_FILE = re.compile(r"[^\n]*\.(wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
_MEDIA_FIELD = re.compile(r"(image|img|video|audio)s?(?:_?(?:paths?|files?|urls?|(\d+)))?")
_HOLDS = r"s?(?:_?(?:id|uid|name|path|file|filename|dir|url|uri|link|base64|b64|bytes|data|list|\d+)s?)?"
_NAMES = {
    "options": r"(?:(?:answer|question|all|mc|mcq|multi(?:ple)?_?choice)_?)?"
    r"(?:option|opt|choice|candidate|alternative|distractor)s?(?:_?(?:list|texts?|[a-j]|\d+))?"
    r"|(?:possible|candidate|wrong|incorrect)_answers|op[a-e]|a[0-4]",
    "hint": r"(?:\w+_)?(?:hint|clue)s?(?:_?(?:text|\d+))?|context|passage",
    "system": r"sys(?:tem)?(?:_?(?:prompt|message|msg|instruction|text|content)s?)?|instructions?",
    "images": rf"(?:(?:input|question|query|decoded)_)?(?:image|img|picture|pic|photo|figure|screenshot){_HOLDS}",
    "videos": rf"(?:(?:input|question|query)_)?(?:video|vid|clip|frame){_HOLDS}",
}
_KINDS = {"options": "options", "hint": "a hint", "system": "a system prompt", "images": "media", "videos": "media"}
_READ_ELSEWHERE = ("prompt", "answer", "response", "rejected", "id", "images", "videos")


def name_unused(fields: Fields, sample: Sample) -> None:
    """Reject a record that would train without its media, and warn once of any other such field."""
    mapping, roles = fields.columns.mapping, fields.columns.fields
    read = {*fields.used, *fields.media_columns, *fields.columns.taken}
    read.update(name for role in _READ_ELSEWHERE for name in roles[role])
    spare = [(name, value) for name, value in fields.record.items() if fold(name) not in read and holds_value(value)]
    for name, value in spare:
        _reject_unread_media(fields, name, as_list(value)[0], bool(sample.images), bool(sample.videos))
    for name, value, is_inner in _with_inner(spare):
        role = _role_by_name(name.rpartition(".")[2]) or _role_by_value(as_list(value)[0])
        if name == "A" and "B" in fields.record:
            role = "options"
        if role is None or role in mapping or fold(name) in read or isinstance(value, bool):
            continue
        if not (
            _is_note(name, value, role, sample, is_inner)
            if role in ("images", "videos")
            else _is_shown(value, role, sample)
        ):
            is_one = role == "options" and not isinstance(value, list | Mapping) and not read_options(value)[0]
            fix = (
                "list all the options in one field, 'options'" if is_one else f"set --data.columns '{{{role}: {name}}}'"
            )
            warn_once(
                f"The field {name!r} looks like {_KINDS[role]}, but is not used: the model does not see it. To use it, "
                f"{fix}. To leave it out without this warning, map {role} to the column that you want, or to null."
            )


def _with_inner(spare: list[tuple[Any, Any]]) -> Iterator[tuple[str, Any, bool]]:
    """The fields, and those one level down, as in verl's ``extra_info``."""
    for name, value in spare:
        yield str(name), value, False
        if isinstance(value, Mapping) and not _role_by_name(str(name)) and not _role_by_value(value):
            yield from ((f"{name}.{key}", inner, True) for key, inner in value.items() if holds_value(inner))


@lru_cache(4096)
def _role_by_name(name: str) -> str | None:
    folded = fold(name).replace("-", "_")
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, folded)), None)


def _role_by_value(value: Any) -> str | None:
    path = _path(value)
    if VIDEO_FILE.fullmatch(path) or _AUDIO_FILE.fullmatch(path):
        return "videos"
    is_coded = isinstance(value, str) and BASE64_IMAGE.match(value[:100])
    return (
        "images" if is_coded or isinstance(value, Image) or _is_embedded(value) or _IMAGE_FILE.fullmatch(path) else None
    )


def _path(value: Any) -> str:
    path = value.get("path") if isinstance(value, Mapping) else value
    return path if isinstance(path, str) and len(path) < 4096 else ""


def _is_embedded(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(("data:image/", "data:video/"))
    return isinstance(value, bytes) or (isinstance(value, Mapping) and value.get("bytes") is not None)


def _is_note(name: str, value: Any, role: str, sample: Sample, is_inner: bool) -> bool:
    """Whether it only says where the media that are read came from, or counts something."""
    first, is_id = as_list(value)[0], fold(name).endswith(("id", "ids", "name", "names"))
    if isinstance(first, int | float) and not is_id:
        return True
    if not (sample.images or sample.videos):
        return False
    sources = [each.get("video") if isinstance(each, Mapping) else each for each in (*sample.images, *sample.videos)]
    names = {os.path.basename(each) for each in sources if isinstance(each, str)}
    is_link = _path(first).startswith("http")
    return is_inner or is_id or is_link or os.path.basename(_path(first)) in names


def _is_shown(value: Any, role: str, sample: Sample) -> bool:
    """Whether the prompt holds its text anyway."""
    prompt = " ".join(" ".join(p.get("text", "") for m in sample.messages for p in m["content"]).split())
    if role != "options":
        texts = [each for each in as_list(value) if not isinstance(each, int | float)]
    elif sample.options or listed_options(sample.question):
        texts = list(read_options(value)[0].values()) or as_list(value)
    else:
        return False
    return all(" ".join(str(text).split()) in prompt for text in texts)


def _reject_unread_media(fields: Fields, spelling: Any, first: Any, has_images: bool, has_videos: bool) -> None:
    """Training on the text alone would raise no error, and learn nothing of the image."""
    if isinstance(first, int | float):
        return
    name, path = fold(spelling), _path(first)
    named = _MEDIA_FIELD.fullmatch(name)
    is_video = bool(VIDEO_FILE.fullmatch(path) or (named and named[1] == "video"))
    role = "videos" if is_video else "images"
    if named and named[1] == "audio":
        if name in ("audio", "audios") or not (has_images or has_videos):
            raise RecordError(f"its field {spelling!r} holds media that would not be read. Remove it.")
    elif role in fields.columns.mapping:
        return
    elif has_images or has_videos:
        # Beside media that are read, a file name in another field is most often a note of where they came from.
        if named and (named[2] or not (has_videos if is_video else has_images)) and not path.startswith("http"):
            raise _unread(spelling, role)
    elif named or is_video or _is_embedded(first) or _IMAGE_FILE.fullmatch(path):
        if name == "path" and (kind := fields.get("data_type")) is not None:
            raise RecordError(f"its data_type is {kind!r:.80}, so its 'path' would not be read. Write image or video.")
        raise _unread(spelling, role)


def _unread(name: str, role: str) -> RecordError:
    return RecordError(
        f"its field {name!r} holds media that would not be read. List them under {role!r}, or map the column with "
        f"--data.columns '{{{role}: {name}}}'. If the model is not meant to see them, use '{{{role}: null}}'."
    )
