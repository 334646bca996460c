"""Attention over many sequences of unequal length in one call, by the CUDA kernels that come with torch.

``torch.nn.attention.varlen`` wraps the same flash kernel, but at the oldest torch that is supported it has no
grouped-query attention and no ``seqused_k``, and it has no float32.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int32
from torch import Tensor, nn
from transformers import AttentionInterface

from mmrl.utils.devices import upload

# transformers hands a vision layer's windows over in one call only to a kernel with "flash" in its name.
VISION_ATTENTION = "mmrl_flash_varlen"
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


class Sequences(NamedTuple):
    """Where each sequence's queries and keys start, and last where all end.

    With ``key_counts``, a sequence has that many keys, and they may start anywhere. There is then no gradient.
    """

    query_starts: Int32[Tensor, "sequence+1"]
    key_starts: Int32[Tensor, "sequence+1"]
    most_queries: int
    most_keys: int
    key_counts: Int32[Tensor, "sequence"] | None = None

    @classmethod
    def end_to_end(cls, queries: Sequence[int], keys: Sequence[int], device: torch.device) -> "Sequences":
        query_starts, key_starts = (
            upload(torch.tensor([0, *accumulate(counts)], dtype=torch.int32), device) for counts in (queries, keys)
        )
        return cls(query_starts, key_starts, max(queries), max(keys))


def kernel_name(dtype: torch.dtype) -> str:
    return f"variable-length {'memory-efficient' if dtype == torch.float32 else 'flash'} attention"


def varlen_attention(
    query: Float[Tensor, "query head dim"],
    key: Float[Tensor, "key kv_head dim"],
    value: Float[Tensor, "key kv_head dim"],
    sequences: Sequences,
    causal: bool,
    scale: float | None,
) -> Float[Tensor, "query head dim"]:
    """If it is causal, a sequence's queries are the last of its keys."""
    return _call(query, key, value, sequences, causal, scale)[0]


def with_logsumexp(
    query: Float[Tensor, "query head dim"], key: Tensor, value: Tensor, sequences: Sequences, scale: float | None
) -> tuple[Float[Tensor, "query head dim"], Float[Tensor, "head query"]]:
    """Non-causal attention, and its log-sum-exp. Without keys, both are garbage."""
    output, logsumexp = _call(query, key, value, sequences, False, scale)
    if query.dtype == torch.float32:  # that kernel pads each sequence's sums
        place = torch.arange(len(query), device=query.device, dtype=torch.int32)
        owner = torch.searchsorted(sequences.query_starts, place, right=True) - 1
        logsumexp = logsumexp[owner, :, place - sequences.query_starts[owner]].T
    return output.contiguous(), logsumexp.contiguous()


def _call(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    *bounds, counts = sequences
    if query.dtype != torch.float32:
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, *bounds, 0.0, causal, False, scale=scale, seqused_k=counts)[:2]
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (states[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for states in (key, value))
    mask = _CAUSAL_FROM_BOTTOM_RIGHT if causal else _NO_MASK
    output, logsumexp, *_ = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, *bounds, 0.0, mask, True, scale=scale, seqlen_k=counts
    )
    return output.squeeze(0), logsumexp


def _vision_attention(
    module: nn.Module,
    query: Float[Tensor, "1 head patch dim"],
    key: Float[Tensor, "1 head patch dim"],
    value: Float[Tensor, "1 head patch dim"],
    *,
    cu_seq_lens_q: Int32[Tensor, "window+1"],
    max_length_q: int,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Float[Tensor, "1 patch head dim"], None]:
    starts, longest = upload(cu_seq_lens_q, query.device), int(max_length_q)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return varlen_attention(query, key, value, Sequences(starts, starts, longest, longest), False, scaling)[None], None


AttentionInterface.register(VISION_ATTENTION, _vision_attention)
