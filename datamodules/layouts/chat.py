"""From a prompt, in any layout, to messages whose content is a list of parts."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmrl.records.sample import Message
from mmrl.utils.errors import RecordError

from ..limits import MAX_PROMPT_CHARACTERS
from ..warn_once import warn_once
from .fields import as_list, fold

_MARK = re.compile(r"<(image|video)>")
_TYPES = ("image", "image_url", "video", "text")
_ROLES = {"human": "user", "gpt": "assistant"}


def split_at_marks(text: str) -> list[dict[str, str]]:
    """Text with ``<image>`` and ``<video>`` marks, as parts."""
    pieces = enumerate(_MARK.split(text))
    return [{"type": piece} if index % 2 else {"type": "text", "text": piece} for index, piece in pieces if piece]


def composed(text: str) -> str:
    """With each accent joined to its letter, as a model writes it. macOS may store the two apart."""
    return unicodedata.normalize("NFC", text)


@dataclass
class Chat:
    """A prompt taken apart.

    Attributes:
        messages: All up to the last one of the user's.
        reply: What a closing assistant turn held. In supervised data that is the answer.
        media: The sources that content parts themselves hold, by kind, each with the part's other keys.
    """

    messages: list[Message] = field(default_factory=list)
    reply: Any = None
    media: dict[str, list[Any]] = field(default_factory=lambda: {"image": [], "video": []})

    @classmethod
    def read(cls, prompt: Any) -> "Chat":
        turns: list[tuple[str, Any]]
        turns = [("user", prompt)] if isinstance(prompt, str) else [_turn(each) for each in as_list(prompt)]
        chat = cls()
        while turns and turns[-1][0] == "assistant":
            reply = turns.pop()[1]
            is_parts = isinstance(reply, list) and all(
                isinstance(p, Mapping) and p.get("type") == "text" for p in reply
            )
            chat.reply = "".join(str(part.get("text") or "") for part in reply) if is_parts else reply
        if not any(role == "user" for role, _ in turns):
            raise RecordError("the prompt has no message with the role 'user'. Add one.")
        for role, content in turns:
            # An earlier assistant turn may be a number or a box, as the last may.
            is_value = role == "assistant" and all(isinstance(each, int | float) for each in as_list(content))
            given = [str(content)] if is_value and content is not None else as_list(content)
            parts = [each for part in given for each in chat._parts(part)]
            chat.messages.append({"role": role, "content": parts or [{"type": "text", "text": ""}]})
        return chat

    def _parts(self, part: Any) -> list[dict[str, str]]:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        # A table gives every part the keys of all parts, and qwen-vl-utils lets a part go without its type.
        given = {key: value for key, value in part.items() if value is not None} if isinstance(part, Mapping) else {}
        kind = str(given.pop("type", None) or next((key for key in _TYPES if key in given), None)).removesuffix("_url")
        if kind == "text" and isinstance(part.get("text"), str):
            return split_at_marks(_checked(part["text"]))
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

    def place(self, counts: dict[str, int]) -> None:
        """Check the marks against the media. With no marks at all, put the media ahead of the first user text."""
        marks = {kind: self.count(kind) for kind in counts}
        if not any(marks.values()):
            first = next(message for message in self.messages if message["role"] == "user")
            first["content"][:0] = [{"type": kind} for kind, count in counts.items() for _ in range(count)]
            return
        for kind, count in counts.items():
            if marks[kind] != count:
                raise RecordError(
                    f"the prompt has {marks[kind]} <{kind}> mark(s), but the record lists {count} {kind}(s). "
                    "Give one mark for each, or none at all."
                )


def _turn(message: Any) -> tuple[str, Any]:
    if isinstance(message, Mapping):
        for role, content in (("role", "content"), ("from", "value")):
            if isinstance(message.get(role), str) and content in message:
                return _ROLES.get(fold(message[role]), fold(message[role])), message[content]
    raise RecordError(
        f"the prompt holds {message!r:.80}. It must be text, or a list of messages such as "
        '{"role": "user", "content": "..."}.'
    )


def _checked(text: str) -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise RecordError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(f"the prompt holds half a character, {text[error.start]!a}. Take it out.") from None
    return composed(text)
