"""A user's own verifier, which points at the wrong parts of a completion."""

from collections.abc import Callable, Sequence
from typing import Any

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.runtime.async_calls import call_each, is_async
from mmrl.rewards.runtime.failures import Failures
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.rewards.runtime.validation import describe
from mmrl.rewards.score import Score, Span
from mmrl.utils.errors import RewardError, brief


class SpanJudge(Reward):
    """Gives -1 to each token that a judge flags, for a credit rule to act on. It adds nothing to the total.

    A judge that raises flags nothing. That is counted in ``failures``, and the first time brings a warning.

    Args:
        judge: ``file.py:function``, or in Python the function itself, sync or async. It takes a ``Completion``, and
            returns a list of the wrong parts, as quotes or ``(start, end)`` pairs.
        name: Its key in the logs and in ``Rollouts.token_rewards``.
        timeout: Seconds for one completion, in a subprocess. 0 runs it in the trainer's process, with no timeout.
            Default: 30 for ``file.py:function``, and else 0.
    """

    judges_answer = False
    _has_total = False
    _scores_each_alone = True

    def __init__(self, judge: str | Callable[..., Any], name: str = "span_judge", timeout: float | None = None) -> None:
        self._source = UserFunction(judge)
        super().__init__(name=name, timeout=self._source.timeout(timeout))
        self._failures = Failures()

    def _load(self) -> None:
        self._source.load()

    def _takes_batch(self) -> bool:
        return is_async(self._source.load()[0])

    def __call__(self, completions: Sequence[Completion]) -> list[Score]:
        verdicts = call_each(self._source.load()[0], completions, keep_errors=True)
        return [self._flagged(flags, completion) for flags, completion in zip(verdicts, completions, strict=True)]

    def _flagged(self, flags: Any, completion: Completion) -> Score:
        if isinstance(flags, Exception):
            self._failures.add(
                f"The judge of {self.name!r} raised {brief(flags)}, on {describe(completion)}. Such completions have "
                f"nothing flagged, and are counted in reward/{self.name}/failures."
            )
            return Score()
        if isinstance(flags, str | dict) or not (flags is None or hasattr(flags, "__iter__")):
            raise RewardError(
                f"The judge of {self.name!r} returned {flags!r:.60} for {describe(completion)}. "
                "Return a list of quotes or (start, end) pairs."
            )
        spans = [Span(where, -1.0) for where in (() if flags is None else flags)]
        return Score(spans=spans, logs={"spans": len(spans)})

    def take_counts(self) -> dict[str, float]:
        return self._failures.take_counts()
