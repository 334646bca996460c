"""From what a tool or an environment returns, in any trainer's form, to a chat's parts and their media."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL.Image import Image

from mmrl.environments.base import Observation
from mmrl.policy.conversation import text_part
from mmrl.records.clip import Clip
from mmrl.records.prompt import Readers

_RESPONSE_KEYS = ("image", "video", "text", "observation")
_LONGEST_TOKEN = 256


@dataclass
class Content:
    """Gathers the media of some messages, in order. Text far over ``tokens`` is cut short, and is still over it."""

    readers: Readers
    tokens: int
    images: list[Image] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)

    def parts(self, content: Any) -> list[dict[str, str]]:
        """A list that has media or parts in it is read item by item. Anything else becomes its text, as in TRL."""
        listed = isinstance(content, list | tuple) and any(map(_is_part, content))
        return [self._part(each) for each in (content if listed else [content])]

    def _part(self, item: Any) -> dict[str, str]:
        kind = item["type"] if _is_part(item) and isinstance(item, Mapping) else None
        item, readers = item[kind] if kind else item, self.readers
        if kind == "image" or isinstance(item, Image):
            self.images.append(readers.shown(readers.image(item) if readers.image else item.convert("RGB")))
            return {"type": "image"}
        if kind == "video" or isinstance(item, Clip):
            self.clips.append(readers.shown(item if isinstance(item, Clip) else readers.clip(item)))
            return {"type": "video"}
        return text_part(str(item)[: (self.tokens + 1) * _LONGEST_TOKEN])


def _is_part(item: Any) -> bool:
    if isinstance(item, Mapping):
        return item.get("type") in ("text", "image", "video") and item["type"] in item
    return isinstance(item, Image | Clip)


def as_observation(result: Any) -> Observation:
    """A tool's result. It may be verl's ``ToolResponse`` or its dict, alone or with a reward, or AgentFly's dict."""
    if isinstance(result, Observation):
        return result
    reward = 0.0
    if isinstance(result, tuple) and len(result) in (2, 3) and _has_reward(*result):
        result, reward = result[0], float(result[1] or 0)
    if fields := _response(result):
        media = [{"type": kind, kind: each} for kind in ("image", "video") for each in _listed(fields.get(kind))]
        result = [*media, text_part(str(fields.get("text") or fields.get("observation") or ""))]
    return Observation(result, reward)


def _has_reward(first: Any, second: Any, metrics: Any = None) -> bool:
    is_reward = isinstance(second, float) or (isinstance(metrics, Mapping) and isinstance(second, int | None))
    return is_reward and (isinstance(first, str) or bool(_response(first)))


def _response(result: Any) -> Mapping[str, Any]:
    if isinstance(result, Mapping):
        return result if result.keys() <= set(_RESPONSE_KEYS) else {}
    is_response = all(hasattr(result, key) for key in _RESPONSE_KEYS[:3])
    return {key: getattr(result, key) for key in _RESPONSE_KEYS[:3]} if is_response else {}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
