"""From each record's verdicts to the scores of sets and categories."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev


@dataclass
class Outcome:
    """How the completions of one record fared.

    Attributes:
        set: The name of its set, which may be empty.
        media: How its media were altered, if they were.
        record: Tells it from the set's other records.
        categories: Those that it counts in.
        correct: For each completion. None where no reward gave a verdict, as when a judge failed.
        votes: Each completion's final answer, if there are several. None where it gave none.
        values: Other figures of each completion, such as its reward and length, by name.
    """

    set: str
    media: str | None
    record: str
    categories: list[str]
    correct: list[bool | None]
    votes: list[str | None] = field(default_factory=list)
    values: dict[str, list[float]] = field(default_factory=dict)

    @property
    def verdicts(self) -> list[bool]:
        return [each for each in self.correct if each is not None]


@dataclass
class Scores:
    """One row of the table. Without a set it is of all sets pooled, and without a category of the whole set."""

    set: str | None
    category: str | None
    records: int
    metrics: dict[str, float]

    def prefix(self, stage: str) -> str:
        return "/".join(part for part in (stage, self.set, self.category) if part)


def pass_at_k(total: int, correct: int, k: int) -> float:
    """The unbiased estimate of the chance that at least one of k completions is correct."""
    return 1 - math.comb(total - correct, k) / math.comb(total, k)


def majority(votes: Sequence[str | None], correct: Sequence[bool | None]) -> float:
    """Whether the commonest answer is correct. A tie gives the chance that a draw among the tied ones is."""
    ballots = defaultdict(list)
    for vote, verdict in zip(votes, correct, strict=True):
        if vote is not None and verdict is not None:
            ballots[vote].append(verdict)
    most = max(map(len, ballots.values()), default=0)
    return fmean(fmean(verdicts) for verdicts in ballots.values() if len(verdicts) == most) if most else 0.0


def score_table(outcomes: Sequence[Outcome]) -> list[Scores]:
    """Each set followed by its categories, and then all sets pooled."""
    rows, sets = [], list(dict.fromkeys(each.set for each in outcomes))
    for name in sets:
        own = [each for each in outcomes if each.set == name]
        rows += [_scores(name, None, own)] if name else []
        for category in sorted({category for each in own for category in each.categories}):
            rows.append(_scores(name or None, category, [each for each in own if category in each.categories]))
    pooled = _scores(None, None, outcomes)
    if len(means := [row.metrics["pass@1"] for row in rows if not row.category and "pass@1" in row.metrics]) > 1:
        pooled.metrics["macro_pass@1"] = fmean(means)
    return [*rows, pooled] if any(sets) else [pooled, *rows]


def _scores(name: str | None, category: str | None, outcomes: Sequence[Outcome]) -> Scores:
    real = [each for each in outcomes if each.media is None]
    judged = [each for each in real if each.verdicts]
    metrics = _mean_and_error("pass@1", [fmean(each.verdicts) for each in judged])
    size = max((len(each.correct) for each in judged), default=1)
    for k in sorted({size, *(2**power for power in range(size.bit_length()))} - {1}):
        # With fewer than k verdicts, those that there are stand for the k.
        counts = ((len(each.verdicts), sum(each.verdicts)) for each in judged)
        metrics[f"pass@{k}"] = fmean(pass_at_k(total, correct, min(k, total)) for total, correct in counts)
    if size > 1:
        metrics[f"maj@{size}"] = fmean(majority(each.votes, each.correct) for each in judged)
    before = {(each.set, each.record): fmean(each.verdicts) for each in judged}
    for media in dict.fromkeys(each.media for each in outcomes if each.media):
        altered = [each for each in outcomes if each.media == media and each.verdicts]
        pairs = [(before[key], fmean(each.verdicts)) for each in altered if (key := (each.set, each.record)) in before]
        metrics |= {f"pass@1_{media}": fmean(after for _, after in pairs)} if pairs else {}
        metrics |= _mean_and_error(f"drop_{media}", [first - second for first, second in pairs])
    for figure in dict.fromkeys(figure for each in real for figure in each.values):
        values = [value for each in real for value in each.values.get(figure, ()) if not math.isnan(value)]
        if values and (category is None or figure == "reward"):
            metrics[figure] = fmean(values)
    return Scores(name, category, len(real), metrics)


def _mean_and_error(name: str, values: Sequence[float]) -> dict[str, float]:
    """The standard error is over records, since the completions of one are not independent."""
    error = {f"{name}_se": stdev(values) / math.sqrt(len(values))} if len(values) > 1 else {}
    return {name: fmean(values), **error} if values else {}
