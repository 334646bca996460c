"""All-gathers many sharded tensors with few collectives, one bucket at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

BUCKET_BYTES = 2**29


def whole_in_buckets(parts: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """Each full tensor, in order. Every rank must exhaust this.

    Args:
        parts: This rank's rows of each tensor, with a weight of the same shape that FSDP shards in the same way. If
            that weight is not sharded, the rows are all there is.
    """
    bucket: list[tuple[Tensor, DTensor]] = []
    held = 0
    for rows, like in parts:
        size = like.numel() * rows.element_size()
        if bucket and (held + size > BUCKET_BYTES or rows.dtype != bucket[0][0].dtype or not isinstance(like, DTensor)):
            yield from _gather(bucket)
            bucket, held = [], 0
        if isinstance(like, DTensor):
            bucket.append((rows, like))
            held += size
        else:
            yield rows
    if bucket:
        yield from _gather(bucket)


def _gather(bucket: Sequence[tuple[Tensor, DTensor]]) -> Iterator[Tensor]:
    mesh, placements = bucket[0][1].device_mesh, bucket[0][1].placements
    count = mesh.shape[-1]
    # FSDP gives each rank the same number of rows, rounded up, so the last ranks may have fewer or none.
    sizes = [math.ceil(len(like) / count) * math.prod(like.shape[1:]) for _, like in bucket]
    own = torch.empty(sum(sizes), dtype=bucket[0][0].dtype, device=mesh.device_type)
    for place, (rows, _) in zip(own.split(sizes), bucket, strict=True):
        place[: rows.numel()] = rows.flatten()
    gathered = DTensor.from_local(own, mesh, placements).full_tensor()
    for shards, (_, like) in zip(gathered.view(count, -1).split(sizes, dim=1), bucket, strict=True):
        yield shards.contiguous().flatten()[: like.numel()].view(like.shape)
