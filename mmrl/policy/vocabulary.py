"""Which tokens may be sampled, and the distribution over them that every pass uses."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmrl.utils.devices import is_accelerator
from mmrl.utils.errors import require

# Tokens projected onto the vocabulary at once. A GPU takes twice as many, since each chunk reads the whole LM head.
CHUNK_TOKENS = 512
# Finite, so that a banned token adds 0 * log p = 0 to an entropy.
BANNED_LOGIT = -1e9
_CONTROL_TOKEN = re.compile(r"[<\[].*(image|img|video|vision|row_\d+_col_\d+).*[>\]]", re.IGNORECASE)
_CONTROL_SETTING = re.compile(r"(image|video|vision_start|vision_end|boi|eoi)_token_(id|index)")


def control_tokens(tokenizer: Any, config: Any) -> dict[int, str]:
    """The tokens that stand for media or frame them, by id. A text-only model has none."""
    if config.get_text_config() is config and not hasattr(config, "vision_config"):
        return {}
    ids = {index for token, index in tokenizer.get_added_vocab().items() if _CONTROL_TOKEN.fullmatch(token)}
    ids |= {index for name, index in config.to_dict().items() if _CONTROL_SETTING.fullmatch(name) and index is not None}
    return {index: tokenizer.convert_ids_to_tokens(index) for index in sorted(ids) if index < len(tokenizer)}


class Vocabulary(nn.Module):
    """Turns logits into log-probs, with control tokens and ids beyond the tokenizer banned."""

    banned_ids: Int[Tensor, "banned"]
    eos_ids: Int[Tensor, "end"]

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        size = model.get_output_embeddings().weight.shape[0]
        banned = [*control_tokens(tokenizer, model.config), *range(len(tokenizer), size)]
        listed = model.generation_config.eos_token_id
        ends = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}
        require(bool(ends), "The model names no EOS token. Set eos_token_id in its generation_config.json.")
        self.register_buffer("banned_ids", torch.tensor([i for i in banned if i < size]).long(), persistent=False)
        self.register_buffer("eos_ids", torch.tensor(sorted(ends)), persistent=False)

    def forward(
        self,
        logits: Float[Tensor, "token vocabulary"],
        may_end: Bool[Tensor, "#token"],
        temperature: float,
        overwrite: bool = False,
    ) -> Float[Tensor, "token vocabulary"]:
        scaled = logits.to(torch.float32, copy=not overwrite)
        if temperature not in (0, 1):
            scaled /= temperature
        # A token of probability 0 gets no gradient anyway. Autograd would copy all the logits' gradient for each ban.
        with torch.no_grad():
            scaled.index_fill_(1, self.banned_ids, BANNED_LOGIT)
            scaled[:, self.eos_ids] = scaled[:, self.eos_ids].where(may_end[:, None], BANNED_LOGIT)
        return scaled.log_softmax(dim=1)


def entropy(logp: Float[Tensor, "token vocabulary"]) -> Float[Tensor, "token"]:
    """The entropy of each distribution, in nats."""
    return -(logp.exp() * logp).sum(dim=1)


def in_chunks(reduce: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
    """Run a function that goes through the vocabulary on a few tokens at a time.

    Its logits are dropped after each chunk and recomputed in the backward pass, so a pass holds one chunk at most.
    Those of the last chunk, which the backward pass needs first, are kept.
    """
    size = CHUNK_TOKENS * (2 if is_accelerator(per_token[0].device) else 1)
    chunks = list(zip(*(values.split(size) for values in per_token), strict=True))
    dropping = partial(checkpoint, reduce, use_reentrant=False) if torch.is_grad_enabled() else reduce
    return torch.cat([*(dropping(*chunk) for chunk in chunks[:-1]), reduce(*chunks[-1])])
