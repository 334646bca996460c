"""What an audit found, as a table, as JSON and as a page."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from mmrl.audit.scores import Agreement, Audited, Estimate, agreement, ceiling
from mmrl.pages.writing import printable, render
from mmrl.records.sample import Sample
from mmrl.records.thumbnails import Preview
from mmrl.utils.formats import FORMAT_VERSION
from mmrl.utils.seeds import generator

# A page shades about this many tokens at most, over all its rules.
_MOST_SHADED = 60_000
_BASELINES = {"ceiling": "Noise ceiling", "even": "Even credit", "random": "Random credit"}


@dataclass
class Shown(Audited):
    """A completion with its texts. ``special`` has the indices of the tokens that are given by name."""

    sample: Sample
    previews: list[Preview]
    tokens: list[str]
    special: list[int]


@dataclass
class Report:
    """The result of an audit.

    Attributes:
        model_name: What was audited.
        settings: All that fixes the estimates.
        rules: The names of the rules that were scored.
        left_out: For each built-in rule that was not, the reason.
        completions: Those that were branched.
        records: How many had a group sampled.
        tied: How many of those groups tied, and so have no credit to give.
        unjudged: And how many got no verdict from the rewards.
        sampled_tokens: What the groups and the branches took.
        stopped: "budget" or "interrupted", if it ended before its last record.
    """

    model_name: str
    settings: dict[str, Any]
    rules: list[str]
    left_out: dict[str, str]
    completions: list[Shown] = field(default_factory=list)
    records: int = 0
    tied: int = 0
    unjudged: int = 0
    sampled_tokens: int = 0
    stopped: str | None = None

    @cached_property
    def scores(self) -> dict[str, Agreement]:
        """By rule, from the highest share down."""
        found = {name: self._of(name) for name in self.rules if self.completions}
        return dict(sorted(found.items(), key=lambda item: -item[1].top_fifth_share.value))

    def _of(self, rule: str) -> Agreement:
        return agreement(self.completions, lambda each: each.claimed[rule])

    @cached_property
    def baselines(self) -> dict[str, Agreement]:
        """The scores of ``ceiling``, ``even`` and ``random``."""
        if not self.completions:
            return {}
        stream = generator(self.settings["seed"], "random credit")
        return {
            "ceiling": ceiling(self.completions),
            "even": agreement(self.completions, lambda each: np.ones_like(each.credit)),
            "random": agreement(self.completions, lambda each: torch.rand(len(each.credit), generator=stream).numpy()),
        }

    def as_json(self) -> dict[str, Any]:
        counts = ("model_name", "settings", "records", "tied", "unjudged", "sampled_tokens", "stopped", "left_out")
        return {
            "format_version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in counts},
            "scores": {name: asdict(each) for name, each in self.scores.items()},
            "baselines": {name: asdict(each) for name, each in self.baselines.items()},
            "completions": [
                {
                    "record": each.sample.where,
                    "id": each.sample.id,
                    "direction": each.direction,
                    "tokens": each.tokens,
                    "values": each.values.mean(axis=0).tolist(),
                    "true_credit": each.credit.tolist(),
                    "claimed": {name: credit.tolist() for name, credit in each.claimed.items()},
                }
                for each in self.completions
            ],
        }

    @cached_property
    def _even(self) -> list[str]:
        return [name for name in self.scores if not any(np.ptp(each.claimed[name]) for each in self.completions)]

    def _rows(self) -> dict[str, Agreement]:
        """The ceiling, and then the rules that tell tokens apart among the other baselines."""
        rows = [(_BASELINES[name], each) for name, each in self.baselines.items()]
        rows += [(name, each) for name, each in self.scores.items() if name not in self._even]
        return dict(rows[:1] + sorted(rows[1:], key=lambda row: -row[1].top_fifth_share.value))

    def _notes(self) -> Iterator[str]:
        records = len({each.record for each in self.completions})
        yield (
            f"Records: {self.records} sampled, {self.tied} tied. Completions: {len(self.completions)}, of {records} "
            f"records, with {self.settings['branches']} branches a token. Sampled tokens: {self.sampled_tokens:,}."
        )
        if self.stopped == "budget":
            yield "The budget is spent. Run it again with a larger --budget to go on."
        elif self.stopped:
            yield "It was interrupted. Run the same command to go on."
        elif self.tied == self.records:
            yield "Every group tied, so no token has credit. Use records that the model gets right only at times."
        if self.unjudged:
            yield f"No reward judged {self.unjudged} of the records. Check their answers with `mmrl check --config`."
        if 0 < records < 10:
            yield "Intervals over fewer than 10 records are rough. Raise --records."
        if self._even:
            yield f"The same for all tokens of each completion, as even credit is: {', '.join(self._even)}."

    def as_text(self) -> str:
        rows = [[printable(name), *map(_cell, vars(each).values())] for name, each in self._rows().items()]
        table = tabulate(rows, ["Credit", "Rank correlation", "Share in its top fifth"], disable_numparse=True)
        left_out = [f"Left out, for the reasons on the page: {', '.join(self.left_out)}."] * bool(self.left_out)
        return "\n".join([*([table, ""] if rows else []), *self._notes(), *left_out])

    def as_page(self) -> str:
        rules = [name for name in self.scores if name not in self._even]
        # Each record's first completion comes before any record's second.
        turns = [
            [other.record for other in self.completions[:n]].count(c.record) for n, c in enumerate(self.completions)
        ]
        order = sorted(range(len(turns)), key=turns.__getitem__)
        sizes = np.cumsum([len(self.completions[place].tokens) * (len(rules) + 1) for place in order])
        shown = [self.completions[place] for place in sorted(order[: max(1, int((sizes <= _MOST_SHADED).sum()))])]
        return render(
            "audit.html",
            report=self,
            rows=self._rows(),
            baselines=list(_BASELINES.values()),
            notes=list(self._notes()),
            rules=rules,
            shown=shown,
            cell=_cell,
        )


def _cell(estimate: Estimate) -> str:
    value, low, high = (None if each is None else round(each, 2) + 0.0 for each in vars(estimate).values())
    return f"{value:.2f}" if low == high else f"{value:.2f} [{low:.2f}, {high:.2f}]"
