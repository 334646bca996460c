"""ms-swift's query and response, and its grounding."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from mmrl.utils.errors import RecordError

from ..media.download import local_copy
from ..media.load_image import image_size
from ..media.locate import MediaResolver
from .chat import Chat
from .fields import Fields, as_list

_SCALES = {"norm1": 1, "norm_1": 1, "norm1000": 1000, "norm_1000": 1000}


def swift_query(fields: Fields) -> None:
    """The earlier turns are pairs in ``history``, and ``response`` is the closing one."""
    name, query = fields.find("prompt")
    if name != "query" or not isinstance(query, str) or not query.strip():
        return
    history = as_list(fields.get("history"))
    history = history if all(isinstance(pair, list) and len(pair) == 2 for pair in history) else []
    response = fields.get("response") if "response" not in fields.columns.taken else None
    if isinstance(response, list) and all(isinstance(each, str) for each in response):
        response = response[0]  # as ms-swift takes it
    texts = [*(text for pair in history for text in pair), query, response]
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    if history or response is not None:
        fields.provide("prompt", name, turns, over_mapping=True)


def fill_objects(chat: Chat, objects: Mapping[str, Any], images: list[Any], media: MediaResolver) -> None:
    """Each placeholder takes the next name or box. A box that is left over is the answer."""
    left = {"<ref-object>": iter(as_list(objects.get("ref"))), "<bbox>": iter(_in_pixels(objects, images, media))}

    def fill(mark: re.Match[str]) -> str:
        if (value := next(left[mark[0]], None)) is None:
            raise RecordError(f"it has more {mark[0]} placeholders than 'objects' lists. Give one entry for each.")
        return value if isinstance(value, str) else json.dumps(value, default=str)

    for part in chat.parts("text"):
        part["text"] = re.sub("|".join(left), fill, part["text"])
    if isinstance(chat.reply.content, str):
        chat.reply.content = re.sub("|".join(left), fill, chat.reply.content)
    elif chat.reply.content is None and objects.get("ref") and (boxes := list(left["<bbox>"])):
        chat.reply.content = boxes[0] if len(boxes) == 1 else boxes


def _in_pixels(objects: Mapping[str, Any], images: list[Any], media: MediaResolver) -> list[Any]:
    """The boxes and points in the pixels of the image that ``image_id`` names for each, or else of the first."""
    boxes, kind = as_list(objects.get("bbox")), objects.get("bbox_type") or "real"
    if kind == "real" or not boxes:
        return boxes
    if not isinstance(kind, str) or kind not in _SCALES:
        raise RecordError(f"its bbox_type is {kind!r:.40}. Write real for pixels, or norm1 for a scale of 0 to 1.")
    owners, scaled = as_list(objects.get("image_id")), []
    size_of = cache(lambda owner: image_size(local_copy(media.image(images[owner]))))
    for index, box in enumerate(boxes):
        owner = owners[index] if index < len(owners) else 0
        if not isinstance(owner, int) or not 0 <= owner < len(images):
            raise RecordError(f"its boxes are in {kind}, but it has no image {owner!r:.20} to scale them to. Add it.")
        is_box = isinstance(box, list) and len(box) in (2, 4) and all(isinstance(each, int | float) for each in box)
        if not is_box or not all(abs(each) < 1.5 * _SCALES[kind] for each in box):
            raise RecordError(f"{box!r:.60} is no box or point in {kind}. Correct it, or its bbox_type.")
        pixels = [round(each * size_of(owner)[axis % 2] / _SCALES[kind], 2) for axis, each in enumerate(box)]
        scaled.append([int(each) if each == int(each) else each for each in pixels])
    return scaled
