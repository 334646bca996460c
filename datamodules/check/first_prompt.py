"""The first prompt of a dataset, as text to show."""

from itertools import groupby
from typing import Any

from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.utils.errors import RecordError

from ..prompts import PromptDataset

_MOST_TRIED = 32


def first_prompt(dataset: PromptDataset) -> tuple[str, str] | None:
    """Where the first usable record stands, and its tokens decoded. Without a model, its messages."""
    for index in range(min(len(dataset), _MOST_TRIED)):
        try:
            sample, images, clips = dataset.load(dataset.samples[index])
            if (preparer := dataset.preparer) is None:
                return sample.where, _messages(sample)
            return sample.where, _decoded(preparer(sample, images, clips), preparer.adapter.tokenizer)
        except RecordError:
            continue
    return None


def _decoded(prompt: Prompt, tokenizer: Any) -> str:
    """A run of media tokens is written once, with its length."""
    pieces = []
    tokens = zip(prompt.ids.tolist(), prompt.vision_mask.tolist(), strict=True)
    for is_media, run in groupby(tokens, key=lambda token: token[1]):
        ids = [token for token, _ in run]
        text = tokenizer.decode(ids[:1] if is_media else ids, clean_up_tokenization_spaces=False)
        pieces.append(f"{text}[x{len(ids)}]" if is_media else text)
    return "".join(pieces)


def _messages(sample: Sample) -> str:
    return "\n".join(
        f"{message['role']}: "
        + "".join(p["text"] if p["type"] == "text" else f"<{p['type']}>" for p in message["content"])
        for message in sample.messages
    )
