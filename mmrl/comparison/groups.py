"""Joins the folders of one run, and groups the runs that differ only in their seed."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from mmrl.comparison.folders import Run
from mmrl.comparison.options import Options, describe, differences, fingerprint


@dataclass
class Group:
    """Runs of one experiment.

    Attributes:
        name: Their ``run_name``, if that is theirs alone, and otherwise their options.
        options: Those in which the groups differ.
        runs: One for each seed.
    """

    name: str
    options: Options
    runs: list[Run]


def group_runs(runs: Sequence[Run], notes: list[str]) -> list[Group]:
    """In the order of their first runs. Every run that is left out gets a note."""
    experiments = defaultdict(list)
    for run in _joined(runs, notes):
        if not run.trains:  # the seeds of one experiment have folders that differ in their number
            run.options["ckpt_path"] = re.sub(r"version_\d+", "version_*", str(run.checkpoint or "none"))
        experiments[fingerprint(run.options)].append(run)
    members = [_finished(_one_a_seed(each, notes), notes) for each in experiments.values()]
    differing = differences([each[0].options for each in members])
    given = [each[0].name if len({run.name for run in each}) == 1 else None for each in members]
    names = [
        name if name and given.count(name) == 1 else describe(options) or str(each[0].options["model"])
        for name, options, each in zip(given, differing, members, strict=True)
    ]
    counts = Counter(names)
    names = [
        name if counts[name] == 1 else f"{name} ({each[0].folder})" for name, each in zip(names, members, strict=True)
    ]
    return [Group(*each) for each in zip(names, differing, members, strict=True)]


def _joined(runs: Sequence[Run], notes: list[str]) -> list[Run]:
    """A folder that resumed another's checkpoint, or scored it, becomes part of that run."""
    homes: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: (not run.trains, run.step)):
        source = _source(run, runs)
        if source is None or (run.trains and _but_length(run) != _but_length(source)):
            continue
        home = homes[id(run)] = homes.get(id(source), source)
        if run.trains:
            _resume(home, run)
        else:
            _take_scores(home, run, notes)
    return [run for run in runs if id(run) not in homes]


def _source(run: Run, runs: Sequence[Run]) -> Run | None:
    """The run that saved its checkpoint. Folders get moved, so the one whose path ends most alike is taken."""
    if run.checkpoint is None:
        return None
    named = run.checkpoint.parent.parent.parts

    def likeness(other: Run) -> int:
        pairs = zip(reversed(other.folder.resolve().parts), reversed(named), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    others = [other for other in runs if other is not run and other.trains]
    best = max([1, *map(likeness, others)])
    found = [other for other in others if likeness(other) == best]
    # A bare version_N is shared by every experiment, so then the run must be a sibling with the same seed.
    found = [each for each in found if best > 1 or (each.folder.parent, each.seed) == (run.folder.parent, run.seed)]
    return found[0] if len(found) == 1 else None


def _but_length(run: Run) -> tuple[int | None, frozenset[tuple[str, str]]]:
    return run.seed, fingerprint({key: each for key, each in run.options.items() if not key.startswith("trainer.max_")})


def _resume(run: Run, later: Run) -> None:
    for name, (steps, values) in later.curves.items():
        before, earlier = run.curves.get(name, (steps[:0], values[:0]))
        kept = before < steps[0]
        run.curves[name] = np.concatenate([before[kept], steps]), np.concatenate([earlier[kept], values])
    run.evaluations |= later.evaluations
    run.options, run.unfinished = later.options, later.unfinished
    run.continued_in.append(later.folder)


def _take_scores(run: Run, scored: Run, notes: list[str]) -> None:
    for name in sorted(run.evaluations.keys() & scored.evaluations.keys()):
        notes.append(f"{scored.folder} scored {name} again, and stands in place of {run.evaluations[name].folder}.")
    run.evaluations |= scored.evaluations
    for name, (steps, values) in scored.curves.items():
        if name not in run.curves:
            run.curves[name] = np.full_like(steps, run.step), values
    run.continued_in.append(scored.folder)


def _one_a_seed(runs: list[Run], notes: list[str]) -> list[Run]:
    """A seed that ran twice is not two pieces of evidence. The run that got furthest stands, or else the later."""
    kept: dict[object, Run] = {}
    for run in runs:
        key = (run.seed, None if run.trains else run.checkpoint) if run.seed is not None else id(run)
        first = kept.setdefault(key, run)
        if first is run:
            continue
        if not run.trains:
            _take_scores(first, run, notes)
            continue
        other, kept[key] = sorted((first, run), key=lambda each: (not each.unfinished, each.step))
        state = f"is unfinished, at {other.unfinished}, and " if other.unfinished else ""
        notes.append(f"{other.folder} {state}has the options and seed of {kept[key].folder}. It is left out.")
    return list(kept.values())


def _finished(runs: list[Run], notes: list[str]) -> list[Run]:
    finished = [run for run in runs if not run.unfinished]
    fate = "It is left out." if finished else "Its latest scores are shown."
    notes += [f"{run.folder} is unfinished, at {run.unfinished}. {fate}" for run in runs if run.unfinished]
    return finished or runs
