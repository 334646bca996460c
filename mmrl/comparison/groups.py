"""Joins the folders of one run, and groups the runs that differ only in their seed."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmrl.comparison.folders import Run, trained_with
from mmrl.comparison.options import Options, differences, fingerprint, names_of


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
        if not run.trains:
            run.options |= _origin(run.checkpoint)
        experiments[fingerprint(run.options)].append(run)
    members = [_finished(_one_a_seed(each, notes), notes) for each in experiments.values()]
    for each in members:
        if len(each) > 1 and each[0].checkpoint and not each[0].trains and "ckpt_path.model" not in each[0].options:
            folders = ", ".join(str(run.folder) for run in each)
            notes.append(f"{folders} count as seeds of one experiment, but the runs that they scored were not found.")
    differing = differences([each[0].options for each in members])
    given = [each[0].name if len({run.name for run in each}) == 1 else None for each in members]
    names = [
        name if name and given.count(name) == 1 else described or str(each[0].options["model"])
        for name, described, each in zip(given, names_of(differing), members, strict=True)
    ]
    counts = Counter(names)
    names = [
        name if counts[name] == 1 else f"{name} ({each[0].folder})" for name, each in zip(names, members, strict=True)
    ]
    return [Group(*each) for each in zip(names, differing, members, strict=True)]


def _origin(checkpoint: Path | None) -> Options:
    """Seeds have folders that differ only in their number. So may two experiments, which their configs tell apart."""
    if checkpoint is None:
        return {"ckpt_path": "none"}
    trained = {f"ckpt_path.{key}": value for key, value in trained_with(checkpoint).items()}
    return {"ckpt_path": re.sub(r"version_\d+", "version_*", str(checkpoint)), **trained}


def _joined(runs: Sequence[Run], notes: list[str]) -> list[Run]:
    """A folder that resumed another's checkpoint, or scored it, becomes part of that run."""
    sources = {id(run): _source(run, runs) for run in runs if run.checkpoint}

    def lineage(run: Run) -> list[int]:
        line = [id(run)]
        while (source := sources.get(line[-1])) and id(source) not in line:
            line.append(id(source))
        return line

    homes: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: (not run.trains, len(lineage(run)) * run.trains, run.step)):
        source = sources.get(id(run))
        home = homes.get(id(source), source)
        if home is run or run.checkpoint is None:
            continue
        if home is None or (run.trains and _but_length(run) != _but_length(home)):
            if run.trains:
                notes.append(
                    f"{run.folder} resumed {run.checkpoint}, whose run was not given or has other options. "
                    "It counts as a run of its own."
                )
            continue
        homes[id(run)] = home
        if run.trains:
            _resume(home, run)
        else:
            _take_scores(home, run, notes)
    return [run for run in runs if id(run) not in homes]


def _source(run: Run, runs: Sequence[Run]) -> Run | None:
    """The run that saved its checkpoint, which may be itself. Of several whose paths fit, the nearest."""
    assert run.checkpoint is not None
    named = run.checkpoint.parent.parent
    found = defaultdict(list)
    for other in runs:
        place = other.folder.resolve()
        if other.trains and (
            place == named.resolve() or _ends_alike(named, place) or _ends_alike(named, other.made_in)
        ):
            nearness = len(os.path.commonpath([place, run.folder.resolve()]))
            found[named.is_absolute() and place == named.resolve(), nearness].append(other)
    best = found[max(found)] if found else []
    return best[0] if len(best) == 1 else None


def _ends_alike(one: Path, other: Path) -> bool:
    """Whether one is the other, seen from another working folder."""
    first, second = ([part for part in reversed(each.parts) if part != ".."] for each in (one, other))
    return bool(first) and len(second) > 1 and first[: len(second)] == second[: len(first)]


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
        run.rescored[name] = float(values[-1])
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
