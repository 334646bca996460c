"""ms-swift's query and response, and its grounding."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mmrl.utils.errors import RecordError

from .chat import Chat
from .fields import Fields, as_list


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


def fill_objects(chat: Chat, objects: Mapping[str, Any]) -> None:
    """Each placeholder takes the next name or box. A box that is left over is the answer."""
    left = {"<ref-object>": iter(as_list(objects.get("ref"))), "<bbox>": iter(as_list(objects.get("bbox")))}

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
