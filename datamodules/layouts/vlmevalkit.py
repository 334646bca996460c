"""VLMEvalKit's tables: a column for each option, a hint, and images in base64."""

import os
import re
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from mmrl.utils.errors import RecordError

from .fields import Fields, holds_value
from .shard import Shard

_LETTERS = re.compile(r"[A-Z](?:,? ?[A-Z])*")
_LONGEST_INDEX = 64


def vlmevalkit(fields: Fields, shard: Shard) -> None:
    """Its mark is ``index`` beside ``question``. Options in columns from A are read wherever the answer is a letter."""
    letters = list(takewhile(lambda each: each in fields.record and fields.is_spare(each), ascii_uppercase))
    is_kits = fields.has("index") and fields.find("prompt")[0] == "question"
    if letters[1:] and (is_kits or _LETTERS.fullmatch(str(fields.find("answer")[1]))):
        options = {letter: fields.record[letter] for letter in letters if holds_value(fields.record[letter])}
        if options:
            fields.provide("options", "A", options)
            fields.used.update(map(str.lower, letters))
    if not is_kits:
        return
    _images(fields, shard)
    if letters[1:] or shard.file.suffix == ".tsv":
        fields.fall_back("hint", "hint", fields.get("hint") if fields.is_spare("hint") else None)
        fields.fall_back("id", "index", fields.get("index"))
        fields.fall_back("images", "image_path", fields.get("image_path"))
        fields.used.add("image_path")  # beside `image`, it is where VLMEvalKit unpacks that
        _video(fields)


def _images(fields: Fields, shard: Shard) -> None:
    """A row that shares its image with another holds that row's index."""
    name, image = fields.find("images")
    if name != "image" or not isinstance(image, int | str) or not _is_index(image) or shard.media.within([str(image)]):
        return
    row = shard.row(str(image))
    shared = None if row is None else Fields(row, fields.columns).get("image")
    if shared is None or _is_index(shared):
        raise RecordError(
            f"its image {image!r} is neither a file nor the index of a row that holds an image. Correct it."
        )
    fields.provide("images", name, shared, over_mapping=True)


def _is_index(image: Any) -> bool:
    return isinstance(image, int) or (
        isinstance(image, str) and len(image) <= _LONGEST_INDEX and not re.search(r"[/\\]|\.[A-Za-z]\w+$", image)
    )


def _video(fields: Fields) -> None:
    """``video`` is an id, and the file is in ``video_path``, or between ``prefix`` and ``suffix``."""
    video, prefix, suffix = (fields.get(name) for name in ("video", "prefix", "suffix"))
    if (path := fields.get("video_path")) is not None:
        fields.provide("videos", "video_path", path)
    elif isinstance(video, str) and isinstance(prefix, str):
        fields.provide("videos", "video", os.path.join(prefix, f"{video}{suffix or ''}"))
    fields.used |= {"prefix", "suffix"} if video is not None else set()
