"""A reward for reading text off an image."""

from typing import Literal

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import free_text, references
from mmrl.utils.errors import require
from mmrl.utils.internal_errors import needed


class OCRAnswer(Reward):
    """1 minus the error rate, and at least 0: the edits that turn the answer into the reference, over its length.

    Any run of white space counts as one space.

    Args:
        unit: What is counted. Scripts that have no spaces need ``character``.
        ignore_case: Whether capitals equal small letters.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(
        self,
        unit: Literal["character", "word"] = "character",
        ignore_case: bool = False,
        weight: float = 1.0,
        name: str | None = "ocr_answer",
    ) -> None:
        super().__init__(weight, name)
        require(unit in ("character", "word"), f"unit must be character or word, got {unit!r}.")
        self.unit, self.ignore_case = unit, ignore_case

    def score(self, completion: Completion) -> float | None:
        with needed("rapidfuzz", "Scoring by error rate"):
            from rapidfuzz.distance import Levenshtein

        found = self._units(free_text(completion))
        scores = (
            max(0.0, 1 - Levenshtein.distance(found, expected, score_cutoff=len(expected)) / len(expected))
            for expected in map(self._units, references(completion.sample, whole=True))
        )
        return max(scores, default=None)

    def _units(self, text: str) -> list[str]:
        words = (text.casefold() if self.ignore_case else text).split()
        return words if self.unit == "word" else list(" ".join(words))
