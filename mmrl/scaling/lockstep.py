"""Passes without gradient over a sharded policy, which hold its root unit and two blocks at most."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import layers_of, root_gathered


@contextmanager
def in_lockstep(policy: nn.Module, ranks: Ranks) -> Iterator[None]:
    """Within this, each rank may run the policy without gradient as often as it needs, and use ``ranks`` in between.

    A block's weights come from all ranks, so a rank announces each pass. One that waits in an exchange, or at the end
    of this block, serves the pass: it gathers and frees each block in turn, and computes nothing. A pass therefore
    starts only when every rank has a pass of its own or is waiting. Every rank must enter this, and a fault in it
    stops all of them, as in ``Ranks.together``. It does nothing for a policy that is not sharded.
    """
    if not isinstance(policy, FSDPModule):
        yield
        return
    passes = _Passes(layers_of(policy), ranks)
    with root_gathered(policy), ExitStack() as hooks:
        for number, block in enumerate(passes.blocks):
            hooks.enter_context(block.register_forward_pre_hook(partial(passes.reach, number), prepend=True))
        with ranks.serving(passes), ranks.together():
            yield


class _Passes:
    """Makes every pass gather each block once and in order, whichever of them this rank runs."""

    def __init__(self, blocks: Sequence[Any], ranks: Ranks) -> None:
        self.blocks = blocks
        self.ranks = ranks
        self.next = len(blocks)

    def reach(self, number: int, *_: Any) -> None:
        """Gather a block that is about to run, and start on the one after it."""
        if number < self.next:
            self.ranks.announce_pass()
        self._skip_to(number)
        self.blocks[number].unshard()
        self.next = number + 1
        if self.next < len(self.blocks):
            self.blocks[self.next].unshard(async_op=True)

    def start(self) -> None:
        for block in self.blocks:
            block.reshard()  # one that raised is still gathered, and would sit this pass out
        self.next = 0

    def finish(self) -> None:
        self._skip_to(len(self.blocks))

    def _skip_to(self, number: int) -> None:
        for block in self.blocks[self.next : number]:
            block.unshard()
            block.reshard()
        self.next = number
