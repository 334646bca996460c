"""Rewards that compare text."""

import json
import re
from decimal import Decimal
from typing import Literal

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import boxed, final_answer, reference_answer

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten".split()  # noqa: SIM905
_NUMBER = re.compile(
    rf"(?:(?<!\w)-)?(?:(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)|\b(?:{'|'.join(_NUMBER_WORDS)})\b"
)
_SEPARATOR = re.compile(r"[,;\n\[\]{}]")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_CHOICE_FORMS = [
    re.compile(r"^\W*([A-Za-z])\W*$"),  # B, (b)
    re.compile(r"(?i:answer|option|choice)(?: is)?\W{1,8}([A-Z])\b(?! (?:or|and) [A-Z]\b)"),  # The answer is B
    re.compile(r"^\W*([A-Z])[.):](?!(?s:.*)(?<!\w)[A-Z][.):]\s)"),  # B. Basil, but not a list of options
]


class ExactAnswer(Reward):
    """1 if the final answer equals the reference, apart from letter case, spacing and a closing full stop."""

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        reference = reference_answer(completion.sample)
        if reference is None:
            return None
        return float(_plain(final_answer(completion.text)) == _plain(reference))


class NumberAnswer(Reward):
    """1 if the final answer names the reference number and no other, in any words around it.

    Numbers up to ten may be spelled out. It does not apply to a record whose reference is not one number.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        reference = _numbers(reference_answer(completion.sample) or "")
        if len(reference) != 1:
            return None
        return float(_numbers(final_answer(completion.text)) == reference)


class MultipleChoice(Reward):
    """1 if the final answer picks the reference's letter. It does not apply if the reference is not a choice."""

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        reference = choice(reference_answer(completion.sample) or "")
        if reference is None:
            return None
        return float(choice(final_answer(completion.text)) == reference)


class SetMatch(Reward):
    """The F1 score between the answer's items and the reference's, in any order and letter case.

    Each is a JSON list, or has commas, semicolons or line breaks between its items.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        reference = reference_answer(completion.sample)
        if reference is None:
            return None
        answer = final_answer(completion.text)
        found, expected = _items(answer), _items(reference)
        if not (found or expected):  # an empty list is right, but saying nothing is not
            return float(bool(answer))
        return 2 * len(found & expected) / (len(found) + len(expected))


class Format(Reward):
    """1 if the completion is one ``<think>`` element and then an answer.

    If the chat template has opened ``<think>`` already, the completion need not.

    Args:
        answer: The answer stands in an ``<answer>`` element that ends the completion, or in a ``\\boxed{}``.
        weight: As for every reward.
        name: As for every reward.
    """

    judges_answer = False
    scores_tokens = False

    def __init__(self, answer: Literal["tags", "boxed"] = "tags", weight: float = 1.0, name: str | None = None) -> None:
        super().__init__(weight, name)
        self.answer = answer

    def score(self, completion: Completion) -> float:
        opened = completion.prompt.rstrip().endswith("<think>")
        text = ("<think>" * opened + completion.text).strip()
        if not (text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1):
            return 0.0
        rest = text.partition("</think>")[2].strip()
        if self.answer == "boxed":
            return float(boxed(rest) is not None)
        once = rest.count("<answer>") == rest.count("</answer>") == 1
        return float(once and rest.startswith("<answer>") and rest.endswith("</answer>"))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


def _items(text: str) -> set[str]:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not (isinstance(items, list) and all(isinstance(item, str | int | float) for item in items)):
        items = [item.strip().lstrip("*•").removeprefix("- ").strip("'\" ") for item in _SEPARATOR.split(text)]
    return {_plain(str(item)) for item in items} - {""}


def one_number(text: str) -> float | None:
    """The number that a completion or a reference gives as its final answer, if it gives just one of ordinary size."""
    text = final_answer(text)
    try:
        numbers = [float(text)]
    except ValueError:
        numbers = [float(number) for number in _numbers(text)]
    return numbers[0] if len(numbers) == 1 and abs(numbers[0]) < 1e100 else None


def _numbers(text: str) -> set[Decimal]:
    found = _NUMBER.findall(text.lower().replace("\N{MINUS SIGN}", "-"))
    return {Decimal(_NUMBER_WORDS.index(word) if word in _NUMBER_WORDS else word.replace(",", "")) for word in found}


def choice(text: str) -> str | None:
    """The letter that a text picks."""
    text = _LATEX_TEXT.sub(r"\1", text)
    for form in _CHOICE_FORMS:
        if letters := form.findall(text):
            return letters[-1].upper()
    return None
