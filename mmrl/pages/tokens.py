"""A completion as the pieces of text that a page shades."""

from collections.abc import Sequence
from typing import Any

from mmrl.utils.token_offsets import token_ends


def token_texts(tokenizer: Any, ids: Sequence[int]) -> tuple[list[str], list[int]]:
    """What each token wrote, and the indices of the special tokens, which are given by name.

    A character that takes several tokens goes to the last of them, and the others are empty.
    """
    text = tokenizer.decode(ids, skip_special_tokens=True)
    ends = token_ends(tokenizer, ids, text)
    texts = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    silent = (place for place, piece in enumerate(texts) if not piece)
    special = [place for place in silent if not tokenizer.decode([ids[place]], skip_special_tokens=True)]
    for place in special:
        texts[place] = tokenizer.decode([ids[place]])
    return texts, special
