"""Other ranks that do just what this one does, and the traffic to them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch._C._distributed_c10d import FakeWork, _resolve_process_group
from torch.testing._internal.distributed.fake_pg import FakeStore

from mmrl.planning.fake import Operation, tensors_in


class FirstRank(LightningEnvironment):
    """Has Lightning take this process for rank 0, and start no others."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return 0


@contextmanager
def fake_process_group(count: int) -> Iterator[None]:
    """Within this, torch has so many ranks, and their collectives move nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def finished(op: Operation, args: Sequence[Any]) -> Any:
    """What one of c10d's collectives returns. They all write into their first argument, which is left as it is."""
    work = FakeWork().boxed()
    count = len(op.func._schema.returns)
    return (args[0], work) if count == 2 else work if count else None


def bytes_sent(op: Operation, args: Sequence[Any], result: Any) -> int:
    """What each rank of a ring sends: all of the whole tensor but one rank's part, and that twice in an all-reduce."""
    named = dict(zip((each.name for each in op.func._schema.arguments), args, strict=False))
    if group := named.get("group_name"):
        count = (_resolve_process_group(group) if isinstance(group, str) else group).size()  # type: ignore[arg-type]
    elif isinstance(named.get("process_group"), torch.ScriptObject):
        count = dist.ProcessGroup.unbox(named["process_group"]).size()
    else:
        return 0
    whole = max(sum(each.nbytes for each in tensors_in([value])) for value in (*args, result))
    rounds = 2 if "allreduce" in op.packet.__name__.replace("_", "") else 1
    return rounds * whole * (count - 1) // count
