"""What happened in a completion of several turns. Reward subprocesses import this, so it imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

from mmrl.records.sample import Message

End = Literal["answered", "turns", "tokens", "media", "fault"]


@dataclass
class Call:
    """One call of a tool.

    Attributes:
        name: The tool's. Empty if the call could not be read.
        arguments: As the model gave them.
        error: What the model was told, if the call failed.
        region: What a built-in tool showed: a box in the original image's pixels, or a start and an end in seconds.
        turn: The turn that made it, counted from 0.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    region: tuple[float, ...] | None = None
    turn: int = 0


@dataclass
class Episode:
    """The turns of one completion, and what the environment made of them.

    Attributes:
        turns: The text of each of the model's turns.
        messages: Those turns and the observations between them, as a chat. Media are parts without their pixels.
        calls: The tools that were called.
        step_rewards: What the environment paid for each turn.
        media: How many images and videos came back.
        end: ``answered``, the limit that it reached, or a ``fault`` of the environment.
        transcript: All that followed the prompt, with special tokens, as verl's rewards read it.
        last_turn_start: The index of the last turn's first token, among the completion's.
        reward: The environment's own for the whole episode, from TRL's ``get_reward``.
        environment: The object that TRL's ``environment_factory`` made. It stays in its process.
    """

    turns: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    step_rewards: list[float] = field(default_factory=list)
    media: int = 0
    end: End = "answered"
    transcript: str = ""
    last_turn_start: int = 0
    reward: float | None = None
    environment: Any = field(default=None, repr=False, compare=False)

    def plain(self) -> dict[str, Any]:
        """What a run's logs hold of it."""
        calls = [vars(call) for call in self.calls]
        return {"messages": self.messages, "calls": calls, "step_rewards": self.step_rewards, "end": self.end}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}
