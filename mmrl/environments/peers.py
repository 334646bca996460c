"""TRL's environments, verl's tools and DeepEyes' environments, each taken by its methods alone."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from PIL.Image import Image

from mmrl.environments.base import Chat, Environment, Markup, Observation, Tool
from mmrl.environments.content import as_observation
from mmrl.environments.jobs import awaited
from mmrl.environments.media import Media
from mmrl.environments.tools import FunctionTool, ToolCalling
from mmrl.records.sample import Message, Sample
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.utils.errors import ConfigError, MMRLError, brief


def methods_of(instance: Any) -> list[Tool]:
    """The tools of one of TRL's environments."""
    methods = inspect.getmembers(instance, inspect.ismethod)
    return [FunctionTool(each) for name, each in methods if name not in ("reset", "get_reward") and name[0] != "_"]


class TRLEnvironment(ToolCalling):
    """An object whose public methods are tools."""

    def __init__(self, instance: Any, tools: Sequence[Tool]) -> None:
        super().__init__(tools)
        self.instance = instance

    def reset(self, media: Media) -> Any:
        super().reset(media)
        record = deepcopy({"prompt": media.sample.messages} | media.sample.columns)
        if images := _images(media):  # the record's column may have had either name
            named = inspect.signature(self.instance.reset).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in named.values())
            record |= {
                key: each for key, each in (("image", images[0]), ("images", images)) if takes_any or key in named
            }
        return self.instance.reset(**record)

    def _reward(self) -> float | None:
        return self.instance.get_reward() if hasattr(self.instance, "get_reward") else None


class VerlTool(Tool):
    """A ``BaseTool``. Each call has an instance of its own, as in verl's agent loop."""

    def __init__(self, tool: Any) -> None:
        self.tool = tool
        schema = tool.tool_schema
        self.schema = schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)

    def __call__(self, arguments: dict[str, Any], media: Media) -> Observation:
        own = (media.sample.columns.get("extra_info") or {}).get("tools_kwargs") or {}
        created = awaited(self.tool.create(create_kwargs=(own.get(self.name) or {}).get("create_kwargs") or {}))
        instance = created[0] if isinstance(created, tuple) else created
        agent = SimpleNamespace(
            messages=_chat(media.sample), image_data=_images(media), tools_kwargs=own, extra_fields={}
        )
        try:
            response, reward, _ = awaited(self.tool.execute(instance, arguments, agent_data=agent))
        finally:
            awaited(self.tool.release(instance))
        return Observation(as_observation(response).content, float(reward or 0))


def verl_tools(path: str) -> list[Tool]:
    """Those that one of verl's tool config files lists."""
    try:
        entries = yaml.safe_load(Path(path).expanduser().read_bytes())["tools"]
        return [
            VerlTool(_made(each["class_name"], each.get("config") or {}, each.get("tool_schema"))) for each in entries
        ]
    except MMRLError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Cannot make the tools of {path} ({brief(error)}). Under `tools`, it must list each one's class_name, "
            "config and tool_schema, as verl's tool_config_path does."
        ) from error


def _made(class_name: str, config: dict[str, Any], schema: Any) -> Any:
    name = class_name if ":" in class_name else ":".join(class_name.rsplit(".", 1))
    cls: Any = UserFunction(name, "tool", "its tool config").load()[0]
    models = (getattr(sys.modules[each.__module__], "OpenAIFunctionToolSchema", None) for each in cls.__mro__)
    model = next(filter(None, models), None)
    return cls(config=config, tool_schema=model.model_validate(schema) if model and schema else schema)


class DeepEyesEnvironment(Environment):
    """An object that reads each turn itself, and writes the chat's markup."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def reset(self, media: Media) -> None:
        self.active = bool(media.sample.columns.get("env_name", True))  # it is empty in their records without tools
        if self.active:
            images = _images(media)
            resized = [each.resize(media.resized_size(index) or each.size) for index, each in enumerate(images)]
            data = {"multi_modal_data": {"image": resized}, "origin_multi_modal_data": {"image": images}}
            awaited(self.instance.reset(raw_prompt=_chat(media.sample), **data))

    def step(self, text: str) -> Observation | None:
        if not self.active:
            return None
        found, reward, done, _ = awaited(self.instance.execute(text))
        found = {"prompt" if isinstance(found, str) else "chat": found} if not isinstance(found, Mapping) else found
        images = list((found.get("multi_modal_data") or {}).get("image") or [])
        if found.get("prompt"):
            return Markup([found["prompt"], *images], float(reward), bool(done))
        chat = [{**each, "content": _with_images(each["content"], images)} for each in found.get("chat") or []]
        return Chat(chat, float(reward), bool(done) or not chat)


def _with_images(text: str, images: list[Image]) -> list[Any]:
    first, *rest = ({"type": "text", "text": each} for each in text.split("<image>"))
    return [first, *(item for part in rest for item in (images.pop(0), part))]


def _images(media: Media) -> list[Image]:
    return [media.image(index).copy() for index in range(len(media.sample.images))]


def _chat(sample: Sample) -> list[Message]:
    """With ``<image>`` marks, as these trainers hold it."""
    return [
        {**each, "content": "".join(part.get("text", f"<{part['type']}>") for part in each["content"])}
        for each in sample.messages
    ]
