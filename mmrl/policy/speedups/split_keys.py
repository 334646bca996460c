"""Decode attention on a GPU, as in Flash-Decoding, with a prompt's KV cache read once for all its completions.

A step has too few queries to fill a GPU, so each range of keys is cut into pieces, which are sequences of their own
to the variable-length kernel. The pieces' outputs are then merged by their log-sum-exps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Int32
from torch import Tensor

from mmrl.policy.speedups.varlen import Sequences, with_logsumexp
from mmrl.utils.devices import upload

# With two or more KV heads, this many sequences keep an H100's 132 multiprocessors busy.
_SEQUENCES = 128
# The kernel reads this many keys at a time.
_TILE = 64
# At least two, since torch.compile would compile again for an axis of one.
_FEWEST_PIECES, _MOST_PIECES = 2, 32


class Split(NamedTuple):
    """The pieces of some ranges. A sequence is a piece of one range, and they are in the order of the pieces."""

    row_starts: Int32[Tensor, "sequence+1"]
    key_starts: Int32[Tensor, "sequence+1"]
    key_counts: Int32[Tensor, "sequence"]
    has_keys: Bool[Tensor, "piece row"]
    most_rows: int
    most_keys: int


class KeyRanges:
    """Ranges of a cache's slots, each of which is read by a run of rows.

    Args:
        starts: Each range's first slot, on the CPU.
        rows: How many rows read it, on the CPU.
        width: The most keys that a range can have.
        device: Where the cache is.
    """

    def __init__(self, starts: Int[Tensor, "range"], rows: Int[Tensor, "range"], width: int, device: torch.device):
        wanted = min(_SEQUENCES // int(rows.count_nonzero()), -(-width // _TILE), _MOST_PIECES)
        self.pieces = max(_FEWEST_PIECES, wanted)
        self.most_rows, self.most_keys = int(rows.max()), self._piece_size(width)
        self.starts = upload(starts, device)
        self.piece = torch.arange(self.pieces, device=device)[:, None]
        self.range_of_row = upload(torch.arange(len(rows)).repeat_interleave(rows), device)
        self.row_starts = upload(torch.cat([rows.new_zeros(1), rows.repeat(self.pieces).cumsum(0)]).int(), device)

    def _piece_size(self, keys: Any) -> Any:
        return (keys + self.pieces * _TILE - 1) // (self.pieces * _TILE) * _TILE

    def split(self, lengths: Int[Tensor, "range"]) -> Split:
        """The pieces, when the ranges hold this many keys."""
        size = self._piece_size(lengths)
        before = torch.minimum(self.piece * size, lengths)
        counts = torch.minimum(lengths - before, size)
        starts = (self.starts + before).flatten()
        key_starts = torch.cat([starts, starts[-1:]]).int()
        has_keys = counts[:, self.range_of_row] > 0
        return Split(self.row_starts, key_starts, counts.flatten().int(), has_keys, self.most_rows, self.most_keys)


def attend_in_splits(
    query: Float[Tensor, "row kv_head repeat dim"], sources: Sequence[tuple[Tensor, Tensor, Split]], scale: float
) -> Float[Tensor, "row kv_head repeat dim"]:
    """Attention to the keys of all the sources together. Keys and values are ``[kv_head, slot, dim]``."""
    rows, heads, repeats, dim = query.shape
    outputs, sums = [], []
    for keys, values, split in sources:
        # The queries that share a KV head become a sequence's tokens, so that the head is read once for them all.
        queries = query.transpose(1, 2).expand(len(split.has_keys), -1, -1, -1, -1).reshape(-1, heads, dim)
        bounds = (split.row_starts * repeats, split.key_starts, split.most_rows * repeats, split.most_keys)
        output, logsumexp = _attend(queries, keys, values, *bounds, split.key_counts, scale)
        has_keys = split.has_keys[:, :, None, None]
        outputs.append(output.view(-1, rows, repeats, heads, dim).where(has_keys[..., None], 0))
        sums.append(logsumexp.view(heads, -1, rows, repeats).permute(1, 2, 3, 0).where(has_keys, -1e30))
    merged = (torch.cat(sums).softmax(dim=0)[..., None] * torch.cat(outputs)).sum(dim=0)
    return merged.to(query.dtype).transpose(1, 2)


# A custom op, so that the compiler passes the KV cache to the kernel without copying it.
@torch.library.custom_op("mmrl::decode_attention", mutates_args=())
def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    key_counts: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    sequences = Sequences(query_starts, key_starts, most_queries, most_keys, key_counts)
    return with_logsumexp(query.contiguous(), keys.transpose(0, 1), values.transpose(0, 1), sequences, scale)


@_attend.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
