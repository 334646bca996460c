"""The memory that native decoding takes."""

import math
from collections.abc import Sequence

from mmrl.policy.policy import Policy
from mmrl.records.rollouts import Sampling
from mmrl.samplers.branch_batch import Tree, slots_of
from mmrl.samplers.decode_batch import BYTES_PER_LOGIT

# An allowance for a padded prefill: one layer's activations for each hidden value, and masks for each pair of tokens.
_PREFILL_BYTES, _MASK_BYTES = 96, 6


def _key_widths(policy: Policy) -> list[int]:
    """Of each layer that has attention."""
    layers = policy.model.get_decoder().layers
    return [layer.self_attn.k_proj.out_features for layer in layers if hasattr(layer, "self_attn")]


def _bytes_per_slot(policy: Policy) -> int:
    return 2 * sum(_key_widths(policy)) * policy.compute_dtype.itemsize


def bytes_per_prompt(policy: Policy, length: int, sampling: Sampling) -> int:
    """The memory that decoding takes for one prompt's group."""
    layers, head = policy.model.get_decoder().layers, policy.model.get_output_embeddings()
    keys, slot = _key_widths(policy), _bytes_per_slot(policy)
    row = sampling.max_new_tokens * slot + head.out_features * BYTES_PER_LOGIT
    if policy.path.shares_prefix:
        return length * slot + sampling.group_size * (row + sampling.observation_tokens * slot)
    # Each row has its own copy of the prompt's keys, and of each recurrent layer's float32 state.
    text = policy.model.config.get_text_config()
    state = math.prod(
        getattr(text, f"linear_{size}", 0) for size in ("num_value_heads", "key_head_dim", "value_head_dim")
    )
    row += length * slot + 4 * state * (len(layers) - len(keys))
    # Under a mask, transformers repeats one layer's keys and values for each head.
    row += (length + sampling.max_new_tokens) * 4 * head.in_features * policy.compute_dtype.itemsize
    return sampling.group_size * row + length * (head.in_features * _PREFILL_BYTES + length * _MASK_BYTES)


def bytes_for_branches(policy: Policy, trees: Sequence[Tree]) -> tuple[int, int]:
    """What a batch of branches takes at least, and for each of its rows."""
    prompt, shared, own = slots_of(trees)
    slot, logits = _bytes_per_slot(policy), policy.model.get_output_embeddings().out_features * BYTES_PER_LOGIT
    copies = 1 if getattr(policy.path, "varlen", False) else 2  # matrix products read a rearranged copy
    return copies * prompt * slot, (copies * shared + own) * slot + logits
