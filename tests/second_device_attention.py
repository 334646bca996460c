"""CUDA's two variable-length attention kernels, a sequence at a time on the CPU.

They refuse what the real ones refuse, and also what those would completion with rubbish. What those leave unset is NaN.
Dropout, biases, windows and batches without ``cu_seqlens`` are not modelled, and so are rejected too.
"""

import math
from itertools import pairwise

import torch

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_heads(query, key, value, dtypes, alignment):
    """Each is ``[total, head, dim]``. The kernels read ``alignment`` elements at a time."""
    _require(query.dtype in dtypes, f"The kernel takes {dtypes}, not {query.dtype}")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(query.ndim == key.ndim == 3 and key.shape == value.shape, "query, key or value has the wrong shape")
    _require(query.shape[2] == key.shape[2] <= 256, "query and key must have the same head size, of at most 256")
    _require(query.shape[1] % key.shape[1] == 0, "The number of key heads must divide the number of query heads")
    for tensor in (query, key, value):
        _require(tensor.stride(2) == 1, "The last dimension must be contiguous")
        steps = (tensor.shape[2], tensor.storage_offset(), *tensor.stride()[:2])
        _require(not any(step % alignment for step in steps), f"Head size and strides must be multiples of {alignment}")


def _sequences(query, key, starts, key_starts, longest, longest_keys, used=None):
    """The rows of each sequence's queries, and of its keys."""
    for numbers in (starts, key_starts, *[used] * (used is not None)):
        _require(numbers is not None and numbers.dtype == torch.int32, "Offsets and lengths must have dtype int32")
        _require(numbers.ndim == 1 and numbers.is_contiguous(), "Offsets and lengths must be contiguous vectors")
    _require(len(starts) == len(key_starts) > 1, "Queries and keys need equally many sequences, and at least one")
    _require(used is None or len(used) == len(starts) - 1, "There must be one key length for each sequence")
    ends = key_starts[1:] if used is None else key_starts[:-1] + used
    queries = [slice(*bounds) for bounds in pairwise(starts.tolist())]
    keys = [slice(*bounds) for bounds in zip(key_starts[:-1].tolist(), ends.tolist(), strict=True)]
    for spans, total, most in ((queries, len(query), longest), (keys, len(key), longest_keys)):
        _require(all(0 <= span.start <= span.stop <= total for span in spans), "A sequence lies outside its tensor")
        _require(all(span.stop - span.start <= most for span in spans), "A sequence is longer than the stated maximum")
    return list(zip(queries, keys, strict=True))


def _by_head(heads, *tensors):
    """``[head, token, dim]`` in float32, with each key head repeated for its queries."""
    return [tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1).transpose(0, 1) for tensor in tensors]


def _scores(query, key, causal, scale):
    """Causal from the bottom right: the last query sees every key."""
    scores = query @ key.mT * scale
    if causal:
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(key.shape[1] - query.shape[1] + 1)
        scores.masked_fill_(hidden, -math.inf)
    return scores


def _forward(query, key, value, sequences, causal, scale):
    """The output, and the log-sum-exp as ``[head, total]``. A query that sees no key gets 0 and +inf."""
    heads, scale = query.shape[1], scale or query.shape[2] ** -0.5
    out, lse = torch.full_like(query, math.nan), torch.full((heads, len(query)), math.nan, dtype=torch.float32)
    q, k, v = _by_head(heads, query, key, value)
    for rows, keys in sequences:
        scores = _scores(q[:, rows], k[:, keys], causal, scale)
        total = scores.logsumexp(dim=2)
        lse[:, rows] = total.masked_fill_(total == -math.inf, math.inf)
        out[rows] = ((scores - total[..., None]).exp() @ v[:, keys]).transpose(0, 1)
    return out, lse


def _backward(grad, query, key, value, out, lse, sequences, causal, scale):
    """From the output and the log-sum-exp that it is given, which may be those over more keys than these."""
    _require(grad.dtype == out.dtype == query.dtype, "The output and its gradient must have the query's dtype")
    _require(grad.shape == out.shape == query.shape, "The output and its gradient must have the query's shape")
    heads, scale = query.shape[1], scale or query.shape[2] ** -0.5
    dq, dk, dv = (torch.full_like(tensor, math.nan) for tensor in (query, key, value))
    g, q, k, v, o = _by_head(heads, grad, query, key, value, out)
    for rows, keys in sequences:
        weights = (_scores(q[:, rows], k[:, keys], causal, scale) - lse[:, rows, None]).exp()
        of_scores = scale * weights * (g[:, rows] @ v[:, keys].mT - (g[:, rows] * o[:, rows]).sum(2, keepdim=True))
        dq[rows] = (of_scores @ k[:, keys]).transpose(0, 1)
        for target, each in ((dk, of_scores.mT @ q[:, rows]), (dv, weights.mT @ g[:, rows])):
            target[keys] = each.unflatten(0, (key.shape[1], -1)).sum(dim=1).transpose(0, 1)
    return dq, dk, dv


