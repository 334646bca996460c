"""From a prompt, in any layout, to messages whose content is a list of parts."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmrl.records.sample import Message
from mmrl.utils.errors import RecordError

from ..limits import MAX_PROMPT_CHARACTERS
from ..warn_once import warn_once
from .fields import as_list, fold, holds_value

_KINDS = ("image", "video")
# One backslash makes a mark text. Two are LaTeX's line break.
_MARK = re.compile(r"((?<!\\)\\)?<(image|video)>")
_TYPES = ("image", "image_url", "video", "text")
_ROLES = {"human": "user", "gpt": "assistant", "tool_response": "tool", "observation": "tool"}
_REASONING = ("reasoning_content", "reasoning", "thinking")


def split_at_marks(text: str, kinds: tuple[str, ...] = _KINDS) -> list[dict[str, str]]:
    """Text with ``<image>`` and ``<video>`` marks, as parts. A mark of another kind stays text."""
    parts, pending, end = [], [], 0
    for mark in _MARK.finditer(text):
        pending.append(text[end : mark.start()])
        end = mark.end()
        if mark[1] or mark[2] not in kinds:
            pending.append(f"<{mark[2]}>")
        else:
            parts += [{"type": "text", "text": "".join(pending)}, {"type": mark[2]}]
            pending = []
    parts.append({"type": "text", "text": "".join([*pending, text[end:]])})
    return [part for part in parts if part.get("text") != ""]


def composed(text: str) -> str:
    """With each accent joined to its letter, as a model writes it. macOS may store the two apart."""
    return unicodedata.normalize("NFC", text)


def as_text(value: Any) -> str:
    """An answer or a reply as it was written, though it be a number or a list."""
    if isinstance(value, str):
        return composed(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, default=str, ensure_ascii=False)
    return getattr(value, "text", None) or str(value)


@dataclass
class Reply:
    """The assistant turns that close a chat.

    Attributes:
        content: What they hold, which may be a number or a box. In supervised data that is the answer.
        reasoning: The reasoning that they hold apart from their content.
    """

    content: Any = None
    reasoning: str = ""

    @property
    def text(self) -> str:
        """The whole reply, with its reasoning ahead of it as reasoning models write it."""
        text = as_text(self.content) if holds_value(self.content) else ""
        return f"<think>\n{composed(self.reasoning.strip())}\n</think>\n\n{text}" if self.reasoning else text


def is_chat(value: Any) -> bool:
    """Whether this is a list of messages."""
    return isinstance(value, list) and bool(value) and all(map(_keys, value))


def split_reply(prompt: Any) -> tuple[list[tuple[str, Any]], Reply]:
    """The role and content of each turn before the closing assistant turns, and the reply that those make."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_list(prompt)
    turns, reply = list(map(_turn, messages)), Reply()
    while turns and turns[-1][0] == "assistant":
        content, message = turns.pop()[1], messages[len(turns)]
        if isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in content):
            content = "".join(str(part.get("text") or "") for part in content)
        if isinstance(content, str) and isinstance(reply.content, str):
            content += reply.content  # ms-swift splits a reply in order to weigh its parts
        reply.content = content
        reasoning = next((message[key] for key in _REASONING if isinstance(message.get(key), str)), "")
        reply.reasoning = reasoning + reply.reasoning
    return turns, reply


