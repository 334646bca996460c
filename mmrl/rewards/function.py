"""A user's own reward function, as it was written for mmrl or for another trainer."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, get_args

from mmrl.records.sample import Sample
from mmrl.rewards.base import Completion, Reward
from mmrl.rewards.runtime import signatures
from mmrl.rewards.runtime.async_calls import call_each, is_async
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.rewards.runtime.signatures import Signature
from mmrl.rewards.runtime.validation import as_list, describe
from mmrl.rewards.score import Score
from mmrl.utils.errors import ConfigError, RewardError, brief, require, suggestion

_MEDIA = ("image", "images", "videos")


class FunctionReward(Reward):
    """Calls a function, sync or async, as TRL, EasyR1, verl or ms-swift would, or with one ``Completion``.

    The function need only name the arguments that it uses.

    Args:
        function: ``file.py:function``, or in Python the function itself. ms-swift's rewards are classes.
        weight: As for every reward.
        name: Its key in the logs. The default is the function's name.
        kwargs: More keyword arguments for each call, or for a class's constructor.
        signature: Whose calling convention to use. Default: inferred from the names of its parameters.
        timeout: Seconds for one completion, in a subprocess. 0 runs it in the trainer's process, with no timeout.
            Default: 30 for ``file.py:function``, and else 0.
    """

    def __init__(
        self,
        function: str | Callable[..., Any],
        weight: float = 1.0,
        name: str | None = None,
        kwargs: dict[str, Any] | None = None,
        signature: Signature | None = None,
        timeout: float | None = None,
    ) -> None:
        self._source = UserFunction(function)
        super().__init__(weight, name or self._source.name, self._source.timeout(timeout))
        known = get_args(Signature)
        require(signature in (None, *known), f"signature must be one of {', '.join(known)}, got {signature!r}.")
        self.signature = signature
        self._kwargs = kwargs or {}
        self._loaded = False

    def _load(self) -> None:
        if self._loaded:
            return
        function, module = self._source.load()
        if isinstance(function, type):
            function, self._kwargs = self._construct(function), {}
        require(
            not isinstance(function, Reward),
            f"{self._source.name} is a Reward, and not a function. List it as {{class_path: module.Class}}.",
        )
        self._function = function
        self.signature = self.signature or signatures.detect(function, module)
        parameters = inspect.signature(function).parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        if self.signature in ("mmrl", "easyr1", "easyr1_sequential"):  # their first argument is positional
            self._named = dict(list(self._named.items())[1:])
        self._check_arguments()
        self._loaded = True

    def _construct(self, cls: type) -> Callable[..., Any]:
        try:
            made = cls(**self._kwargs)
        except Exception as error:
            raise ConfigError(f"Making the reward {self.name!r} raised {brief(error)}. Check its kwargs.") from error
        require(callable(made), f"The reward class {cls.__name__} cannot be called. Give it a __call__ method.")
        return made

    def _check_arguments(self) -> None:
        for name in self._kwargs:
            require(
                self._takes_any or name in self._named,
                f"The reward {self.name!r} takes no argument {name!r}.{suggestion(name, self._named)} "
                "Correct its kwargs.",
            )
        if self.signature not in ("trl", "swift"):  # theirs may be columns, which only the data can tell
            blank = Completion("", Sample([]))
            offered = {"verl": signatures.verl_arguments(blank), "verl_batch": signatures.verl_batch_arguments([blank])}
            missing = self._missing({**offered.get(str(self.signature), {}), **self._kwargs})
            require(
                not missing,
                f"The reward {self.name!r}, read as {self.signature}, also takes {missing}. "
                "Give that in its kwargs, or set its signature.",
            )

    def _missing(self, arguments: Mapping[str, Any]) -> str:
        return ", ".join(name for name, p in self._named.items() if p.default is p.empty and name not in arguments)

    def _takes_batch(self) -> bool:
        return self.signature not in signatures.ONE_AT_A_TIME or is_async(self._function)

    def _reads_media(self) -> bool:
        return self.signature == "mmrl" or any(name in self._named for name in _MEDIA)

    def __call__(self, completions: Sequence[Completion]) -> Sequence[Any]:
        self._load()
        logs = _Logs(len(completions))
        if self.signature in signatures.ONE_AT_A_TIME:
            results: Sequence[Any] = call_each(self._call_one, completions)
        else:
            results = as_list(call_each(lambda _: self._call_batch(completions, logs), [0])[0], self.name, completions)
        scores = [self._as_score(result, each) for result, each in zip(results, completions, strict=True)]
        return [logs.added_to(score, row) for row, score in enumerate(scores)]

    def _call_one(self, completion: Completion) -> Any:
        if self.signature == "verl":
            return self._call(signatures.verl_arguments(completion))
        return self._call({}, completion if self.signature == "mmrl" else signatures.easyr1_input(completion))

    def _call_batch(self, completions: Sequence[Completion], logs: "_Logs") -> Any:
        if self.signature == "easyr1":
            return self._call({}, [signatures.easyr1_input(completion) for completion in completions])
        if self.signature == "verl_batch":
            return self._call(signatures.verl_batch_arguments(completions))
        media = {name: value for name, value in signatures.media_arguments(completions).items() if name in self._named}
        if self.signature == "swift":
            return self._call(media | signatures.swift_arguments(completions))
        loggers = {"log_extra": logs.log_extra, "log_metric": logs.log_metric}
        return self._call(media | signatures.trl_arguments(completions) | loggers)

    def _call(self, offered: dict[str, Any], *positional: Any) -> Any:
        arguments = offered | self._kwargs
        if missing := self._missing(arguments):
            raise TypeError(f"it takes {missing}, but the arguments on offer are {', '.join(arguments)}")
        return self._function(
            *positional, **{k: v for k, v in arguments.items() if self._takes_any or k in self._named}
        )

    def _as_score(self, result: Any, completion: Completion) -> Score:
        if not isinstance(result, Mapping):
            return result if isinstance(result, Score) else Score(result)
        key = "overall" if str(self.signature).startswith("easyr1") else "score"
        if key not in result:
            raise RewardError(
                f"The reward {self.name!r} returned a dict of {', '.join(map(str, result)) or 'nothing'} for "
                f"{describe(completion)}. Put the score to train on under {key!r}."
            )
        return Score(result[key], logs={name: value for name, value in result.items() if name != key})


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
