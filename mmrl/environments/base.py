"""The interfaces of an environment and of a tool."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from mmrl.environments.media import Media
from mmrl.policy.conversation import Schema
from mmrl.records.episode import Call
from mmrl.utils.arguments import KeepsArguments


@dataclass
class Observation:
    """What the model is shown after a turn.

    Attributes:
        content: Text, a PIL image, a ``Clip``, or a list of those or of content parts.
        reward: The turn's. It is logged, and learnt from if ``StepReward`` is among the rewards.
        done: Whether the episode ends here. Then the content is not shown.
        state: A name for the environment's state. GiGPO compares turns from one state. Default: the content.
        region: What a crop or a clip shows: a box in the original image's pixels, or a start and an end in seconds.
    """

    content: Any = ""
    reward: float = 0.0
    done: bool = False
    state: str | None = None
    region: tuple[float, ...] | None = None

    def messages(self) -> list[dict[str, Any]]:
        """The chat's next messages, each with a ``content`` like this one's."""
        return [{"role": "user", "content": self.content}]


@dataclass
class Chat(Observation):
    """Its content is a list of whole messages, such as the results of some calls."""

    calls: list[Call] = field(default_factory=list)

    def messages(self) -> list[dict[str, Any]]:
        return self.content


class Markup(Observation):
    """Its content is text with the chat's markup in it, and then an image for each ``<image>`` of that."""


class Environment(KeepsArguments, ABC):
    """Answers each of the model's turns. Each episode has one of its own, which runs in a thread.

    Its methods may be async. If one raises or runs out of time, the episode ends with no reward, and leaves its group.
    """

    def reset(self, media: Media) -> Any:
        """Start an episode on ``media.sample``. It may return content, which extends the prompt's last message."""

    @abstractmethod
    def step(self, text: str) -> Observation | None:
        """What follows this turn. None ends the episode."""

    def close(self) -> None:
        """The episode is over, in whatever way."""

    def _last_step(self, text: str) -> Observation | None:
        """For the last turn that is allowed, whose observation is never shown."""
        return self.step(text)

    def _reward(self) -> float | None:
        """For the whole episode."""
        return None


class ToolError(Exception):
    """The call was wrong. The model is shown the message."""


class Tool(KeepsArguments, ABC):
    """A tool that needs the record or its media. Any other can be a plain function. All episodes share it.

    Attributes:
        schema: As ``transformers.utils.get_json_schema`` gives one.
    """

    schema: Schema

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    @abstractmethod
    def __call__(self, arguments: dict[str, Any], media: Media) -> Any:
        """The content to show, or an ``Observation``. The model wrote the arguments, so they may hold anything."""


def schema_of(
    name: str, description: str, parameters: dict[str, dict[str, Any]], optional: str | None = None
) -> Schema:
    required = [each for each in parameters if each != optional]
    described = {"type": "object", "properties": parameters, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": described}}
