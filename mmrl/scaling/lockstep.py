"""No-grad forward passes of a sharded policy, which hold its root unit and at most two decoder layers."""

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

    A layer's weights come from all ranks, so a rank announces each pass. One that waits in an exchange, or at the end
    of this context, serves the pass: it gathers and frees each layer in turn, and computes nothing. A pass therefore
    starts only when every rank has a pass of its own or is waiting. Every rank must enter this, and an error in it
    stops all of them, as in ``Ranks.together``. It does nothing for a policy that is not sharded.
    """
    if not isinstance(policy, FSDPModule):
        yield
        return
    passes = _Passes(layers_of(policy), ranks)
    with root_gathered(policy), ExitStack() as hooks:
        for number, layer in enumerate(passes.layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(passes.reach, number), prepend=True))
        with ranks.serving(passes), ranks.together():
            yield


class _Passes:
    """Makes every pass gather each layer once and in order, whichever of them this rank runs."""

    def __init__(self, layers: Sequence[Any], ranks: Ranks) -> None:
        self.layers = layers
        self.ranks = ranks
        self.next = len(layers)

    def reach(self, number: int, *_: Any) -> None:
        """Gather a layer that is about to run, and prefetch the next."""
        if number < self.next:
            self.ranks.announce_pass()
        self._skip_to(number)
        self.layers[number].unshard()
        self.next = number + 1
        if self.next < len(self.layers):
            self.layers[self.next].unshard(async_op=True)

    def start(self) -> None:
        for layer in self.layers:
            layer.reshard()  # one that raised is still gathered, and would sit this pass out
        self.next = 0

    def finish(self) -> None:
        self._skip_to(len(self.layers))

    def _skip_to(self, number: int) -> None:
        for layer in self.layers[self.next : number]:
            layer.unshard()
            layer.reshard()
        self.next = number
