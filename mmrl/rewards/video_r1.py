"""The five kinds of problem in Video-R1-260k."""

from collections.abc import Callable
from functools import cache
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import free_text, references
from mmrl.rewards.ocr import OCRAnswer
from mmrl.rewards.text import ExactAnswer, MultipleChoice, NumberAnswer, given_number, one_number
from mmrl.utils.errors import RewardError
from mmrl.utils.internal_errors import needed


class VideoR1Answer(Reward):
    """Scores each record as its problem type asks, from 0 to 1.

    ``multiple choice``: the same option. ``numerical``: equal to two decimals. ``OCR``: 1 - word error rate.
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
        return scorer(completion) if references(sample) else None


def _multiple_choice(completion: Completion) -> float | None:
    score = MultipleChoice().score(completion)
    return ExactAnswer().score(completion) if score is None else score


def _targets(completion: Completion) -> list[float]:
    return [number for number in map(one_number, references(completion.sample)) if number is not None]


def _numerical(completion: Completion) -> float | None:
    number, targets = given_number(completion), _targets(completion)
    if not targets:  # such as 3:45 or 2x, which no answer could otherwise get right
        return NumberAnswer().score(completion) or ExactAnswer().score(completion)
    return float(number is not None and any(round(number, 2) == round(target, 2) for target in targets))


def _regression(completion: Completion) -> float:
    number = given_number(completion)
    if number is None:
        return 0.0
    return max([0.0, *(1 - abs(number - target) / (abs(target) + 1e-9) for target in _targets(completion))])


@cache
def _rouge() -> Any:
    with needed("rouge-score", "Scoring a free-form answer"):
        from rouge_score import rouge_scorer, tokenizers

    # Left to make its own tokenizer, it logs a line through absl, which then configures the root logger.
    stemming = tokenizers.DefaultTokenizer(use_stemmer=True)
    return rouge_scorer.RougeScorer(["rouge1", "rouge2", "rougeL"], tokenizer=stemming)


def _free_form(completion: Completion) -> float:
    answer = free_text(completion)
    scores = (_rouge().score(reference, answer) for reference in references(completion.sample, whole=True))
    return max(sum(score.fmeasure for score in each.values()) / 3 for each in scores)


_SCORERS: dict[str, Callable[[Completion], float | None]] = {
    "multiple choice": _multiple_choice,
    "numerical": _numerical,
    "ocr": OCRAnswer("word").score,
    "free-form": _free_form,
    "regression": _regression,
}
