"""The floating-point operations of matrix products and attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from mmrl.planning.fake import Operation

aten = torch.ops.aten

# Matrix products over each pair of a query and a key. The backward pass recomputes the scores.
_PRODUCTS = {
    aten._flash_attention_forward: 2,
    aten._efficient_attention_forward: 2,
    aten._scaled_dot_product_flash_attention_for_cpu: 2,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 5,
    aten._flash_attention_backward: 5,
    aten._efficient_attention_backward: 5,
}


def flops_of(op: Operation, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
    """torch's own count, but for attention, where that would take in the pairs that packing and causality leave out."""
    if op.packet is aten._grouped_mm:  # each row meets one expert
        return 2 * args[0].numel() * args[1].shape[-1]
    if op.packet not in _PRODUCTS:
        return flop_registry[op.packet](*args, **kwargs, out_val=result) if op.packet in flop_registry else 0
    given = dict(zip((each.name for each in op.func._schema.arguments), args, strict=False)) | kwargs
    query, causal = given["query"], given.get("is_causal", given.get("custom_mask_type"))
    starts: list[Any] = [given.get(f"cum_seq_{side}", given.get(f"cu_seqlens_{side}")) for side in "qk"]
    if starts[0] is None:  # SDPA, on [batch head token dim]
        queries, keys = torch.tensor(query.shape[2]), torch.tensor(given["key"].shape[2])
        width = query.numel() // query.shape[2]
    else:
        queries, keys = (each.diff().long() for each in starts)
        used = given.get("seqused_k", given.get("seqlen_k"))
        keys, width = keys if used is None else used, query.shape[-2] * query.shape[-1]
    pairs = queries * keys - (queries * (queries - 1) // 2 if causal else 0)
    return 2 * _PRODUCTS[op.packet] * width * int(pairs.sum())
