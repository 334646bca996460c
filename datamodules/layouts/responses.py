"""The replies that a record holds, for supervised and preference training."""

import os
from collections.abc import Mapping
from typing import Any

from mmrl.records.sample import Response
from mmrl.utils.errors import RecordError

from ..warn_once import warn_once
from .chat import Reply, is_chat, split_reply
from .fields import Fields


def implicit_prompt(fields: Fields) -> None:
    """TRL's preference pairs may hold their prompt at the start of both sides."""
    (name, chosen), rejected = fields.find("response"), fields.find("rejected")[1]
    if name is None or rejected is None or "prompt" in fields.columns.mapping:
        return
    prompt = fields.find("prompt")[1]
    if is_chat(chosen):
        before = split_reply(chosen)[0]
        # Beside a whole chat, a `prompt` that is text holds only its first question.
        if before and (prompt is None or (isinstance(prompt, str) and len(before) > 1)):
            fields.provide("prompt", name, [{"role": role, "content": content} for role, content in before])
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (texts, not paths)
        end = max(shared.rfind(" "), shared.rfind("\n"))
        end = len(shared) if end < 0 and not shared.isascii() else max(end, 0)  # some scripts have no spaces
        fields.provide("prompt", name, shared[:end])
        for role, side in (("response", chosen), ("rejected", rejected)):
            fields.provide(role, role, side[end:].lstrip(), over_mapping=True)


def begun_reply(fields: Fields, closing: Reply, goes_on: bool) -> str:
    """The closing assistant turn, if it is the start of the reply and not the whole of it.

    Args:
        fields: The record.
        closing: The assistant turn that closes its prompt.
        goes_on: Whether the user has asked for such turns to be continued.
    """
    name, text = fields.find("prompt")[0], closing.text
    if not text.strip() or name == "query":
        return ""
    is_open = any(text.rfind(f"<{tag}>") > text.rfind(f"</{tag}>") for tag in ("think", "answer"))
    has_rest = fields.find("answer")[0] is not None or fields.find("response")[0] is not None
    if goes_on:  # a turn that is the record's only reference must stay out of the prompt
        return text if is_open or has_rest or name == "prompt" else ""
    if not ((is_open and (has_rest or text.rstrip().endswith(">"))) or (name == "prompt" and has_rest)):
        return ""
    warn_once(
        "A prompt ends with an assistant turn that begins the reply, and the model is not given that turn. "
        "To have it go on from there, set --data.continue_final_message true."
    )
    return text


def read_responses(fields: Fields, closing: Reply, begun: str = "") -> list[Response]:
    """The response that a field holds, or else the prompt's closing turn, and the other side if it is one of a pair.

    Args:
        fields: The record.
        closing: The assistant turn that closes its prompt.
        begun: The start of the reply, if the prompt holds that and the response holds the rest.
    """
    name, given = fields.find("response")
    is_closing = closing.text and name != "chosen" and "response" not in fields.columns.mapping
    if begun and given is None:
        begun = ""  # there is no rest, so the turn is all that could be learnt
    texts = [closing.text] if is_closing and not begun else _texts(given)
    rejected = _texts(fields.find("rejected")[1]) if texts and _same_prompt(fields, given) else []
    score: float | None = 1.0 if rejected else None
    if not rejected and isinstance(label := fields.get("label"), bool) and "label" not in fields.columns.taken:
        score = float(label)  # unpaired preferences, as for KTO
    return [Response(begun + text, score) for text in texts] + [Response(begun + text, 0.0) for text in rejected]


def _texts(value: Any) -> list[str]:
    """A response is text, a number or a box, a message, a chat that ends with it, or a list of several texts."""
    if isinstance(value, Mapping) and is_chat([value]):
        value = [value]
    if is_chat(value):
        replies = [split_reply(value)[1]]
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        replies = list(map(Reply, value))
    else:
        replies = [Reply(value)]
    return [reply.text for reply in replies if reply.text.strip()]


def _same_prompt(fields: Fields, chosen: Any) -> bool:
    """A sample has one prompt, so sides that differ in their media or their earlier turns are not a pair."""
    for role in ("images", "videos"):
        if (other := fields.get(f"rejected_{role}")) is not None and other != fields.find(role)[1]:
            return False
    rejected = fields.find("rejected")[1]
    if not (is_chat(rejected) and (before := split_reply(rejected)[0])):
        return True
    prompt = fields.find("prompt")
    if is_chat(chosen) and (others := split_reply(chosen)[0]):
        if others != before and not fields.has("prompt"):
            raise RecordError("its two sides differ before their last assistant turn. Give both the same prompt.")
        return others == before
    return not is_chat(prompt[1]) or split_reply(prompt[1])[0] == before
