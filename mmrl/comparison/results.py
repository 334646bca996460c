"""The comparison, as the JSON from which every other form is written."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from mmrl.comparison.evaluations import Evaluation, RecordKey, mean_score
from mmrl.comparison.folders import Run, Series, find_folders, read_run
from mmrl.comparison.groups import Group, group_runs
from mmrl.comparison.intervals import Rates, margin, paired_margin, seed_margin
from mmrl.comparison.options import describe, fingerprint
from mmrl.utils.errors import MMRLError, require, suggestion
from mmrl.utils.formats import FORMAT_VERSION

_MOST_POINTS = 200
_MOST_EXAMPLES = 5


@dataclass
class _Cell:
    """One group's evaluations on one benchmark, all on the same records."""

    evaluations: list[Evaluation]
    other_records: bool

    @property
    def scores(self) -> list[float]:
        return [each.score for each in self.evaluations]

    @cached_property
    def keys(self) -> list[RecordKey]:
        return sorted(self.evaluations[0].records) if all(each.records for each in self.evaluations) else []

    @cached_property
    def rates(self) -> Rates:
        return np.array([[mean_score(each.records[key]) for key in self.keys] for each in self.evaluations])

    @property
    def judged(self) -> np.ndarray:
        return ~np.isnan(self.rates).any(axis=0)


def compare(paths: Sequence[Path], baseline: str | None = None, metric: str = "pass@1") -> dict[str, Any]:
    """Read the run folders at or under some paths. The baseline is a group's name or folder, or else the first."""
    runs, notes = [], []
    for folder in find_folders(paths):
        try:
            runs.append(read_run(folder, metric))
        except MMRLError as error:
            notes.append(f"{error} It is left out.")
    require(bool(runs), f"No run can be compared. {' '.join(notes)}")
    groups = group_runs(runs, notes)
    groups.insert(0, groups.pop(_baseline(groups, baseline)))
    names = list(dict.fromkeys(name for group in groups for run in group.runs for name in run.evaluations))
    cells = {name: _cells(name, groups, notes) for name in names}
    notes += [note for name in names for note in _caveats(name, groups)]
    return {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "baseline": groups[0].name,
        "benchmarks": names,
        "notes": notes,
        "groups": [
            {
                "name": group.name,
                "options": group.options,
                "runs": list(map(_about, group.runs)),
                "scores": {
                    name: _score(cell, cells[name][0] if number else None)
                    for name in names
                    if (cell := cells[name][number])
                },
                "metrics": _last_metrics(group.runs),
                "curves": _curves(group.runs, names, metric),
            }
            for number, group in enumerate(groups)
        ],
    }


def _baseline(groups: list[Group], wanted: str | None) -> int:
    names = [group.name for group in groups]
    if wanted is None or wanted in names:
        return names.index(wanted) if wanted else 0
    place = Path(wanted).resolve()
    inside = [
        at for at, group in enumerate(groups) if any(run.folder.resolve().is_relative_to(place) for run in group.runs)
    ]
    require(
        len(inside) == 1,
        f"--baseline {wanted!r} is not one group's name or folder.{suggestion(wanted, names)} "
        f"The groups are {'; '.join(names)}.",
    )
    return inside[0]


def _about(run: Run) -> dict[str, Any]:
    return {
        "folder": str(run.folder),
        "continued_in": list(map(str, run.continued_in)),
        "seed": run.seed,
        "step": run.step,
        "finished": not run.unfinished,
    }


def _cells(name: str, groups: list[Group], notes: list[str]) -> list[_Cell | None]:
    owned = [[run.evaluations[name] for run in group.runs if name in run.evaluations] for group in groups]
    usual = _commonest([each for own in owned for each in own])[0]
    cells: list[_Cell | None] = []
    for group, own in zip(groups, owned, strict=True):
        kept = [each for each in own if each.same_records(usual)] or _commonest(own)
        cells.append(_Cell(kept, not kept[0].same_records(usual)) if kept else None)
        notes += [f"{run.folder} has no score on {name}." for run in group.runs if own and name not in run.evaluations]
        for each in own:
            if not each.records:
                notes.append(
                    f"{each.folder} lacks the completions behind its score on {name}, so its records are not checked, "
                    "and its group's interval allows for the seeds alone."
                )
            elif not each.same_records(usual):
                shared = len(each.records.keys() & usual.records.keys())
                fate = "It gets no difference" if any(each is one for one in kept) else "That score is left out"
                notes.append(
                    f"{each.folder} was scored on other records of {name} than {usual.folder}: {len(each.records):,} "
                    f"against {len(usual.records):,}, with {shared:,} alike in id and answer. {fate}."
                )
    return cells


