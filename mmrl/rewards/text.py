"""Rewards that compare text."""

import json
import re
from fractions import Fraction
from typing import Literal

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.choices import Choices
from mmrl.rewards.commitment import Mention, committed, is_firm
from mmrl.rewards.extract import (
    boxed,
    breaks_off,
    final_answer,
    free_text,
    given_answer,
    opens_reasoning,
    read_answer,
    reference_answer,
    references,
    short_answer,
    tagged,
)
from mmrl.rewards.markup import plain, tidy, unstyled
from mmrl.rewards.numbers import find_numbers, same_number
from mmrl.rewards.polarity import find_yes_no, restated, yes_or_no

_SEPARATOR = re.compile(r"[,;\n\[\]{}]")


class ExactAnswer(Reward):
    """1 if the final answer equals the reference, apart from letter case, spacing, markup and a closing full stop."""

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        expected = set(map(plain, references(completion.sample)))
        if not expected:
            return None
        return float(plain(short_answer(completion)) in expected or plain(free_text(completion)) in expected)


class NumberAnswer(Reward):
    """1 if the final answer gives the reference number, in digits or words, and with the same unit if both have one.

    It does not apply to a record whose reference is not one number.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        expected = [number for text in references(completion.sample) if (number := _number_in(text))]
        if not expected:
            return None
        found = read_answer(completion, find_numbers)
        return float(any(bool(found) and all(same_number(each, number) for each in found) for number in expected))


class MultipleChoice(Reward):
    """1 if the final answer picks the reference's option, or all of its options, by letter or by text.

    It does not apply if the reference is not a choice.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        choices = Choices.of(completion.sample)
        expected = [letters for text in references(completion.sample) if (letters := choices.reference(text))]
        if not expected:
            return None
        return float(given_letters(completion, choices) in expected)


class YesNo(Reward):
    """1 if the final answer and the reference both say yes, or both say no. True and false count as these.

    It does not apply to other references.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        options = Choices.of(completion.sample)
        if len(options.verdicts) == 2:  # so "A" may be a yes
            return MultipleChoice().score(completion)
        texts = [tidy(text) for text in references(completion.sample)]
        expected = {yes_or_no(re.split("[,.!]", text)[0]) for text in texts} - {None}
        return float(given_verdict(completion) in expected) if expected else None


class SetMatch(Reward):
    """The F1 score between the answer's items and the reference's, in any order and letter case.

    Each is a JSON list, or has commas, semicolons or line breaks between its items.
    """

    scores_tokens = False

    def score(self, completion: Completion) -> float | None:
        reference = reference_answer(completion.sample)
        if not reference:
            return None
        answer = given_answer(completion)
        found, expected = _items(answer), _items(reference)
        if not (found or expected):  # an empty list is right, but saying nothing is not
            return float(bool(answer))
        return 2 * len(found & expected) / (len(found) + len(expected))


class Format(Reward):
    """1 if the completion is one ``<think>`` element and then an answer that is not empty.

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
        opened = opens_reasoning(completion.prompt)
        text = ("<think>" * opened + completion.text).strip()
        if not (text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1):
            return 0.0
        rest = text.partition("</think>")[2].strip()
        if self.answer == "boxed":
            return float(bool(tidy(boxed(rest) or "")))
        once = rest.count("<answer>") == rest.count("</answer>") == 1
        whole = once and rest.startswith("<answer>") and rest.endswith("</answer>")
        return float(whole and bool(tidy(tagged(rest) or "")))


def given_verdict(completion: Completion) -> bool | None:
    """Whether a completion commits to yes or to no."""
    text = tidy(given_answer(completion))
    if not find_yes_no(text):
        firm = is_firm("", text) and (text.endswith(".") or not breaks_off(completion, text))
        return restated(text, completion.sample.question) if firm else None
    verdicts = {bool(mention.value) for mention in read_answer(completion, find_yes_no)}
    return verdicts.pop() if len(verdicts) == 1 else None


def given_letters(completion: Completion, choices: Choices) -> set[str]:
    """The letters of the options that a completion commits to."""
    found = {str(mention.value) for mention in read_answer(completion, choices.find)}
    if not found and choices.verdicts and not choices.find(tidy(given_answer(completion))):
        return set(choices.verdicts.get(given_verdict(completion), ""))
    return found


def _items(text: str) -> set[str]:
    text = unstyled(text)
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not (isinstance(items, list) and all(isinstance(item, str | int | float) for item in items)):
        items = [item.strip().lstrip("*•").removeprefix("- ").strip("'\" ") for item in _SEPARATOR.split(text)]
    return {plain(str(item)) for item in items} - {""}


def _number_in(text: str) -> Mention | None:
    text = tidy(text)
    return _single(committed(text, find_numbers(text)))


def _single(numbers: list[Mention]) -> Mention | None:
    return numbers[0] if numbers and all(same_number(number, numbers[0]) for number in numbers) else None


def _as_float(number: Mention | None) -> float | None:
    return float(number.value) if number and isinstance(number.value, Fraction) and abs(number.value) < 1e100 else None


def one_number(text: str) -> float | None:
    """The number that a text gives as its final answer, if it gives just one of ordinary size."""
    return _as_float(_number_in(final_answer(text)))


def given_number(completion: Completion) -> float | None:
    """The number that a completion commits to, if it is of ordinary size."""
    return _as_float(_single(read_answer(completion, find_numbers)))


def choice(text: str) -> str | None:
    """The letter that a text picks."""
    text = tidy(text)
    letters = {str(mention.value) for mention in committed(text, Choices({}).find(text))}
    return letters.pop() if len(letters) == 1 else None
