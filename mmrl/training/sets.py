"""What evaluation knows of a batch's origin: the named set, and any change made to its media."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mmrl.records.prompt import PromptBatch
from mmrl.records.sample import Sample
from mmrl.rewards.scoring import RewardSet

MediaCheck = Literal["hidden", "shuffled"]
NO_CATEGORY = "none"


@dataclass(frozen=True)
class EvalSet:
    """One benchmark.

    Attributes:
        name: Empty for a split that was given without names.
        rewards: None for the model's.
        group_by: The column that holds each record's category.
        media: How its media were altered. None for the records as they are.
    """

    name: str = ""
    rewards: RewardSet | None = None
    group_by: str | None = None
    media: MediaCheck | None = None

    def categories(self, sample: Sample) -> list[str]:
        """A record whose column holds a list counts in each of its items."""
        if self.group_by is None:
            return []
        value = column(sample.columns, self.group_by)
        values = [str(each).strip() for each in (value if isinstance(value, list) else [value]) if _is_value(each)]
        return list(dict.fromkeys(values)) or [NO_CATEGORY]


class SetBatch(PromptBatch):
    """A batch that knows its set."""

    def __init__(self, batch: PromptBatch, of: EvalSet) -> None:
        super().__init__(batch.prompts, batch.errors, batch.skip_bad)
        self.of = of


def column(columns: Any, name: str) -> Any:
    """A record's field, or with a dot a field within a field."""
    if not isinstance(columns, Mapping):
        return None
    outer, dot, inner = name.partition(".")
    return column(columns.get(outer), inner) if dot and name not in columns else columns.get(name)


def _is_value(value: Any) -> bool:
    return value is not None and value == value and bool(str(value).strip())
