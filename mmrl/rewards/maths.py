"""Mathematical equality, checked by math-verify in subprocesses."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.commitment import Mention, committed
from mmrl.rewards.extract import read_answer, references, short_answer
from mmrl.rewards.formulas import as_latex, find_formulas, same_formula
from mmrl.rewards.markup import plain, tidy
from mmrl.rewards.runtime.pool import WorkerPool
from mmrl.utils.errors import require
from mmrl.utils.worker_process import CallAborted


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
    _scores_each_alone = True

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
        pairs = [_pairs(completion) for completion in completions]
        distinct = list(dict.fromkeys(pair for each in pairs for pair in each if pair[1]))
        results = dict(zip(distinct, self._pool.map("equal", distinct, self.timeout), strict=True))
        self._timeouts += sum(isinstance(results.get(pair), CallAborted) for each in pairs for pair in each)
        return [float(any(results.get(pair) is True for pair in each)) if each else None for each in pairs]

    def take_counts(self) -> dict[str, float]:
        count, self._timeouts = self._timeouts, 0
        return {"timeouts": count}

    def close(self) -> None:
        self._pool.close()


def _pairs(completion: Completion) -> list[tuple[str, str]]:
    """Each reference with the final answer, as LaTeX. An answer that is empty needs no check."""
    pairs, short = [], short_answer(completion)
    for reference in references(completion.sample):
        formula = _reference_formula(reference)
        same = plain if formula is None else tidy  # x and X are different variables
        if same(reference) == same(short):
            answer = formula or reference
        elif formula is None:
            answer = ""
        else:
            answer = _listed(read_answer(completion, find_formulas, as_latex))
        pairs.append((formula or reference, answer and f"\\boxed{{{answer}}}"))
    return pairs


def _reference_formula(reference: str) -> str | None:
    """The formula that a reference comes to. None if it must be matched as text, as "May 5" must."""
    text = as_latex(tidy(reference))
    mentions = committed(text, find_formulas(text))
    if not mentions:
        return None if re.search(r"(?<![\\A-Za-z])[A-Za-z]{2}", text) else text
    return None if mentions[0].start and len(text.split()) < 4 and ":" not in text else _listed(mentions)


def _listed(mentions: list[Mention]) -> str:
    return ", ".join({mention.value: mention.detail for mention in mentions}.values())


class _Checker:
    def __init__(self) -> None:
        logging.disable(logging.WARNING)
        self.equal("\\frac{1}{2}", "0.5")  # the parsers load here, before any timeout starts

    def equal(self, reference: str, answer: str) -> bool:
        return same_formula(reference, answer[len("\\boxed{") : -1] if answer.startswith("\\boxed{") else answer)