@dataclass
class Chat:
    """A prompt taken apart.

    Attributes:
        messages: All up to the last one of the user's.
        reply: The assistant turns after it.
        media: The sources that content parts themselves hold, by kind, each with the part's other keys.
        marks: The kinds of media whose marks in a text stand for one.
    """

    messages: list[Message] = field(default_factory=list)
    reply: Reply = field(default_factory=Reply)
    media: dict[str, list[Any]] = field(default_factory=lambda: {"image": [], "video": []})
    marks: tuple[str, ...] = _KINDS

    @classmethod
    def read(cls, prompt: Any, marks: tuple[str, ...] = _KINDS) -> "Chat":
        turns, reply = split_reply(prompt)
        chat = cls(reply=reply, marks=marks)
        if not any(role == "user" for role, _ in turns):
            raise RecordError("the prompt has no message with the role 'user'. Add one.")
        for role, content in turns:
            # An earlier assistant turn may be a number or a box, as the last may.
            is_value = role == "assistant" and all(isinstance(each, int | float) for each in as_list(content))
            given = [str(content)] if is_value and content is not None else as_list(content)
            parts = [each for part in given for each in chat.parts_of(part)]
            chat.messages.append({"role": role, "content": parts or [{"type": "text", "text": ""}]})
        return chat

    def parts_of(self, part: Any) -> list[dict[str, str]]:
        """Text or a part, in any trainer's form, as parts. Its media are kept in ``media``."""
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        # A table gives every part the keys of all parts, and qwen-vl-utils lets a part go without its type.
        given = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
        kind = str(given.pop("type", None) or next((key for key in _TYPES if key in given), None)).removesuffix("_url")
        if kind == "text" and isinstance(part.get("text"), str):
            return split_at_marks(_checked(part["text"]), self.marks)
        if kind not in self.media:
            raise RecordError(
                f"a message holds {part!r:.80}. Its content must be text, or parts of type text, image or video."
            )
        keys = [key for key in (kind, f"{kind}_url", "path", "url") if key in given]
        options = {key: value for key, value in given.items() if key not in ("text", "index", *keys)}
        if keys:
            self.media[kind].append({**options, kind: given[keys[0]]})
        elif options:
            warn_once(
                f"{', '.join(map(str, options))} has no effect in a content part that does not hold its {kind}. "
                f"Put it beside the {kind} itself: {{{kind!r}: PATH, ...}}."
            )
        return [{"type": kind}]

    def parts(self, kind: str) -> Iterator[dict[str, str]]:
        return (part for message in self.messages for part in message["content"] if part["type"] == kind)

    def count(self, kind: str) -> int:
        return sum(1 for _ in self.parts(kind))

    def _last_asked(self) -> list[dict[str, str]]:
        return next(message for message in reversed(self.messages) if message["role"] == "user")["content"]

    def last_question(self) -> str:
        """The text of the user's last message."""
        return "".join(part.get("text", f"<{part['type']}>") for part in self._last_asked())

    def extend_question(self, text: str) -> None:
        self._insert(len(self._last_asked()), text)

    def precede_question(self, text: str) -> None:
        """After any media that open the message."""
        content = self._last_asked()
        self._insert(next((index for index, part in enumerate(content) if "text" in part), len(content)), text)

    def _insert(self, at: int, text: str) -> None:
        # Joined into one part, since some chat templates put a space or a line break between parts.
        content = self._last_asked()
        parts, content[:] = [*content[:at], *self.parts_of(text), *content[at:]], []
        for part in parts:
            if content and "text" in part and "text" in content[-1]:
                content[-1]["text"] += part["text"]
            else:
                content.append(part)

    def put_first(self, parts: list[dict[str, str]]) -> None:
        """Ahead of the first user text."""
        next(message for message in self.messages if message["role"] == "user")["content"][:0] = parts

    def place(self, counts: dict[str, int]) -> None:
        """Check the marks against the media. With no marks at all, put the media ahead of the first user text."""
        marks = {kind: self.count(kind) for kind in counts}
        if not any(marks.values()):
            self.put_first([{"type": kind} for kind, count in counts.items() for _ in range(count)])
            return
        for kind, count in counts.items():
            if marks[kind] != count:
                raise RecordError(
                    f"the prompt has {marks[kind]} <{kind}> mark(s), but the record lists {count} {kind}(s). "
                    "Give one mark for each, or none at all." + _as_text_fix(kind) * (count == 0)
                )


def _as_text_fix(kind: str) -> str:
    return f" To keep <{kind}> as text, put a backslash before it, or set --data.columns '{{{kind}s: null}}'."


def _keys(message: Any) -> tuple[str, str] | None:
    """Those of a message's role and content, if it is a message."""
    for role, content in (("role", "content"), ("from", "value")):
        if isinstance(message, Mapping) and isinstance(message.get(role), str) and {content, "tool_calls"} & {*message}:
            return role, content
    return None


def _turn(message: Any) -> tuple[str, Any]:
    if keys := _keys(message):
        role = fold(message[keys[0]])
        content, calls = message.get(keys[1]), as_list(message.get("tool_calls"))
        if role in ("tool_call", "function_call"):  # ms-swift's and ShareGPT's
            role, content, calls = "assistant", None, [content]
        if calls:
            text = "\n".join(f"<tool_call>\n{_call_text(call)}\n</tool_call>" for call in calls)
            parts = [*as_list(content), {"type": "text", "text": f"\n{text}"}]
            content = f"{content or ''}\n{text}".lstrip() if isinstance(content, str | None) else parts
        return _ROLES.get(role, role), content
    raise RecordError(
        f"the prompt holds {message!r:.80}. It must be text, or a list of messages such as "
        '{"role": "user", "content": "..."}.'
    )


def _call_text(call: Any) -> str:
    """In Hermes' JSON. A table gives each call the arguments of all calls, as nulls."""
    call = call.get("function") or call if isinstance(call, Mapping) else call
    if not isinstance(call, Mapping):
        return as_text(call)
    arguments = call.get("arguments") or {}
    given = (
        {key: each for key, each in arguments.items() if each is not None}
        if isinstance(arguments, Mapping)
        else arguments
    )
    return f'{{"name": {json.dumps(call.get("name"))}, "arguments": {as_text(given)}}}'


def _checked(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise RecordError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"the prompt holds half a character, {text[error.start]!a}. Take it out.") from None
    return composed(text)
