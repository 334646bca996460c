"""MMMU, whose images have a column each and are marked by their numbers."""

import re
from typing import Any

from mmrl.utils.errors import RecordError

from .chat import Chat
from .fields import Fields
from .references import listed_answers
from .shard import Shard

_COLUMN = re.compile(r"image_(\d{1,3})")
_MARK = re.compile(r"<image (\d{1,3})>")
_LOOSE_MARK = re.compile(r"<image[ _]?(\d{1,3})>")
_ID = re.compile(r"(?:dev|validation|test)_(.+)_\d+")


def mmmu(fields: Fields, shard: Shard) -> None:
    """The subject is in the id. The test split's hidden answers are written as a question mark."""
    if not fields.has("image_1") or not fields.lacks("images"):
        return
    if images := _numbered(fields):
        fields.provide("images", "image_1", list(images.values()))
    fields.media_columns.update(filter(_COLUMN.fullmatch, fields.spellings))
    if subject := _ID.fullmatch(str(fields.get("id"))):
        fields.added["subject"] = subject[1]
    name, answer = fields.find("answer")
    if name is not None:
        fields.provide("answer", name, None if answer == "?" else listed_answers(answer))


def _numbered(fields: Fields) -> dict[int, Any]:
    columns = sorted((int(found[1]), name) for name in fields.spellings if (found := _COLUMN.fullmatch(name)))
    return {n: value for n, name in columns if fields.is_spare(name) and (value := fields.get(name)) is not None}


def place_numbered(chat: Chat, images: list[Any], fields: Fields) -> list[Any]:
    """Turn each ``<image 2>`` into an image part, and give the images in the order of the parts.

    An image is shown wherever it is named. One that is never named goes first, unless it belongs to the explanation.
    """
    has_columns = "image_1" in fields.media_columns
    mark = _LOOSE_MARK if has_columns else _MARK
    named = [int(number) for part in chat.parts("text") for number in mark.findall(part["text"])]
    if not named or chat.count("image") or "image" not in chat.marks or (chat.count("video") and not images):
        return images
    by_number = _numbered(fields) if has_columns else dict(enumerate(images, 1))
    if missing := [number for number in named if number not in by_number]:
        raise RecordError(
            f"the prompt names <image {missing[0]}>, but the record has no such image. Add it, or if the mark is only "
            "text, set --data.columns '{images: null}'."
        )
    for message in chat.messages:
        message["content"] = [each for part in message["content"] for each in _split(part, mark)]
    explained = set(map(int, mark.findall(str(fields.get("explanation")))))
    ahead = [number for number in by_number if number not in named and number not in explained]
    chat.put_first([{"type": "image"} for _ in ahead])
    return [by_number[number] for number in (*ahead, *named)]


def _split(part: dict[str, str], mark: re.Pattern[str]) -> list[dict[str, str]]:
    if not part.get("text"):
        return [part]
    pieces = enumerate(mark.split(part["text"]))
    return [{"type": "image"} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]
