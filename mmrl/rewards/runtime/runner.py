"""Calls a reward, in this process or with a timeout in a subprocess, and names the record on which it fails."""

import math
import sysconfig
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pickle import PicklingError

from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.runtime.pool import reward_worker
from mmrl.rewards.runtime.purpose import grades_answers
from mmrl.rewards.runtime.validation import as_list, as_score, describe
from mmrl.rewards.score import Score
from mmrl.utils.errors import ConfigError, RewardError, brief
from mmrl.utils.internal_errors import InternalError
from mmrl.utils.worker_process import CallAborted

_NOT_USER_CODE = (str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
# Completions tried one at a time, to find the record on which a batch failed.
_MAX_RETRIES = 256
# A batch that times out is split into this many parts. Each level of splitting costs one more timeout.
_PARTS = 16
# How many times slower than of late a reward may be on a batch, on top of its timeout.
_SLACK = 3
# A reward that has lost this many completions, and scored none, is broken and not unlucky.
_MAX_LOST = 8


class _NeverWorks(RewardError):
    """Every call so far has timed out or crashed."""


class Runner:
    """Runs a reward in this process."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        reward._load()

    def scores(self, completions: Sequence[Completion]) -> list[Score]:
        """A checked score for each completion."""
        reward = self.reward
        try:
            results = reward(completions)
        except (InternalError, ConfigError, RewardError):
            raise
        except (Exception, SystemExit) as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_USER_CODE)]
            place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
            did = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"raised {brief(error)}"
            raise RewardError(
                f"The reward {reward.name!r} {did}{place}, on {self._culprit(completions, error)}. "
                "Fix the reward, or have it return None where it does not apply."
            ) from error
        results = as_list(results, reward.name, completions)
        return [as_score(result, reward, completion) for result, completion in zip(results, completions, strict=True)]

    def _culprit(self, completions: Sequence[Completion], error: BaseException) -> str:
        if len(completions) == 1:
            return describe(completions[0])
        for completion in completions[:_MAX_RETRIES]:
            try:
                self.reward([completion])
            except (Exception, SystemExit) as again:
                if brief(again) == brief(error):
                    return describe(completion)
        return f"the batch that starts at {completions[0].sample.where}"

    def scores_and_counts(self, completions: Sequence[Completion]) -> tuple[list[Score], dict[str, float]]:
        return self.scores(completions), self.take_counts()

    def needs(self) -> tuple[bool, bool]:
        """Whether the reward takes a batch at once, and whether it reads media."""
        return self.reward._takes_batch(), self.reward._reads_media()

    def grades_answers(self) -> bool:
        return grades_answers(self.reward)

    def take_counts(self) -> dict[str, float]:
        return self.reward.take_counts()

    def close(self) -> None:
        self.reward.close()


class TimedRunner:
    """Runs a reward in a subprocess. A completion that times out gets the worst score, and is counted."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward
        self._worker = reward_worker(partial(Runner, reward), reward.name)
        try:
            self._takes_batch, self._reads_media = self._worker.call("needs", timeout=60)
        except PicklingError as error:
            raise ConfigError(
                f"The reward {reward.name!r} has a timeout, so it runs in a subprocess, but it cannot be pickled: "
                f"{error}. Set its timeout to 0, or have it make that object on first use."
            ) from error
        self._counts: Counter[str] = Counter(timeouts=0)
        self._recent: deque[tuple[float, int]] = deque(maxlen=_PARTS)
        self._warned = self._has_worked = False
        self._lost = 0

    def scores(self, completions: Sequence[Completion]) -> list[Score]:
        """A checked score for each completion."""
        if not self._reads_media:
            completions = [completion._without_media() for completion in completions]
        if self._takes_batch:
            scores: Sequence[Score | None] = self._try(completions) or self._score_around_timeouts(completions)
        else:
            scores = [alone[0] if (alone := self._try([completion])) else None for completion in completions]
        self._counts["timeouts"] += sum(score is None for score in scores)
        # Never better than what another completion got, or a policy could learn to hang its checker.
        totals = [0.0, *(score.total for score in scores if score and score.total is not None)]
        worst = min(totals, key=lambda total: total * self.reward.weight) if self.reward._has_total else None
        return [score or Score(worst, tokens={}) for score in scores]

    def _try(self, completions: Sequence[Completion]) -> list[Score] | None:
        """The scores, or None after a timeout or a crash."""
        pace = sum(took for took, _ in self._recent) / max(1, sum(count for _, count in self._recent))
        timeout = self.reward._timeout + _SLACK * pace * (len(completions) - 1)
        try:
            scores, counts = self._worker.call("scores_and_counts", completions, timeout=timeout)
        except CallAborted as aborted:
            if len(completions) == 1:
                self._warn(completions[0])
                self._stop_if_broken(completions[0], aborted.exit_status)
            return None
        self._has_worked = True
        self._counts.update(counts)
        self._recent.append((self._worker.last_seconds, len(completions)))
        return scores

    def _score_around_timeouts(self, completions: Sequence[Completion]) -> Sequence[Score | None]:
        """Score a batch that timed out: because of some completions, or only because it is large."""
        if len(completions) == 1:
            return [None]
        self._recent.clear()  # the search measures the pace anew
        timed_out = set(self._search(completions, range(len(completions))))
        healthy = [each for row, each in enumerate(completions) if row not in timed_out]
        # Another completion stands in for each, since a function may compare them, or count on whole groups.
        of_group = {each.group: each for each in healthy}
        scores = healthy and self._try(
            [of_group.get(each.group, healthy[0]) if row in timed_out else each for row, each in enumerate(completions)]
        )
        if not scores:
            self._warn(completions[0])
        return [scores[row] if scores and row not in timed_out else None for row in range(len(completions))]

    def _search(self, completions: Sequence[Completion], rows: range) -> list[int]:
        """Those of the rows that time out on their own."""
        timed_out = []
        size = math.ceil(len(rows) / _PARTS)
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            try:
                if self._try([completions[row] for row in part]) is None:
                    timed_out += list(part) if len(part) == 1 else self._search(completions, part)
            except _NeverWorks:
                raise
            except RewardError:  # it may only need a whole batch; a real error is raised again on that
                continue
        return timed_out

    def grades_answers(self) -> bool:
        return self._worker.call("grades_answers", timeout=60)

    def _stop_if_broken(self, completion: Completion, exit_status: int | None) -> None:
        self._lost += 1
        if self._lost >= _MAX_LOST and not self._has_worked:
            did = "timed out" if exit_status is None else f"ended its process with status {exit_status}"
            raise _NeverWorks(
                f"The reward {self.reward.name!r} has scored none of its first {self._lost} completions: it {did} on "
                f"{describe(completion)}. Fix the reward, or if it is only slow, raise its timeout."
            )

    def _warn(self, completion: Completion) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"The reward {self.reward.name!r} ran past {self.reward._timeout:g} s, or out of stack or memory, on "
                f"{describe(completion)}. Such completions get the worst score, and are counted in "
                f"reward/{self.reward.name}/timeouts. If the reward is only slow, raise its timeout.",
                stacklevel=1,
            )

    def take_counts(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter(timeouts=0)
        return dict(counts)

    def close(self) -> None:
        self._worker.close()
