"""Collectives between ranks, outside the model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float
from torch import Tensor

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, concatenate
from mmrl.scaling.messages import decode, encode
from mmrl.scaling.unpadded import Unpadded
from mmrl.utils.devices import upload
from mmrl.utils.errors import MMRLError, brief

T = TypeVar("T")

# What a rank in lock step wants next. The highest goes first.
_EXCHANGE, _PASS, _ERROR = range(3)


class OtherRankError(MMRLError):
    """Another rank raised an error."""


@dataclass
class _Error:
    message: str


class Passes(Protocol):
    """This rank's part in the passes over a sharded model."""

    def start(self) -> None:
        """All ranks have agreed on a pass."""

    def finish(self) -> None:
        """Do for the other ranks what is left of that pass, if anything."""


class Ranks:
    """All the ranks of a run, which may be one. Every rank must make the same calls, in the same order.

    They use a gloo group of their own, so no message waits for work queued on a GPU. All go through ``_deliver``.

    Attributes:
        rank: This rank's number.
        count: How many there are.
        timeout: How long a rank waits for the others. Default: torch's.
    """

    def __init__(self, rank: int = 0, count: int = 1, timeout: timedelta | None = None) -> None:
        self.rank = rank
        self.count = count
        self.timeout = timeout
        self._passes: Passes | None = None
        self._announced: Exception | None = None

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Tensors in it must be on the CPU."""
        return self._send([value] * self.count)

    def sum(self, values: Tensor) -> Tensor:
        """The sum of each rank's tensor."""
        return torch.stack(self.gather(values.detach().cpu())).sum(dim=0).to(values.device)

    def join(self, own: Rollouts) -> Rollouts:
        """The completions of all ranks, in the order of the ranks. Other ranks' prompts come without their pixels."""
        if self.count == 1:
            return own
        for row, index in enumerate(own.group.tolist()) if any(own.inserts) else ():
            own.prompts[index].returned |= {insert.key: insert.context for insert in own.inserts[row]}
        parts = []
        for rank, part in enumerate(self.gather(Unpadded(own))):
            prompts = own.prompts if rank == self.rank else [replace(prompt, holder=rank) for prompt in part.prompts]
            parts.append(part.padded(prompts, own.group.device))
        parts[self.rank] = replace(parts[self.rank], inserts=own.inserts, episodes=own.episodes)
        return replace(concatenate(parts), _tally=own._tally)

    def fill_in(self, values: Float[Tensor, "batch token"], mask: Bool[Tensor, "batch token"], own: list[int]) -> None:
        """Write into ``values`` the rows that other ranks have computed, and give them this rank's."""
        if self.count > 1:
            for rows, tokens in self.gather((own, values[own][mask[own]].cpu())):
                values[rows] = values[rows].masked_scatter(mask[rows], upload(tokens, values.device))

    def holder(self, prompt: Prompt) -> int:
        """The rank that has the pixels of a prompt from ``join``."""
        return prompt.holder if prompt.remote else self.rank

    def fetch(self, prompts: Sequence[Prompt], wanted: Iterable[int]) -> list[Prompt]:
        """The prompts from ``join``, which all ranks list alike, with the pixels of those at the wanted indices."""
        held: list[list[int]] = [[] for _ in range(self.count)]
        for index, prompt in enumerate(prompts):
            held[self.holder(prompt)].append(index)
        lacking = {index for index in wanted if prompts[index].remote}
        requests = [[place for place, index in enumerate(indices) if index in lacking] for indices in held]
        replies = self._send([[prompts[held[self.rank][place]] for place in each] for each in self._send(requests)])
        found = list(prompts)
        for indices, places, reply in zip(held, requests, replies, strict=True):
            for place, prompt in zip(places, reply, strict=True):
                found[indices[place]] = prompt
        return found

    def with_pixels(self, rollouts: Rollouts, wanted: Iterable[int]) -> Rollouts:
        """Joined rollouts with the pixels of the wanted prompts, and of their episodes' observations."""
        prompts, inserts = self.fetch(rollouts.prompts, wanted), list(rollouts.inserts)
        for row, index in enumerate(rollouts.group.tolist()) if any(inserts) else ():
            found = prompts[index].returned
            inserts[row] = tuple(replace(each, context=found.get(each.key, each.context)) for each in inserts[row])
        return replace(rollouts, prompts=prompts, inserts=inserts)

    @contextmanager
    def together(self) -> Iterator[None]:
        """If this block raises on one rank, it raises on all, with the cause.

        The error takes the place of whatever the others wait for next. So the block may use this class, but may run
        a sharded module only if that is gathered or in lock step.
        """
        try:
            yield
        except OtherRankError:
            raise
        except Exception as error:
            if error is not self._announced and self.count > 1:  # a block within this one may have notified the others
                self._announced = error
                self._serve(_ERROR)
                self._exchange(_Error(str(error) if isinstance(error, MMRLError) else brief(error)))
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
        if self._highest(_PASS) == _ERROR:
            self._unless_error(self._exchange(None))
        self._passes.start()

    def finish_passes(self) -> None:
        """In lock step, serve until no rank wants another pass. Call it before slow work, which would stall them."""
        if self._passes:
            self.gather(None)

    def _send(self, values: list[T]) -> list[T]:
        self._serve(_EXCHANGE)
        return self._unless_error(self._deliver(values))

    def _serve(self, wanted: int) -> None:
        if self._passes:
            self._passes.finish()
            while self._highest(wanted) == _PASS:
                self._passes.start()
                self._passes.finish()

    def _unless_error(self, values: list[T]) -> list[T]:
        for rank, each in enumerate(values):
            if isinstance(each, _Error):
                raise OtherRankError(f"Rank {rank} stopped the run: {each.message}")
        return values

    def _highest(self, number: int) -> int:
        return max(self._exchange(number))

    def _exchange(self, value: Any) -> list[Any]:
        return self._deliver([value] * self.count)

    @torch.inference_mode(False)  # gloo fills the tensors from another thread
    def _deliver(self, values: list[Any]) -> list[Any]:
        """Hand each rank its value. Returns what each had for this one."""
        if self.count == 1:
            return values
        messages = {key: encode(value) for key, value in {id(value): value for value in values}.items()}
        outgoing = [messages[id(value)] for value in values]
        sent = torch.tensor([len(message) for message in outgoing], device="cpu")
        sizes = torch.empty_like(sent)
        dist.all_to_all_single(sizes, sent, group=self._group)
        incoming = outgoing[0].new_empty(int(sizes.sum()))
        dist.all_to_all_single(incoming, torch.cat(outgoing), sizes.tolist(), sent.tolist(), group=self._group)
        return [decode(message) for message in incoming.split(sizes.tolist())]

    @cached_property
    def _group(self) -> Any:
        return dist.new_group(backend="gloo", timeout=self.timeout)
