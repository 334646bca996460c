"""Ties the rows that routers see to the tokens of prompts and completions, to replay, count or record their choices.

A path says with ``routed`` where it has put each token. That does nothing outside the other contexts here.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.paths.base import Group
from mmrl.policy.routers import Router, find_routers, forcing
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload

T = TypeVar("T")


class Span(NamedTuple):
    """The rows of a pass that hold a prompt, or all of a completion but its last token, which predicts nothing.

    Attributes:
        rows: Their place in the flattened batch.
        prompt: The prompt.
        completion: The completion, or None for the prompt itself.
        copies: How many sequences these rows stand for.
    """

    rows: slice
    prompt: Prompt
    completion: Int[Tensor, "token"] | None
    copies: int


class Observer(Protocol):
    """Reads the routers."""

    def over(self, spans: list[Span]) -> AbstractContextManager[None]:
        """Entered for one call of the model."""


_replayed: ContextVar[tuple[list[Router], torch.device] | None] = ContextVar("replayed", default=None)
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_forced: ContextVar[tuple[list[Router], Tensor, Tensor] | None] = ContextVar("forced", default=None)


def replaying(policy: Any) -> AbstractContextManager[None]:
    """Within this, the policy's tokens go to the experts that the sampler chose, wherever it recorded those."""
    routers = find_routers(policy.model)
    return _setting(_replayed, (routers, policy.device) if routers else None)


def observed_by(observer: Observer | None) -> AbstractContextManager[None]:
    """Within this, the observer is told of each call of the model."""
    return _setting(_observer, observer)


@contextmanager
def routed(groups: Sequence[Group], starts: Sequence[int]) -> Iterator[None]:
    """Around a path's call of the model.

    Args:
        groups: What the call runs. A prompt that is there once for each completion is a group for each.
        starts: Group by group, where the prompt and then each completion starts, in the flattened batch.
    """
    replayed, observer = _replayed.get(), _observer.get()
    spans = list(_spans(groups, iter(starts))) if replayed or observer else []
    with ExitStack() as contexts:
        if replayed and (recorded := _recorded(spans)):
            forced = (replayed[0], upload(recorded[0], replayed[1]), upload(recorded[1], replayed[1]))
            contexts.enter_context(_setting(_forced, forced))
            contexts.enter_context(forcing(*forced))
        if observer:
            contexts.enter_context(observer.over(spans))
        yield


def checkpoint_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The ``context_fn`` of gradient checkpointing: a layer is recomputed with the choices of its own forward pass."""
    forced = _forced.get()
    return nullcontext(), forcing(*forced) if forced else nullcontext()


def _spans(groups: Sequence[Group], starts: Iterator[int]) -> Iterator[Span]:
    for group in groups:
        start = next(starts)
        yield Span(slice(start, start + len(group.prompt)), group.prompt, None, len(group.completions))
        for tail in group.tails:
            start = next(starts)
            yield Span(slice(start, start + max(0, len(tail) - 1)), group.prompt, tail.ids, 1)


def _recorded(spans: list[Span]) -> tuple[Tensor, Tensor] | None:
    """The choices for each row, and whether they are known."""
    found = [
        (span.rows, choices)
        for span in spans
        if (routes := span.prompt.routes)
        and (choices := routes.prompt if span.completion is None else routes.of(span.completion)) is not None
    ]
    if not found:
        return None
    length, like = max(rows.stop for rows, _ in found), found[0][1]
    whole, known = like.new_zeros(length, *like.shape[1:]), like.new_zeros(length, dtype=torch.bool)
    for rows, choices in found:
        whole[rows], known[rows] = choices, True
    return whole, known


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)
