"""Which of a record's fields plays which role."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmrl.utils.errors import RecordError, require, suggestion

# For each role, the fields that can play it. The first that holds a value wins. A dot reaches into an object.
FIELDS = {
    "prompt": ("prompt", "messages", "conversations", "problem", "question", "query"),
    "answer": ("reward_model.ground_truth", "answer", "solution", "ground_truth"),
    "response": ("chosen", "completion", "response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "options": ("options", "choices", "candidates"),
    "hint": (),  # in some datasets a hint gives the answer away
    "crop": ("crop",),  # for a teacher
    "system": ("system",),
    "id": ("id", "problem_id"),
    # Not `start` and `end`: in temporal grounding those are the answer, which a video trimmed to them gives away.
    "video_start": ("video_start",),
    "video_end": ("video_end",),
    "frame_rate": ("frame_rate", "fps"),
}


def fold(name: Any) -> str:
    """A column's name without what a spreadsheet's user would not notice: Ground Truth is ground_truth."""
    return "_".join(str(name).casefold().split())


def holds_value(value: Any) -> bool:
    """In a table an unused cell is null, empty or NaN."""
    if isinstance(value, float):
        return value == value
    return value is not None and not (isinstance(value, str | list | dict) and len(value) == 0)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def as_number(value: Any) -> Any:
    """In CSV a number is text."""
    with suppress(ValueError):
        return float(value.replace(",", ".")) if isinstance(value, str) else value
    return value


class Columns:
    """The usual names, except where the user has mapped a role to a column of their own, or to none."""

    def __init__(self, mapping: Mapping[str, str | None] | None = None) -> None:
        require(
            mapping is None or isinstance(mapping, Mapping), f"columns must be like {{prompt: query}}, got {mapping!r}."
        )
        self.mapping = dict(mapping or {})
        for role, name in self.mapping.items():
            require(
                role in FIELDS,
                f"columns has the role {role!r}.{suggestion(str(role), FIELDS)} Write it as {{role: your column}}, "
                f"where the roles are {', '.join(FIELDS)}.",
            )
            require(
                isinstance(name, str) or (name is None and role != "prompt"),
                f"columns must map {role} to a column's name, got {name!r}.",
            )
        self.fields = FIELDS | {role: () if name is None else (fold(name),) for role, name in self.mapping.items()}
        # A column that was given another role loses its usual one: an answer kept in `image` is no image.
        # A response may well be the reference too.
        self.taken = {fold(name) for role, name in self.mapping.items() if name is not None and role != "response"}
        for role in FIELDS.keys() - self.mapping.keys():
            self.fields[role] = tuple(name for name in FIELDS[role] if role == "response" or name not in self.taken)
        require(
            not set(self.fields["prompt"]) & set(self.fields["answer"]),
            "columns maps prompt and answer to one column, which would show the model the answer. Map them apart.",
        )

    def names(self, role: str) -> set[str]:
        """The columns that may hold a role."""
        return {*self.fields[role], *(name.partition(".")[0] for name in self.fields[role] if role != "answer")}


class Fields:
    """One record, whose fields are found in any letter case.

    Attributes:
        used: Fields that a layout has read, beside those that play a role.
        media_columns: Further fields that hold media, which rewards do not get.
        added: Columns that a layout has worked out, such as a category.
        listed: The options, where a layout has found them in the question itself.
    """

    def __init__(self, record: Mapping[str, Any], columns: Columns) -> None:
        self.record, self.columns = record, columns
        self.provided: dict[str, tuple[str, Any]] = {}
        self.used: set[str] = set()
        self.media_columns: set[str] = set()
        self.added: dict[str, Any] = {}
        self.listed: dict[str, str] = {}
        self.spellings: dict[str, list[str]] = {}
        for name in record:
            self.spellings.setdefault(fold(name), []).append(name)

    def has(self, name: str) -> bool:
        """Whether there is such a column, even if it is empty here."""
        return name in self.spellings or self.get(name) is not None

    def get(self, name: str) -> Any:
        """A field's value, or None if it holds none."""
        if name not in self.spellings:
            outer, dot, inner = name.partition(".")
            if not dot or outer not in self.spellings:
                return None
            value = self.get(outer)
            return Fields(value, self.columns).get(inner) if isinstance(value, Mapping) else None
        values = [self.record[each] for each in self.spellings[name] if holds_value(self.record[each])]
        if any(value != values[0] for value in values[1:]):
            names = " and ".join(map(repr, self.spellings[name]))
            raise RecordError(f"its fields {names} differ only in how their names are written. Rename one.")
        return values[0] if values else None

    def provide(self, role: str, name: str, value: Any, over_mapping: bool = False) -> None:
        """For a layout: give a role the value that it has made from the field ``name``, unless the user mapped it."""
        if over_mapping or role not in self.columns.mapping:
            self.provided[role] = name, value

    def fall_back(self, role: str, name: str, value: Any) -> None:
        """As ``provide``, where no other field plays the role."""
        if value is not None and self.lacks(role):
            self.provide(role, name, value)

    def lacks(self, role: str) -> bool:
        """Whether no field plays a role, and the user has not spoken for it."""
        return role not in self.columns.mapping and self.find(role)[0] is None

    def is_spare(self, name: str) -> bool:
        """Whether the user has given a column no role."""
        return fold(name) not in self.columns.taken

    def has_only_text(self) -> bool:
        """Whether the prompt is text, and no field gives the place of an image or a video."""
        has_media = any(self.get(name) is not None for name in ("path", "video_path")) or self.find("images")[0]
        return isinstance(self.find("prompt")[1], str) and self.lacks("videos") and not has_media

    def find(self, role: str) -> tuple[str | None, Any]:
        """The field that plays a role, and its value."""
        if role in self.provided:
            return self.provided[role]
        for name in self.columns.fields[role]:
            if (value := self.get(name)) is not None:
                return name, value
        return None, None
