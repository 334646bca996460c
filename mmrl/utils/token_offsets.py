"""Maps sampled tokens to character offsets in the completion's text."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from mmrl.utils.decoding import decode, special_tags, special_tokens


def token_ends(tokenizer: Any, ids: Sequence[int], text: str) -> list[int]:
    """For each token, the offset in ``text`` at which it ends.

    The text is never encoded again, since that can give other tokens. A special token writes nothing, unless it is a
    tag in the text, and a character that takes several tokens is written by the last of them.

    Args:
        tokenizer: The model's tokenizer.
        ids: The sampled ids.
        text: What they decode to, as in ``Rollouts.texts``.
    """
    return [end for end, _ in _progress(tokenizer, ids, text)]


def token_ranges(tokenizer: Any, ids: Sequence[int], text: str) -> list[tuple[int, int]]:
    """For each token, the offsets ``(start, end)`` of the characters that it had a part in.

    A character that takes several tokens is in the range of each. The range of a token that writes nothing is empty.
    """
    ranges, start = [], 0
    for token, (end, unfinished) in zip(ids, _progress(tokenizer, ids, text), strict=True):
        if start == end and not tokenizer.decode([token], skip_special_tokens=True):
            ranges.append((end, end))
        elif unfinished and end < len(text):
            ranges.append((start, end + 1))
        else:  # one more byte of a broken character writes nothing new, and belongs to the mark that stands for it
            ranges.append((min(start, max(end - 1, 0)), end))
        start = end
    return ranges


def _progress(tokenizer: Any, ids: Sequence[int], text: str) -> Iterator[tuple[int, bool]]:
    """After each token, how many characters are complete, and whether one more is begun."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    tags = {token for token, tag in special_tags(tokenizer).items() if tag in text}
    silent = special_tokens(tokenizer).keys() - tags
    stream = DecodeStream(skip_special_tokens=False)
    end = settled_ids = settled_text = 0
    for count, token in enumerate(ids, 1):
        try:
            piece = stream.step(backend, token) if backend and token not in silent else None
        except Exception:  # the stream gives up on some invalid UTF-8, with no error type of its own
            backend, piece, settled_ids, settled_text = None, None, 0, 0
        if piece and text.startswith(piece, settled_text):
            settled_ids, settled_text = count, settled_text + len(piece)
            end = max(end, settled_text)
            yield end, False
            continue
        if piece:  # decoding from the start each time is slower, and right for any tokenizer
            backend, settled_ids, settled_text = None, 0, 0
        # The stream holds back all of a token that ends within a character, even the whole characters before it.
        held = decode(tokenizer, ids[settled_ids:count], tags)
        whole = len(os.path.commonprefix([held, text[settled_text : settled_text + len(held)]]))  # noqa: RUF071
        end = max(end, settled_text + whole)
        yield end, whole < len(held) and held.endswith("\N{REPLACEMENT CHARACTER}")
