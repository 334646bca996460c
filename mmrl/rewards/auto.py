"""One reward for a dataset that mixes kinds of answer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.choices import Choices
from mmrl.rewards.extract import read_answer, references, short_answer
from mmrl.rewards.formulas import as_latex, find_formulas
from mmrl.rewards.markup import plain, tidy
from mmrl.rewards.maths import MathAnswer
from mmrl.rewards.polarity import yes_or_no
from mmrl.rewards.text import (
    ExactAnswer,
    MultipleChoice,
    NumberAnswer,
    YesNo,
    given_letters,
    given_number,
    given_verdict,
)

# Digits that name something: 007, a date, a telephone number, a version.
_CODE = re.compile(r"0\d+|\d+(?:[-/.]\d+){2,}|\d+-\d+|[A-Z]+-?\d[A-Z\d-]*|\d+[A-Z]{2}[A-Z\d]*")


class AutoAnswer(Reward):
    """Grades each record as its reference and options ask: as a choice, yes or no, a number or formula, or text.

    Args:
        timeout: Seconds for one check of a formula.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(self, timeout: float = 5.0, weight: float = 1.0, name: str | None = None) -> None:
        super().__init__(weight, name)
        self._maths = MathAnswer(timeout, name=self.name)
        graders = (self._maths, MultipleChoice(), YesNo(), NumberAnswer(), ExactAnswer())
        self._graders: dict[type[Reward], Reward] = {type(grader): grader for grader in graders}

    def score(self, completion: Completion) -> float | None:
        return self._grade([completion])[0]

    def __call__(self, completions: Sequence[Completion]) -> Sequence[Any]:
        if getattr(self.score, "__func__", None) is not AutoAnswer.score:  # a user's own must see every completion
            return super().__call__(completions)
        return self._grade(completions)

    def _grade(self, completions: Sequence[Completion]) -> list[float | None]:
        batches: dict[Reward, list[tuple[int, Completion]]] = {}
        for place, completion in enumerate(completions):
            for reference in references(completion.sample):
                single = replace(completion, sample=replace(completion.sample, answer=reference, columns={}))
                batches.setdefault(self._graders[_kind(single, reference)], []).append((place, single))
        scores: list[float | None] = [None] * len(completions)
        for grader, batch in batches.items():
            for (place, _), score in zip(batch, grader([single for _, single in batch]), strict=True):
                scores[place] = max(score or 0.0, scores[place] or 0.0)
        return scores

    def take_counts(self) -> dict[str, float]:
        return self._maths.take_counts()

    def close(self) -> None:
        self._maths.close()


def voted_answer(completion: Completion) -> str | None:
    """The answer that a completion commits to, in one spelling for all who give it. None if it gives no firm one."""
    kind = _kind(completion, next(iter(references(completion.sample)), ""))
    if kind is MultipleChoice:
        return ", ".join(sorted(given_letters(completion, Choices.of(completion.sample)))) or None
    if kind is YesNo:
        return {True: "yes", False: "no", None: None}[given_verdict(completion)]
    if kind is NumberAnswer and (number := given_number(completion)) is not None:
        return str(Fraction(str(number)))
    if kind is MathAnswer:
        return ", ".join(sorted({str(each.value) for each in read_answer(completion, find_formulas, as_latex)})) or None
    return plain(short_answer(completion)) or None


def _kind(completion: Completion, reference: str) -> type[Reward]:
    text, choices = tidy(reference).removesuffix("."), Choices.of(completion.sample)
    if (choices.options or re.fullmatch(r"\(?[A-J]\)?(?:, ?[A-J])*", text)) and choices.reference(reference):
        return MultipleChoice
    if yes_or_no(text) is not None:
        return YesNo
    if _CODE.fullmatch(text):
        return ExactAnswer
    latex = as_latex(text)
    if [formula.detail for formula in find_formulas(latex)] == [latex.strip()] and not latex.isalpha():
        return MathAnswer
    if counted := re.fullmatch(r"[\d,.]+ ([a-z]+)", text):  # "3 cubes" is also "3", but is not "3 balls"
        answer = tidy(short_answer(completion))
        if " " not in answer or counted[1] in answer:
            return NumberAnswer
    return ExactAnswer
