"""A run's last scores, and how each record fared in them."""

import json
import math
import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from mmrl.comparison.options import Options

# What can be compared, and the field of a completion that it is the mean of.
METRICS = {"pass@1": "correct", "reward": "reward"}
Line = dict[str, Any]
# Its id, its reference answer, and how many records with both came before it.
RecordKey = tuple[str, str, int]
_SETTINGS = re.compile(
    r"(val_samples|val_temperature|m\w+_new_tokens|rewards|pass_reward|processor_kwargs|chat_template_kwargs"
    r"|reply_prefix|prompt_template|system_prompt|num_frames|fps|max_frames|max_pixels|qwen_vl_utils)(\..+)?"
)


@dataclass
class Evaluation:
    """One run on one benchmark.

    Attributes:
        folder: Where it is logged.
        step: When.
        score: Its pass@1, or its mean reward.
        wording: The options that reword its questions.
        settings: The options that change a model's score on the same records.
        records: Each record's lines of ``completions.jsonl``. Empty if those do not add up to the score.
        in_training: False if it is from ``validate`` or ``test``.
    """

    folder: Path
    step: int
    score: float
    wording: tuple[Any, ...]
    settings: Options
    records: dict[RecordKey, list[Line]] = field(default_factory=dict)
    in_training: bool = False

    def same_records(self, other: "Evaluation") -> bool:
        """True too if either's records are not known."""
        if not (self.records and other.records):
            return True
        return self.records.keys() == other.records.keys() and (
            self.wording != other.wording
            or all(lines[0]["question"] == other.records[key][0]["question"] for key, lines in self.records.items())
        )


def mean_score(lines: list[Line]) -> float:
    """NaN if no reward applied."""
    scores = [line["score"] for line in lines if line["score"] is not None]
    return sum(scores) / len(scores) if scores else math.nan


def read_evaluations(folder: Path, curves: Mapping[str, Any], options: Options, metric: str) -> dict[str, Evaluation]:
    """Of the last validation and the last test."""
    found = {}
    for split in ("val", "test"):
        if f"{split}/{metric}" not in curves:
            continue
        logged = curves[f"{split}/{metric}"][0]
        lines = _last_lines(folder / "completions.jsonl", split, logged[-1])
        repeats = int((logged == logged[-1]).sum())  # as when no update came between two validations
        by_set = defaultdict(list)
        for line in lines[len(lines) - len(lines) // repeats :]:
            by_set[line.get("set") or ""].append(line)
        for name in _set_names(options, split, metric, curves) or [""]:
            benchmark = f"{split}/{name}" if name else split
            scopes = ("data", f"data.{split}.{name}")
            wording = (
                options.get(f"{scope}.{key}") for scope in scopes for key in ("prompt_template", "system_prompt")
            )
            step, score = (float(each[-1]) for each in curves[f"{benchmark}/{metric}"])
            records = _by_record(by_set[name], options.get("model.val_samples") or 1)
            records = records if _scored(records, score, metric, options) else {}
            settings = _settings(options, ("model", *scopes))
            found[benchmark] = Evaluation(folder, int(step), score, tuple(wording), settings, records)
    return found


def _settings(options: Options, scopes: tuple[str, ...]) -> Options:
    """A later scope, such as a set's, overrides an earlier one."""
    named = ((key.removeprefix(f"{scope}."), value) for scope in scopes for key, value in options.items())
    return {name: value for name, value in named if _SETTINGS.fullmatch(name)}


def _set_names(options: Options, split: str, metric: str, curves: Mapping[str, Any]) -> list[str]:
    """``val/x/pass@1`` is a set's score if the config names x, and otherwise a category's."""
    logged = [parts[1] for name in curves if (parts := name.split("/"))[::2] == [split, metric] and len(parts) == 3]
    places = {name: _place(f"data.{split}.{name}", options) for name in logged}
    return sorted((name for name in logged if places[name] >= 0), key=places.__getitem__)


def _place(prefix: str, options: Options) -> int:
    return next((place for place, key in enumerate(options) if f"{key}.".startswith(f"{prefix}.")), -1)


def _last_lines(path: Path, split: str, step: float) -> list[Line]:
    """The file may be gigabytes, so it is read from its end. A later, unfinished evaluation is passed over."""
    lines: list[Line] = []
    for line in _backwards(path, f'"split": "{split}"'.encode()):
        if line["step"] < step and lines:
            break
        if line["step"] <= step and line["split"] == split:
            lines.append(line)
    return lines[::-1]


def _backwards(path: Path, marker: bytes) -> Iterator[Line]:
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.rfind(b"\n") + 1
        while (at := data.rfind(marker, 0, start)) >= 0:
            start = data.rfind(b"\n", 0, at) + 1
            try:
                yield json.loads(data[start : data.find(b"\n", at)].decode())
            except ValueError:  # the rest will not add up to the score, which is then reported
                continue


def _by_record(lines: list[Line], samples: int) -> dict[RecordKey, list[Line]]:
    records, seen = defaultdict(list), Counter[tuple[str, str]]()
    for line in lines:
        key = str(line["id"]), str(line["answer"])
        records[*key, seen[key] // samples].append(line)
        seen[key] += 1
    return dict(records)


def _scored(records: dict[RecordKey, list[Line]], score: float, metric: str, options: Options) -> bool:
    """Give each line its ``score``, and say whether those add up to the logged one."""
    lines = [line for each in records.values() for line in each]
    for scores in _readings(lines, metric, options.get("model.pass_reward")):
        for line, own in zip(lines, scores, strict=True):
            line["score"] = own
        means = [mean for each in records.values() if not math.isnan(mean := mean_score(each))]
        if means and math.isclose(fmean(means), score, abs_tol=1e-5):
            return True
    return False


def _readings(lines: list[Line], metric: str, judge: str | None) -> Iterator[list[float | None]]:
    if all(METRICS[metric] in line for line in lines):
        yield [line[METRICS[metric]] for line in lines]
        return
    # Earlier releases logged no verdict, and only a reward's class knows whether it judges the answer. So the judges
    # are those that give the logged score: one reward, or the first that applies from some reward on.
    names = list(dict.fromkeys(key.partition("/")[0] for line in lines for key in line["rewards"]))
    for judges in [[judge]] if judge else [each for at in range(len(names)) for each in (names[at:][:1], names[at:])]:
        keys = [f"{name}{part}" for name in judges for part in ("/accuracy", "/acc", "")]
        yield [
            next((each >= 1 for key in keys if (each := line["rewards"].get(key)) is not None), None) for line in lines
        ]
