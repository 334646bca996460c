"""Tokenises the replies that a dataset holds, as the model would have had to sample them."""

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.records.prompt import Prompt
from mmrl.utils.errors import RecordError


def response_ids(adapter: Adapter, prompt: Prompt, reply: str) -> Int[Tensor, "token"]:
    """What follows the prompt when the chat template writes this reply, with any token that ends the turn."""
    tokenizer, where = adapter.tokenizer, prompt.sample.where
    if not reply.strip():
        raise RecordError(f"{where}: its response is empty. Give it one, or take the record out.")
    for token in filter(None, [*adapter.control_tokens, tokenizer.eos_token]):
        if token in reply.removesuffix(tokenizer.eos_token or ""):
            raise RecordError(f"{where}: its response holds {token}, which the model cannot write there. Take it out.")
    rest = _continuation(adapter, prompt, reply.removesuffix(tokenizer.eos_token or ""))
    before, whole, alone = tokenizer([prompt.text, prompt.text + rest, rest], add_special_tokens=False)["input_ids"]
    # Alone, the text might gain a leading space. Together, its first token might merge with the prompt's last.
    ids = torch.tensor(whole[len(before) :] if whole[: len(before)] == before else alone)
    if adapter.context_length and len(prompt) + len(ids) > adapter.context_length:
        raise RecordError(
            f"{where}: its prompt and response have {len(prompt)} and {len(ids)} tokens, over the model's context of "
            f"{adapter.context_length}. Shorten them, or leave such records out with --data.on_bad_record skip."
        )
    return ids


def _continuation(adapter: Adapter, prompt: Prompt, reply: str) -> str:
    messages = prompt.sample.messages
    if is_begun := messages[-1]["role"] == "assistant":  # the reply starts with what the prompt holds of it
        messages, begun = messages[:-1], "".join(part["text"] for part in messages[-1]["content"])
    whole = adapter.render(
        [*messages, {"role": "assistant", "content": [{"type": "text", "text": reply}]}], prompt.sample.tools
    )
    if whole.startswith(prompt.text) and _squeezed(reply) in _squeezed(whole):
        return whole.removeprefix(prompt.text).rstrip()
    if is_begun:
        return reply.removeprefix(begun)
    # The template writes a finished turn differently from one that it opens: it may drop the reasoning.
    opened = prompt.text.rstrip().endswith("<think>")
    return reply.lstrip().removeprefix("<think>").lstrip() if opened else reply


def _squeezed(text: str) -> str:
    return "".join(text.split())
