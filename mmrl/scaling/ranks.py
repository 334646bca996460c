"""What ranks say to each other, outside the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mmrl.errors import MMRLError, brief
from mmrl.rollouts import Rollouts, concatenate
from mmrl.tally import Tally

T = TypeVar("T")

# What a rank in lock step wants next. The highest goes first.
_EXCHANGE, _PASS, _FAULT = range(3)


class OtherRankError(MMRLError):
    """Another rank met a fault."""


@dataclass
class _Fault:
    message: str


class Passes(Protocol):
    """This rank's part in the passes over a sharded model."""

    def start(self) -> None:
        """All ranks have agreed on a pass."""

    def finish(self) -> None:
        """Do for the other ranks what is left of that pass, if anything."""


class Ranks:
    """All the ranks of a run, which may be one. Every rank must make the same calls, in the same order.

    Attributes:
        rank: This rank's number.
        count: How many there are.
    """

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank = rank
        self.count = count
        self._passes: Passes | None = None
        self._told: Exception | None = None

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Tensors in it must be on the CPU."""
        self._serve(_EXCHANGE)
        return self._unless_fault(self._exchange(value))

    def sum(self, values: Tensor) -> Tensor:
        """The sum of each rank's tensor."""
        return torch.stack(self.gather(values.detach().cpu())).sum(dim=0).to(values.device)

    def join(self, own: Rollouts) -> Rollouts:
        """The answers of all ranks, in the order of the ranks. Other ranks' prompts come without their pixels."""
        if self.count == 1:
            return own
        light = replace(own.to("cpu"), prompts=[prompt.for_other_ranks() for prompt in own.prompts], _tally=Tally())
        parts = [
            own if rank == self.rank else part.to(own.group.device) for rank, part in enumerate(self.gather(light))
        ]
        return replace(concatenate(parts), _tally=own._tally)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this block raises on one rank, it raises on all, with the cause.

        The fault takes the place of whatever the others wait for next. So the block may use this class, but may run
        a sharded module only if that is gathered or in lock step.
        """
        try:
            yield
        except OtherRankError:
            raise
        except Exception as error:
            if error is not self._told and self.count > 1:  # a block within this one may have told the others
                self._told = error
                self._serve(_FAULT)
                self._exchange(_Fault(str(error) if isinstance(error, MMRLError) else brief(error)))
            raise
        self.gather(None)

    @contextmanager
    def serving(self, passes: Passes) -> Iterator[None]:
        """Within this, a rank that waits for an exchange takes part in the passes that others announce."""
        assert self._passes is None, "Only one model can be in lock step at a time."
        self._passes = passes
        try:
            yield
        finally:
            self._passes = None

    def announce_pass(self) -> None:
        """Wait until every rank is ready to run a pass or to serve it."""
        assert self._passes is not None
        self._passes.finish()
        if self._highest(_PASS) == _FAULT:
            self._unless_fault(self._exchange(None))
        self._passes.start()

    def finish_passes(self) -> None:
        """In lock step, serve until no rank wants another pass. Call it before slow work, which would stall them."""
        if self._passes:
            self.gather(None)

    def _serve(self, wanted: int) -> None:
        if self._passes:
            self._passes.finish()
            while self._highest(wanted) == _PASS:
                self._passes.start()
                self._passes.finish()

    def _unless_fault(self, values: list[T]) -> list[T]:
        for rank, each in enumerate(values):
            if isinstance(each, _Fault):
                raise OtherRankError(f"Rank {rank} stopped the run: {each.message}")
        return values

    def _highest(self, number: int) -> int:
        return max(self._exchange(number))

    def _exchange(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            with torch.inference_mode(False):
                dist.all_gather_object(values, value)
        return values
