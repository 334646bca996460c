"""The five kinds of problem in Video-R1-260k."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import after_reasoning, final_answer
from mmrl.rewards.text import choice, one_number
from mmrl.utils.errors import RewardError
from mmrl.utils.internal_errors import needed


class VideoR1Answer(Reward):
    """Scores each record as its problem type asks, from 0 to 1.

    ``multiple choice``: the same letter. ``numerical``: equal to two decimals. ``OCR``: 1 - word error rate.
    ``free-form``: the mean F-measure of ROUGE-1, ROUGE-2 and ROUGE-L. ``regression``: 1 - relative error.

    Args:
        column: The field that holds the type.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(self, column: str = "problem_type", weight: float = 1.0, name: str | None = "video_r1_answer") -> None:
        super().__init__(weight, name)
        self.column = column

    def score(self, completion: Completion) -> float | None:
        sample = completion.sample
        kind = sample.columns.get(self.column)
        scorer = _SCORERS.get(str(kind).strip().lower())
        if scorer is None:
            raise RewardError(
                f"{sample.where}: its {self.column!r} is {kind!r:.60}, which {self.name!r} cannot score. "
                f"Set it to one of {', '.join(_SCORERS)}."
            )
        if sample.answer is None:
            return None
        return scorer(after_reasoning(completion.text), after_reasoning(sample.answer))


def _multiple_choice(answer: str, reference: str) -> float:
    answer, reference = final_answer(answer), final_answer(reference)
    letter = choice(reference)
    return float(answer == reference if letter is None else choice(answer) == letter)


def _numerical(answer: str, reference: str) -> float:
    number, target = one_number(answer), one_number(reference)
    if target is None:  # such as 1/2 or 3:45, which no answer could otherwise get right
        return float(final_answer(answer) == final_answer(reference))
    return float(number is not None and round(number, 2) == round(target, 2))


def _regression(answer: str, reference: str) -> float:
    number, target = one_number(answer), one_number(reference)
    if number is None or target is None:
        return 0.0
    return max(0.0, 1 - abs(number - target) / (abs(target) + 1e-9))


def _ocr(answer: str, reference: str) -> float:
    words, expected = answer.split(), reference.split()
    if len(words) > 2 * len(expected):  # the extra words alone use up the score
        return 0.0
    edits = list(range(len(expected) + 1))
    for count, word in enumerate(words, 1):
        above, edits = edits, [count]
        for place, wanted in enumerate(expected):
            edits.append(min(above[place] + (word != wanted), above[place + 1] + 1, edits[place] + 1))
    return max(0.0, 1 - edits[-1] / max(1, len(expected)))


@cache
def _rouge() -> Any:
    with needed("rouge-score", "Scoring a free-form answer"):
        from rouge_score import rouge_scorer, tokenizers

    # Left to make its own tokenizer, it logs a line through absl, which then configures the root logger.
    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)
    return rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=stemming)


def _free_form(answer: str, reference: str) -> float:
    return sum(score.fmeasure for score in _rouge().score(reference, answer).values()) / 3


_SCORERS: dict[str, Callable[[str, str], float]] = {
    "multiple choice": _multiple_choice,
    "numerical": _numerical,
    "ocr": _ocr,
    "free-form": _free_form,
    "regression": _regression,
}
