"""Decodes completions. Special tokens are left out, but for tags such as ``<think>``, which rewards must see."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

_TAG = re.compile(r"</?(\w+)>|\[/?(\w+)\]")


def decode(tokenizer: Any, ids: Sequence[int], tags: Collection[int] | None = None) -> str:
    """The text of a completion. ``tags`` are the special tokens to keep, by default those of ``special_tags``."""
    kept = special_tags(tokenizer) if tags is None else tags
    if not kept or not any(token in kept for token in ids):
        return tokenizer.decode(ids, skip_special_tokens=True)
    special = special_tokens(tokenizer)
    return tokenizer.decode([token for token in ids if token in kept or token not in special])


@lru_cache(maxsize=8)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    """What ``skip_special_tokens`` leaves out, by id."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if token.special}


@lru_cache(maxsize=8)
def special_tags(tokenizer: Any) -> dict[int, str]:
    """The special tokens that open or close an element, by id. BOS and EOS are none, even as ``<s>`` and ``</s>``."""
    ends = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
    tags = {index: tag for index, text in special_tokens(tokenizer).items() if (tag := _TAG.fullmatch(text))}
    names = {"think", "answer", *(tag[1] or tag[2] for tag in tags.values() if "/" in tag[0])}
    return {index: tag[0] for index, tag in tags.items() if (tag[1] or tag[2]) in names and index not in ends}
