"""Reads the calls in a turn: Hermes' JSON, and the XML that Qwen3.5 and GLM write between the same tags."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmrl.policy.conversation import Schema
from mmrl.records.episode import Call

_QWEN = re.compile(r"<function=([^>]*)>")
_QWEN_ARGUMENT = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GLM = re.compile(r"([\w.-]+)\s*(?=<arg_key>|\Z)")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_DEEPEST = 32
_FORM = 'Write a call as <tool_call>{"name": NAME, "arguments": {...}}</tool_call>.'


def calls_in(text: str, schemas: Mapping[str, Schema]) -> list[Call]:
    """Those after the reasoning, unless an answer stands beside them. One that cannot be read has its error."""
    reply = text.rpartition("</think>")[2]
    if "<answer>" in reply and "</answer>" in reply:
        return []
    return [_call(piece, schemas) for piece in reply.split("<tool_call>")[1:]]


def _call(piece: str, schemas: Mapping[str, Schema]) -> Call:
    body, closed, _ = piece.strip().partition("</tool_call>")
    if not closed:
        return Call("", error=f"The call is not closed. {_FORM}")
    for opening, argument in ((_QWEN, _QWEN_ARGUMENT), (_GLM, _GLM_ARGUMENT)):
        if name := opening.match(body):
            known = schemas.get(name[1], {}).get("function", {}).get("parameters", {}).get("properties", {})
            return _made(name[1], {key: _value(value, known.get(key, {})) for key, value in argument.findall(body)})
    try:
        call = json.loads(body, strict=False)
        arguments = call.get("arguments", {})
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, AttributeError, RecursionError):
        return Call("", error=f"The call is not a JSON object. {_FORM}")
    if not isinstance(call.get("name"), str) or not isinstance(arguments, dict):
        return Call("", error=f"The call lacks a name or its arguments. {_FORM}")
    return _made(call["name"], arguments)


def _made(name: str, arguments: dict[str, Any]) -> Call:
    try:
        return Call(name, _plain(arguments, _DEEPEST))
    except RecursionError:
        return Call(name, error=f"The arguments are nested over {_DEEPEST} deep.")


def _plain(value: Any, depth: int) -> Any:
    """What can be copied, pickled and logged as JSON, which has no NaN."""
    if depth < 0:
        raise RecursionError
    if isinstance(value, dict):
        return {key: _plain(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth - 1) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _value(text: str, schema: Mapping[str, Any]) -> Any:
    if schema.get("type") != "string":
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def as_number(value: Any) -> float | None:
    """An argument as a finite number, though it be written as text."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(value) if not isinstance(value, bool) and math.isfinite(float(value)) else None
    return None