def _check_lse(lse, shape):
    fits = lse.dtype == torch.float32 and lse.shape == shape and lse.is_contiguous()
    _require(fits, f"The log-sum-exp must be contiguous float32 of shape {shape}")


def _check_plain(*options):
    _require(all(each is None or each == 0 for each in options), "This option of the kernel is not modelled")


def flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, seqused_k=None):
    _check_plain(dropout, debug)
    _check_heads(query, key, value, HALF, 8)
    sequences = _sequences(query, key, cu_q, cu_k, max_q, max_k, seqused_k)
    if max_q == 1 and query.shape[1] > key.shape[1]:  # the kernel then folds heads into rows, and ignores cu_q
        _require(len(query) == len(sequences) == cu_q[-1], "With max_q of 1, each sequence must have one query")
    state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return *_forward(query, key, value, sequences, causal, scale), *state, query.new_empty(0)


def flash_backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *_, scale=None):
    _check_plain(dropout)
    _check_heads(query, key, value, HALF, 8)
    _check_lse(lse, (query.shape[1], len(query)))
    return _backward(grad, query, key, value, out, lse, _sequences(query, key, cu_q, cu_k, max_q, max_k), causal, scale)


def _efficient_inputs(query, key, value, mask):
    _require(all(each.ndim == 4 and len(each) == 1 for each in (query, key, value)), "Expected [1, total, head, dim]")
    _require(query.shape[2] == key.shape[2], "query and key must have equally many heads")
    _require(mask in (0, 2), "Only custom_mask_type 0 and 2 are modelled")
    _check_heads(query[0], key[0], value[0], (torch.float32, *HALF), 16 // query.itemsize)
    return query[0], key[0], value[0]


def _efficient_lse_shape(sequences, query, max_q):
    return len(sequences), query.shape[1], 32 * math.ceil(max_q / 32)


def efficient_forward(
    query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, mask, with_lse=False, *, scale=None, seqlen_k=None
):
    _check_plain(bias is not None, dropout)
    query, key, value = _efficient_inputs(query, key, value, mask)
    _require(max_q is not None, "max_seqlen_q is required with cu_seqlens_q")
    sequences = _sequences(query, key, cu_q, cu_k, max_q, len(key) if max_k is None else max_k, seqlen_k)
    out, lse = _forward(query, key, value, sequences, mask == 2, scale)
    lse[lse == math.inf] = math.nan  # what a query with no keys gets here differs between releases
    padded = torch.full(_efficient_lse_shape(sequences, query, max_q), math.nan, dtype=torch.float32)
    for each, (rows, _) in zip(padded, sequences, strict=True):
        length = rows.stop - rows.start
        each[:, : 32 * math.ceil(length / 32)] = math.inf
        each[:, :length] = lse[:, rows]
    seed, offset = torch.zeros(2, dtype=torch.long)
    return out[None], padded if with_lse else padded[..., :0], seed, offset, max_q, max_k or 0


def efficient_backward(grad, query, key, value, bias, out, cu_q, cu_k, max_q, max_k, padded, *rest, scale=None):
    dropout, _, _, mask, of_bias = rest
    _check_plain(bias is not None, dropout, of_bias)
    query, key, value = _efficient_inputs(query, key, value, mask)
    _require(0 < max_q <= len(query) and 0 < max_k <= len(key), "Invalid max_seqlen_q or max_seqlen_k")
    sequences = _sequences(query, key, cu_q, cu_k, max_q, max_k)
    _check_lse(padded, _efficient_lse_shape(sequences, query, max_q))
    _require(out.is_contiguous(), "The output must be contiguous")
    lse = padded.new_zeros(query.shape[1], len(query))
    for each, (rows, _) in zip(padded, sequences, strict=True):
        lse[:, rows] = each[:, : rows.stop - rows.start]
    gradients = _backward(grad[0], query, key, value, out[0], lse, sequences, mask == 2, scale)
    return *(each[None] for each in gradients), None


KERNELS = {
    aten._flash_attention_forward: flash_forward,
    aten._flash_attention_backward: flash_backward,
    aten._efficient_attention_forward: efficient_forward,
    aten._efficient_attention_backward: efficient_backward,
}
