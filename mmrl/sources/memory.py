"""What earlier steps sampled for each record."""

import warnings
from array import array
from dataclasses import astuple, dataclass, field
from typing import Any

from mmrl.records.rollouts import Rollouts
from mmrl.scaling.ranks import Ranks

# A completion's ids, packed, and the version of the weights that sampled it.
Stored = tuple[bytes, int]
_AIDED = ("hinted", "guided")


@dataclass
class Past:
    """Of one record: its latest right and wrong completions, and how many of its unaided ones were right."""

    right: list[Stored] = field(default_factory=list)
    wrong: list[Stored] = field(default_factory=list)
    passed: int = 0
    judged: int = 0


def ids_of(stored: Stored) -> list[int]:
    return array("i", stored[0]).tolist()


class Memory:
    """The same on every rank. A record's key is its prompt's seed, so a completion never meets other frames.

    Args:
        capacity: The most records. The first ones stay, since in epochs the oldest is the next to be needed.
        kept: The most right completions of a record, and the most wrong ones.
    """

    def __init__(self, capacity: int, kept: int) -> None:
        self.capacity = capacity
        self.kept = kept
        self.records: dict[int, Past] = {}
        self._warned = False

    def add(self, own: Rollouts, rows: list[int], ranks: Ranks) -> None:
        """Take in these of each rank's completions. Every rank must call it."""
        ids, seeds = own.completion_ids.tolist(), [prompt.seed for prompt in own.prompts]
        columns = (own.group, own.lengths, own.version, own.correct, own.truncated)
        group, length, version, right, truncated = (each.tolist() for each in columns)
        seen = []
        for row in rows:
            stored = array("i", ids[row][: length[row]]).tobytes(), version[row]
            seen.append((seeds[group[row]], right[row], truncated[row], own.kinds[row] in _AIDED, stored))
        for seed, is_right, is_cut, is_aided, stored in (each for part in ranks.gather(seen) for each in part):
            if seed not in self.records and len(self.records) >= self.capacity:
                self._warn_of_full()
                continue
            past = self.records.setdefault(seed, Past())
            if not is_aided:
                past.passed, past.judged = past.passed + is_right, past.judged + 1
            # One that ran out of room shows no mistake, and a hint must never be trained down.
            if is_right or not (is_cut or is_aided):
                own_kind = past.right if is_right else past.wrong
                own_kind[:] = [*(each for each in own_kind if each[0] != stored[0]), stored][-self.kept :]

    def _warn_of_full(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Replay's memory is full at {self.capacity:,} records, and further ones are not replayed. Raise "
                "--model.source.capacity.",
                stacklevel=1,
            )

    def state_dict(self) -> dict[str, Any]:
        return {"records": [(seed, *astuple(past)) for seed, past in self.records.items()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records = {
            seed: Past(list(right), list(wrong), *counts) for seed, right, wrong, *counts in state["records"]
        }
