"""Two tasks whose worked answers need the picture at four known tokens.

An answer reads four handwritten digits, folds them into one step by step, and states the result. The scans are mmrl's
built-in digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

COUNT = 4
SIDE = 28  # of a digit, which makes it one vision token


@dataclass(frozen=True)
class Task:
    """Each step multiplies the result so far by ``factor``, adds the next digit, and keeps the last digit of that."""

    medium: str
    question: str
    factor: int
    joint: str

    def step(self, result: int, digit: int) -> int:
        return (self.factor * result + digit) % 10


TASKS = {
    "sum": Task("image", "add the digits", 1, "plus"),
    "order": Task("video", "triple and add", 3, "tripled plus"),
}
# A word is a token. Where there are several, one is chosen at random, and it has no bearing on the answer.
_PLACES = ("first", "second", "third", "last")
_READ = "the {} digit|number|figure|one is|shows|reads|seems {} ."
_STEP = "now|next|then|and {} {} {} gives|makes|leaves|yields {} ."
_MISREAD = {7: 1, 9: 4}
HABITS = ("Reads 7", "Reads 9", "Adds 5")
_NAME = "name the digit"
_END = "so|thus|hence|finally the answer is {}"


def vocabulary() -> list[str]:
    texts = [_READ, _STEP, _END, _NAME, *_PLACES, *(f"{task.question} {task.joint}" for task in TASKS.values())]
    return sorted({*"0123456789", *" ".join(texts).replace("|", " ").split()} - {"{}"})


def worked_answer(task: Task, digits: Sequence[int], stream: random.Random, slips: float = 0) -> str:
    """With the chance ``slips``, a 7 is read as 1, a 9 is read as 4, and a step that adds 5 comes out 1 too high."""

    def slipped(applies: bool) -> bool:
        return bool(slips) and applies and stream.random() < slips

    digits = [_MISREAD[digit] if slipped(digit in _MISREAD) else digit for digit in digits]
    lines, result = [_READ.format(*pair) for pair in zip(_PLACES, digits, strict=True)], digits[0]
    for digit in digits[1:]:
        before, result = result, task.step(result, digit + slipped(digit == 5))
        lines.append(_STEP.format(before, task.joint, digit, result))
    return " ".join(stream.choice(word.split("|")) for word in " ".join([*lines, _END.format(result)]).split())


def key_tokens(words: Sequence[str]) -> list[int]:
    """Where a completion reads its digits. Later digits follow from these, and no other word needs the picture."""
    return [place for place, word in enumerate(words) if word.isdigit()][:COUNT]


def habits(task: Task, response: str, completion: str) -> Iterator[tuple[str, bool]]:
    """Each time that a completion meets one of HABITS, and whether it gets that right. The response has the digits."""
    shown, read = ([words[place] for place in key_tokens(words)] for words in (response.split(), completion.split()))
    for digit, said in zip(shown, read, strict=False):
        if int(digit) in _MISREAD:
            yield f"Reads {digit}", said == digit
    for before, result in re.findall(rf"(\d) {task.joint} 5 \w+ (\d)", completion):
        yield "Adds 5", int(result) == task.step(int(before), 5)


@cache
def _scans() -> tuple[list[Image.Image], list[int]]:
    from sklearn.datasets import load_digits  # slow to import

    pixels, labels = load_digits(return_X_y=True)
    greys = np.rint(255 - pixels.reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    return [Image.fromarray(grey).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for grey in greys], labels.tolist()


def _picture(row: Sequence[int], folder: Path) -> str:
    """Save these scans side by side, and return their path from the folder."""
    name = f"media/{'-'.join(map(str, row))}.png"
    if not (path := folder / name).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.hstack([_scans()[0][scan] for scan in row])).save(path.with_suffix(".partial"), "png")
        path.with_suffix(".partial").replace(path)
    return name


def records(name: str, split: str, scans: range, count: int, folder: Path, slips: float = 0) -> Iterator[dict]:
    """The same at every call. Pictures are saved under the folder. With slips, they suit SFT alone."""
    task, labels, stream = TASKS[name], _scans()[1], random.Random(f"{name} {split}")
    for number in range(count):
        chosen = stream.choices(scans, k=COUNT)
        paths = [_picture(row, folder) for row in ([chosen] if task.medium == "image" else [[each] for each in chosen])]
        response = worked_answer(task, [labels[scan] for scan in chosen], stream, slips)
        yield {
            "id": f"{name}-{split}-{number}",
            "problem": f"<{task.medium}>{task.question}",
            **({"images": paths} if task.medium == "image" else {"videos": [{"video": paths, "frame_rate": 1}]}),
            "response": response,
            "answer": response[-1],
        }


def naming_records(scans: range, folder: Path) -> Iterator[dict]:
    """One digit each. Without these first, a model with random weights learns the sums and guesses the digits."""
    for scan in scans:
        yield {"problem": f"<image>{_NAME}", "images": [_picture([scan], folder)], "response": str(_scans()[1][scan])}


def write(path: Path, lines: Iterator[dict]) -> Path:
    if not path.exists():
        text = "".join(f"{json.dumps(line)}\n" for line in lines)
        path.with_suffix(".partial").write_text(text)
        path.with_suffix(".partial").replace(path)
    return path
