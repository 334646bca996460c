"""A user's own reward function, as it was written for mmrl or for another trainer."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, get_args

from mmrl.records.sample import Sample
from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.runtime import arguments, signatures
from mmrl.rewards.runtime.async_calls import call_each, is_async
from mmrl.rewards.runtime.code import usage_of
from mmrl.rewards.runtime.construct import Made, is_maker
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.rewards.runtime.signatures import Signature
from mmrl.rewards.runtime.validation import as_list, describe
from mmrl.rewards.score import Score
from mmrl.utils.errors import RewardError, require, suggestion


class FunctionReward(Reward):
    """Calls a function, sync or async, as TRL, EasyR1, verl or ms-swift would, or with one ``Completion``.

    The function need only name the arguments that it uses.

    Args:
        function: ``file.py:function``, ``package.module:function``, or in Python the function itself. It may also be a
            class, as ms-swift's rewards are, or a factory that returns the function.
        weight: As for every reward.
        name: Its key in the logs. The default is the function's name.
        kwargs: More keyword arguments for each call, or for the class or the factory.
        signature: Whose calling convention to use. Default: inferred from the names of its parameters.
        timeout: Seconds for one completion, in a subprocess. 0 runs it in the trainer's process, with no timeout.
            Default: 30 for a function given by name, and else 0.
        prefill: Whether its text starts with the ``<think>`` that the chat template opened. Turn it off for a function
            that adds the tag itself.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        weight: float = 1.0,
        name: str | None = None,
        kwargs: dict[str, Any] | None = None,
        signature: Signature | None = None,
        timeout: float | None = None,
        prefill: bool = True,
    ) -> None:
        self._source = UserFunction(function)
        super().__init__(weight, name or self._source.name, self._source.timeout(timeout))
        known = get_args(Signature)
        require(signature in (None, *known), f"signature must be one of {', '.join(known)}, got {signature!r}.")
        self.signature = signature
        self._kwargs = kwargs or {}
        self.prefill = prefill
        self._loaded = False

    def _load(self) -> None:
        if self._loaded:
            return
        function, module = self._source.load()
        self._made = None
        if isinstance(function, type) or (self.signature is None and is_maker(function)):
            self._made, self._kwargs = Made(function, self._kwargs, self.name), {}
            function = self._made.function
        require(
            not isinstance(function, Reward),
            f"{self._source.name} is a Reward, and not a function. List it as {{class_path: module.Class}}.",
        )
        self._function, usage = function, usage_of(function)
        self._may_change, self._chats = self.signature is None, False
        self.signature = self.signature or signatures.detect(function, module, usage, self._kwargs)
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._mentioned = {*self._named, *usage.strings}
        self._renamed: dict[str, str] = {}
        first = next(iter(self._named), "completions")
        if self.signature in ("mmrl", "easyr1", "easyr1_sequential"):  # their first argument is positional
            self._named.pop(first, None)
        elif self.signature in ("verl", "verl_batch"):
            self._renamed = signatures.verl_names(function, self._kwargs, plural=self.signature == "verl_batch")
        elif self.signature == "swift" and "completions" not in self._named:
            self._renamed = {"completions": first}
        self._check_arguments()
        self._loaded = True

    def _check_arguments(self) -> None:
        for name in self._kwargs:
            require(
                self._takes_any or name in self._named,
                f"The reward {self.name!r} takes no argument {name!r}.{suggestion(name, self._named)} "
                "Correct its kwargs.",
            )
        if self.signature not in signatures.WITH_COLUMNS:  # theirs may be columns, which only the data can tell
            blank = Completion("", Sample([]))
            offered = {"verl": arguments.verl_arguments(blank), "verl_batch": arguments.verl_batch_arguments([blank])}
            missing = self._missing(self._with_kwargs(offered.get(str(self.signature), {})))
            require(
                not missing,
                f"The reward {self.name!r}, read as {self.signature}, also takes {missing}. "
                "Give that in its kwargs, or set its signature.",
            )

    def _with_kwargs(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {name: own for name, own in self._renamed.items() if own not in offered}
        return {renamed.get(name, name): value for name, value in offered.items()} | self._kwargs

    def _missing(self, given: Mapping[str, Any]) -> str:
        return ", ".join(name for name, p in self._named.items() if p.default is p.empty and name not in given)

    def _takes_batch(self) -> bool:
        return self.signature not in signatures.ONE_AT_A_TIME or is_async(self._function)

    def _reads_media(self) -> bool:
        takes_columns = self.signature in signatures.WITH_COLUMNS
        return self.signature == "mmrl" or (takes_columns and bool(arguments.MEDIA & self._mentioned))

    def __call__(self, completions: Sequence[Completion]) -> Sequence[Any]:
        self._load()
        if "environments" in self._mentioned and any(e.episode and e.episode.environment is None for e in completions):
            if self._timeout:
                raise RewardError(
                    f"The reward {self.name!r} reads `environments`, which cannot go to its subprocess. Write it as "
                    "{class_path: FunctionReward, init_args: {function: ..., timeout: 0}}."
                )
            return [None] * len(completions)  # mmrl check has played no episode
        if self._made and completions:
            self._made.finish(completions[0].max_new_tokens)
            self._function = self._made.function
        if self.prefill:
            return self._scores(completions)
        sampled = [
            replace(each, text=each.text.removeprefix(each.prefill), prompt=each.prompt + each.prefill, prefill="")
            for each in completions
        ]
        return [
            _shifted(score, len(each.prefill)) for score, each in zip(self._scores(sampled), completions, strict=True)
        ]

    def _scores(self, completions: Sequence[Completion]) -> list[Score]:
        if self.signature in signatures.ONE_AT_A_TIME:
            return list(map(self._as_score, call_each(self._call_one, completions), completions))
        scores: dict[int, Score] = {}
        for rows in self._batches(completions):
            scores |= zip(rows, self._score_batch([completions[row] for row in rows]), strict=True)
        return [scores[row] for row in range(len(completions))]

    def _batches(self, completions: Sequence[Completion]) -> Iterable[list[int]]:
        """Video-R1 calls a reward on one record at a time, and so it reads the first ``problem_type`` for them all."""
        kinds = sorted(name for name in self._mentioned if name.endswith("_type"))
        rows: dict[str, list[int]] = {}
        for row, completion in enumerate(completions):
            rows.setdefault(repr([completion.sample.columns.get(name) for name in kinds]), []).append(row)
        return rows.values()

    def _score_batch(self, completions: Sequence[Completion]) -> list[Score]:
        try:
            scores = self._try_batch(completions)
        except Exception as error:
            guess = self.signature
            if not self._may_change or (other := signatures.second_guess(guess, self._mentioned, error)) is None:
                raise
            self.signature, self._chats = other, other == "trl"
            try:
                scores = self._try_batch(completions)
            except Exception:
                self.signature, self._chats = guess, False
                raise error from None
        self._may_change = False
        return scores

    def _try_batch(self, completions: Sequence[Completion]) -> list[Score]:
        logs = _Logs(len(completions))
        results = as_list(call_each(lambda _: self._call_batch(completions, logs), [0])[0], self.name, completions)
        return [logs.added_to(score, row) for row, score in enumerate(map(self._as_score, results, completions))]

    def _call_one(self, completion: Completion) -> Any:
        if self.signature == "verl":
            return self._call(arguments.verl_arguments(completion, self._mentioned))
        return self._call({}, completion if self.signature == "mmrl" else arguments.easyr1_input(completion))

    def _call_batch(self, completions: Sequence[Completion], logs: "_Logs") -> Any:
        if self.signature == "easyr1":
            return self._call({}, [arguments.easyr1_input(completion) for completion in completions])
        if self.signature == "verl_batch":
            return self._call(arguments.verl_batch_arguments(completions, self._mentioned))
        derived = arguments.derived_columns(completions, self._mentioned)
        if self.signature == "swift":
            return self._call(arguments.swift_arguments(completions) | derived)
        forks = {"vlm_r1": arguments.vlm_r1_arguments, "time_r1": arguments.time_r1_arguments}
        offered = forks.get(str(self.signature), partial(arguments.trl_arguments, chats=self._chats))(completions)
        return self._call(offered | derived | {"log_extra": logs.log_extra, "log_metric": logs.log_metric})

    def _call(self, offered: dict[str, Any], *positional: Any) -> Any:
        given = self._with_kwargs(offered)
        if missing := self._missing(given):
            raise TypeError(f"it takes {missing}, but the arguments on offer are {', '.join(given)}")
        return self._function(*positional, **{k: v for k, v in given.items() if self._takes_any or k in self._named})

    def _as_score(self, result: Any, completion: Completion) -> Score:
        if self.signature == "verl" and isinstance(result, tuple) and result:  # the rest is the scorer's own notes
            result = result[0]
        if not isinstance(result, Mapping):
            return result if isinstance(result, Score) else Score(result)
        key, other = ("overall", "score") if str(self.signature).startswith("easyr1") else ("score", "overall")
        key = other if key not in result and other in result else key
        if key not in result:
            raise RewardError(
                f"The reward {self.name!r} returned a dict of {', '.join(map(str, result)) or 'nothing'} for "
                f"{describe(completion)}. Put the score to train on under {key!r}."
            )
        return Score(result[key], logs={name: value for name, value in result.items() if name != key})


def _shifted(score: Score, by: int) -> Score:
    spans = [
        s if isinstance(s.where, str) else replace(s, where=(s.where[0] + by, s.where[1] + by)) for s in score.spans
    ]
    return replace(score, spans=spans)


class _Logs:
    """What a function logs through TRL's two callbacks during one call."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.columns: dict[str, list[Any]] = {}
        self.metrics: dict[str, list[float]] = {}

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns.setdefault(column, []).extend(values)

    def log_metric(self, name: str, value: float) -> None:
        # Set apart, or a batch's mean accuracy would be taken for each completion's own.
        self.metrics.setdefault(f"metric/{name}", []).append(float(value))

    def added_to(self, score: Score, row: int) -> Score:
        logs = {name: fmean(values) for name, values in self.metrics.items()}
        for name, values in self.columns.items():
            if len(values) != self.count:
                raise ValueError(f"log_extra got {len(values)} values of {name!r} for {self.count} completions")
            logs[name] = values[row]
        return replace(score, logs={**logs, **(score.logs or {})}) if logs else score
