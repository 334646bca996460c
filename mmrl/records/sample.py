"""One problem, as a dataset states it. Nothing here knows of a model."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass
class Response:
    """A reply that a dataset holds: a demonstration, or one side of a preference pair.

    Attributes:
        text: The assistant's whole turn, reasoning included.
        score: Higher is preferred: 1 for the chosen side of a pair and 0 for the rejected. None for a demonstration.
    """

    text: str
    score: float | None = None


@dataclass
class Sample:
    """A prompt with its media and its reference answer.

    Attributes:
        messages: The chat. Each ``content`` is a list of parts: ``{"type": "text", "text": ...}``,
            ``{"type": "image"}`` or ``{"type": "video"}``. If the last is the assistant's, the model goes on from it.
        images: One source for each image part, in order: a path, bytes or a PIL image.
        videos: One source for each video part, in order.
        answer: The reference answer. It never reaches the model.
        columns: The record's fields, apart from its media, for rewards to read.
        id: The record's own id, or else its number in the dataset.
        origin: Where the record stands, such as ``train.jsonl:412``.
        plain_text: Whether the record is in TRL's text-only layout, whose rewards take strings in place of chats.
        image_options: qwen-vl-utils' keys, such as ``max_pixels``, by the index of the image that has them.
        options: For a multiple-choice question, each option's text by its letter, as the prompt shows them.
        responses: The replies that the record holds, for supervised and preference training.
        crop: For a teacher, the part of the first image that matters: a box in it, or the source of an image.
        tools: The schemas that the chat template lists. A run with tools fills them in.
    """

    messages: list[Message]
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    answer: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    origin: str = ""
    plain_text: bool = False
    image_options: dict[int, dict[str, Any]] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)
    responses: list[Response] = field(default_factory=list)
    crop: Any = None
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def where(self) -> str:
        """How error messages name this record."""
        return self.origin or (f"record {self.id!r}" if self.id else f"the record that asks {self.question[:60]!r}")

    @property
    def is_pair(self) -> bool:
        """Whether it has two responses, of which one is preferred."""
        return len(self.responses) == 2 == len({each.score for each in self.responses} - {None})

    @property
    def question(self) -> str:
        """The text of the last message, apart from a reply that is begun."""
        asked = next((each for each in reversed(self.messages) if each["role"] != "assistant"), self.messages[-1])
        return "".join(part["text"] for part in asked["content"] if part["type"] == "text").strip()