def _caveats(name: str, groups: list[Group]) -> Iterator[str]:
    """What a group's name does not say: that a score is stale, or that `test` or `validate` had other settings."""
    first = None
    for run in (run for group in groups for run in group.runs if name in run.evaluations):
        own = run.evaluations[name]
        if own.in_training:
            if own.step < run.step and not run.unfinished:
                yield f"{own.folder} last scored {name} at step {own.step:,}, and trained on to step {run.step:,}."
            continue
        first = first or own
        if keys := sorted({key for key, _ in fingerprint(own.settings) ^ fingerprint(first.settings)}):
            these, those = (describe({key: each.settings.get(key) for key in keys}) for each in (own, first))
            yield f"{own.folder} scored {name} with {these}, and {first.folder} with {those}."


def _commonest(evaluations: list[Evaluation]) -> list[Evaluation]:
    """The most that were on the same records."""
    kinds: list[list[Evaluation]] = []
    for each in evaluations:
        if each.records:
            kind = next((kind for kind in kinds if each.same_records(kind[0])), None)
            kinds.append([each]) if kind is None else kind.append(each)
    return max(kinds, key=len, default=evaluations)


def _score(cell: _Cell, baseline: _Cell | None) -> dict[str, Any]:
    score = {
        **_spread(cell.scores),
        "margin": margin(cell.rates[:, cell.judged]) if cell.judged.any() else seed_margin(cell.scores),
        "records": len(cell.keys) or None,
        "other_records": cell.other_records,
    }
    if baseline is None or not cell.evaluations[0].same_records(baseline.evaluations[0]):
        return score
    if not (cell.keys and baseline.keys and (both := cell.judged & baseline.judged).any()):
        gain = fmean(cell.scores) - fmean(baseline.scores)
        return score | {"difference": {"mean": gain, "margin": seed_margin(cell.scores, baseline.scores)}}
    rates, before = cell.rates[:, both], baseline.rates[:, both]
    gains = (rates.mean(axis=0) - before.mean(axis=0)).round(9)
    keys = [key for key, judged in zip(cell.keys, both, strict=True) if judged]
    difference: dict[str, Any] = {"mean": float(gains.mean()), "margin": paired_margin(rates, before)}
    for side, sign in (("better", 1), ("worse", -1)):
        places = np.argsort(-sign * gains, kind="stable")[: (sign * gains > 0).sum()]
        difference[side] = [
            {"id": keys[at][0], "score": float(rates[:, at].mean()), "baseline": float(before[:, at].mean())}
            | (_example(keys[at], cell, baseline, sign > 0) if rank < _MOST_EXAMPLES else {})
            for rank, at in enumerate(places)
        ]
    return score | {"difference": difference}


def _example(key: RecordKey, cell: _Cell, baseline: _Cell, better: bool) -> dict[str, Any]:
    def line(of: _Cell, best: bool) -> dict[str, Any]:
        lines = (line for each in of.evaluations for line in each.records[key] if line["score"] is not None)
        return (max if best else min)(lines, key=lambda line: line["score"])

    own = line(cell, better)
    shown = {name: own[name] for name in ("question", "answer", "completion")}
    return shown | {"baseline_completion": line(baseline, not better)["completion"]}


def _spread(values: list[float]) -> dict[str, Any]:
    return {"mean": fmean(values), "std": stdev(values) if len(values) > 1 else None, "values": values}


def _last_metrics(runs: list[Run]) -> dict[str, Any]:
    names = {name for run in runs for name in run.curves if not name.startswith("train/") and not name.endswith("_se")}
    lasts = [{name: float(values[-1]) for name, (_, values) in run.curves.items()} | run.rescored for run in runs]
    return {name: _spread([last[name] for last in lasts if name in last]) for name in sorted(names)}


def _curves(runs: list[Run], benchmarks: list[str], metric: str) -> dict[str, Any]:
    held_out = [f"{name}/{metric}" for name in benchmarks if name.startswith("val")]
    names = [*held_out, "val/loss", "train/reward", "train/loss", "train/entropy", "train/length"]
    series = {name: [run.curves[name] for run in runs if run.trains and name in run.curves] for name in names}
    return {name: _mean_curve(each) for name, each in series.items() if each}


def _mean_curve(series: list[Series]) -> dict[str, list[float]]:
    """Each run is first averaged within a span of steps, so that the spread is that of the seeds."""
    steps = np.unique(np.concatenate([each for each, _ in series]))
    spans = np.array_split(steps, min(len(steps), _MOST_POINTS))
    means = np.full((len(series), len(spans)), np.nan)
    for row, (own, values) in zip(means, series, strict=True):
        places = np.searchsorted([span[-1] for span in spans], own)
        counts = np.bincount(places, minlength=len(spans))
        np.divide(np.bincount(places, values, len(spans)), counts, out=row, where=counts > 0)
    mean, seeds = np.nanmean(means, axis=0), (~np.isnan(means)).sum(axis=0)
    std = np.sqrt(np.nansum((means - mean) ** 2, axis=0) / np.maximum(seeds - 1, 1))
    return {"step": [float(span.mean()) for span in spans], "mean": mean.tolist(), "std": std.tolist()}
