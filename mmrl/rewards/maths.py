"""Mathematical equality, checked by math-verify in subprocesses."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.extract import after_reasoning, boxed, reference_answer
from mmrl.rewards.runtime.pool import WorkerPool
from mmrl.utils.errors import require
from mmrl.utils.internal_errors import needed
from mmrl.utils.worker_process import CallAborted

# A word, Markdown, a line break, or a sign that is not plain arithmetic.
_NOT_A_FORMULA = re.compile(r"[A-Za-z]{2}|\*\*|[^A-Za-z0-9 +\-*/^=<>().,\[\]]")


class MathAnswer(Reward):
    """1 if the final answer is mathematically equal to the reference, such as ``0.5`` and ``\\frac{1}{2}``.

    A check that times out has its process killed, scores 0 and is counted in ``timeouts``. A large batch is
    spread over this rank's cores, and each distinct pair of final answer and reference is checked once.

    Args:
        timeout: Seconds for one check, counted from when it starts.
        weight: As for every reward.
        name: As for every reward.
    """

    scores_tokens = False

    def __init__(self, timeout: float = 5.0, weight: float = 1.0, name: str | None = None) -> None:
        super().__init__(weight, name)
        require(0 < timeout < math.inf, f"timeout must be positive and finite, got {timeout}. Try 5.")
        self.timeout = timeout
        self._timeouts = 0
        # Its own, so that it is just as safe when a user's reward calls it.
        self._pool = WorkerPool(_Checker, self.name)

    def score(self, completion: Completion) -> float | None:
        return self._grade([completion])[0]

    def __call__(self, completions: Sequence[Completion]) -> Sequence[Any]:
        if getattr(self.score, "__func__", None) is not MathAnswer.score:  # a user's own must see every completion
            return super().__call__(completions)
        return self._grade(completions)

    def _grade(self, completions: Sequence[Completion]) -> list[float | None]:
        pairs = [_pair(completion) for completion in completions]
        distinct = list(dict.fromkeys(filter(None, pairs)))
        results = dict(zip(distinct, self._pool.map("equal", distinct, self.timeout), strict=True))
        self._timeouts += sum(isinstance(results[pair], CallAborted) for pair in pairs if pair)
        return [float(results[pair] is True) if pair else None for pair in pairs]

    def take_counts(self) -> dict[str, float]:
        count, self._timeouts = self._timeouts, 0
        return {"timeouts": count}

    def close(self) -> None:
        self._pool.close()


def _pair(completion: Completion) -> tuple[str, str] | None:
    """The reference and the final answer, or None if there is no reference."""
    reference = reference_answer(completion.sample)
    if reference is None:
        return None
    text = after_reasoning(completion.text)
    inside = boxed(text)
    return reference, text if inside is None else f"\\boxed{{{inside}}}"


class _Checker:
    def __init__(self) -> None:
        logging.disable(logging.WARNING)
        self.equal("\\frac{1}{2}", "0.5")  # the parsers load here, before any timeout starts

    def equal(self, reference: str, answer: str) -> bool:
        with needed("math-verify", "The reward MathAnswer"):
            from math_verify import parse, verify

        expected = parse(f"\\boxed{{{reference}}}", parsing_timeout=None)
        # A bare formula, such as \sqrt{2} or 2x + 1, is only read as LaTeX once it is marked as such. Read as prose,
        # one of its numbers would be taken for the answer.
        if not any(mark in answer for mark in ("$", "\\boxed", "\\(", "\\[")):
            bare = answer.strip().removesuffix(".")
            if bare == reference or not _NOT_A_FORMULA.search(bare):
                answer = f"\\boxed{{{bare}}}"
            elif "\\" in answer:
                answer = f"${answer}$"
        return bool(verify(expected, parse(answer, parsing_timeout=None), timeout_seconds=None))
