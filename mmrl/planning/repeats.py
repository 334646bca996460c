"""Runs work of one shape once, and counts its cost again each time that it repeats."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from mmrl.planning.ledger import Cost, Ledger
from mmrl.policy.policy import Policy, Scores
from mmrl.records.rollouts import Rollouts

T = TypeVar("T")


class Repeats:
    """Each method takes the function that it wraps, and then that function's arguments.

    Args:
        ledger: Where costs are counted.
        last_differs: Whether an update's last micro-batch does more than the others, as when gradients are all-reduced.
    """

    def __init__(self, ledger: Ledger, last_differs: bool) -> None:
        self.ledger = ledger
        self.last_differs = last_differs
        self._costs: dict[Hashable, Cost] = {}
        self._features: dict[Hashable, list[tuple[torch.Size, torch.dtype]]] = {}
        self._update: Hashable = None
        self._first = False
        self._micro_batch: tuple[Hashable, ...] = ()

    def once(self, key: Hashable, work: Callable[[], T], instead: Callable[[], Any] = lambda: None) -> T:
        """Do the work, unless some with this key has been done. Then ``instead`` makes up its result."""
        ledger, held = self.ledger, self.ledger.held
        with ledger.apart() as cost:
            result = instead() if key in self._costs else work()
        ledger.cost.add(self._costs.setdefault(key, replace(cost, peak=cost.peak - held)), held)
        return result

    def encode(self, encode: Callable[..., Sequence[Tensor]], model: Any, units: Sequence[Tensor]) -> Sequence[Tensor]:
        """The vision encoder, where it needs no gradient."""
        if torch.is_grad_enabled():
            return encode(model, units)
        key = ("encode", model, *(unit.shape for unit in units))
        made = self.once(
            key,
            lambda: encode(model, units),
            lambda: [torch.empty(shape, dtype=dtype) for shape, dtype in self._features[key]],
        )
        self._features[key] = [(each.shape, each.dtype) for each in made]
        return made

    def score(self, policy: Policy, score: Callable[..., Scores], rollouts: Rollouts, signals: Any = ()) -> Scores:
        """A micro-batch's forward pass."""
        learning = torch.is_grad_enabled()
        key: Hashable = ("score", policy, learning, tuple(signals), self._shape(rollouts))
        if learning:
            key = self._micro_batch = (*self._micro_batch, key)
        else:
            self._keep_features(policy, rollouts)

        def blank() -> Tensor:
            return torch.zeros_like(rollouts.old_logp, requires_grad=learning)

        return self.once(
            key,
            lambda: score(rollouts, signals),
            lambda: Scores(blank(), {getattr(each, "name", each): blank() for each in signals}),
        )

    def read(self, read: Callable[..., Any], scorer: Any, model: Policy, policy: Policy, part: Rollouts) -> Any:
        """A teacher's pass."""
        self._keep_features(model, part)
        key = ("read", scorer, self._shape(part))

        def blank() -> tuple[Tensor, Tensor]:
            (shape, dtype), *_ = self._features[key]
            return torch.zeros(shape[0], device=model.device), torch.empty(shape, dtype=dtype, device="cpu")

        logp, kept = self.once(key, lambda: read(scorer, model, policy, part), blank)
        self._features[key] = [(kept.shape, kept.dtype)]
        return logp, kept

    def divergence(self, policy: Policy, divergence: Callable[..., Tensor], *both: Rollouts) -> Tensor:
        """The two passes that compare a micro-batch with its altered copy."""
        for rollouts in both:
            self._keep_features(policy, rollouts)
        key = ("divergence", policy, *map(self._shape, both))
        return self.once(key, lambda: divergence(*both), lambda: torch.zeros_like(both[0].old_logp))

    @contextmanager
    def accumulating(self, accumulating: Any, strategy: Any, policy: Policy, last: bool) -> Iterator[None]:
        """The first micro-batch of an update makes room for the gradients, so no other can stand for it."""
        self._micro_batch = (self._update if self._first else None, last and self.last_differs)
        self._first = False
        with accumulating(strategy, policy, last=last):
            yield

    def backward(self, backward: Callable[[Tensor], None], loss: Tensor) -> None:
        self.once(("backward", self._micro_batch), lambda: backward(loss))

    def accumulate(self, accumulate: Callable[[Rollouts], list[int]], update: Rollouts) -> list[int]:
        """All the micro-batches of an update. Only those rows matter that the first one ran, which never repeats."""
        self._update, self._first = ("update", update.first_update, self._shape(update)), True
        return self.once(self._update, lambda: accumulate(update), list)

    def step(self, step: Callable[..., None], *args: Any) -> None:
        """The optimiser, which must run if the update did, to free its gradients."""
        self.once(("step", self._update), lambda: step(*args))

    def _shape(self, rollouts: Rollouts) -> Hashable:
        with self.ledger.apart():
            lengths, groups = rollouts.read_lengths(), rollouts.groups()
        prompts = [rollouts.prompts[index] for index in groups]
        return tuple(
            (len(prompt), *((each.pixels.shape, each.transient) for each in prompt.media), *(lengths[i] for i in rows))
            for prompt, rows in zip(prompts, groups.values(), strict=True)
        )

    def _keep_features(self, policy: Policy, rollouts: Rollouts) -> None:
        """Vision features outlast a pass, and a later pass may reuse them. So the encoder sees every micro-batch."""
        with self.ledger.apart():
            prompts = [rollouts.prompts[index] for index in rollouts.groups()]
        prompts += [insert.context for inserts in rollouts.inserts for insert in inserts]
        if encoder := policy.vision_encoder:
            with torch.no_grad():
                policy._set_mode()
                encoder([prompt for prompt in prompts if not any(each.transient for each in prompt.media)])
