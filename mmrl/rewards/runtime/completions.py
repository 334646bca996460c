"""Turns rollouts into the completions that rewards see."""

import re
from dataclasses import replace
from typing import Any

from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.records.sample import Sample
from mmrl.rewards.base import Completion
from mmrl.utils.decoding import decode, special_tags

_OPENED = re.compile(r"(?:<think>|<answer>)\s*\Z")


def restore_tags(rollouts: Rollouts, tokenizer: Any) -> None:
    """Decode again each text from which a sampler dropped tags, along with the other special tokens."""
    if not (tags := special_tags(tokenizer)):
        return
    for row, (ids, length) in enumerate(zip(rollouts.completion_ids.tolist(), rollouts.lengths.tolist(), strict=True)):
        if any(tags[token] not in rollouts.texts[row] for token in tags.keys() & ids[:length]):
            rollouts.texts[row] = decode(tokenizer, ids[:length])


def completions_of(rollouts: Rollouts) -> list[Completion]:
    """The completions as rewards see them."""
    run = {"max_new_tokens": rollouts.sampling.max_new_tokens, "step": rollouts.step, "progress": rollouts.progress}
    shared = [prompt_fields(prompt) | run for prompt in rollouts.prompts]
    columns = (rollouts.group, rollouts.completion_ids, rollouts.lengths, rollouts.truncated)
    return [
        Completion(
            shared[group]["prefill"] + reply_of(rollouts, row),
            ids=ids[:length],
            truncated=truncated,
            group=group,
            episode=rollouts.episodes[row],
            **shared[group],
        )
        for row, (group, ids, length, truncated) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
    ]


def reply_of(rollouts: Rollouts, row: int) -> str:
    """The text that is graded. Of an episode that is its last turn, unless a limit ended it on a call."""
    if (episode := rollouts.episodes[row]) is None:
        return rollouts.texts[row]
    unanswered = episode.end != "answered" and "<tool_call>" in episode.turns[-1]
    return "" if unanswered else episode.turns[-1]


def prefill_of(prompt: Prompt) -> str:
    """The end of the prompt from the reply's first tag on, if the chat template or a begun reply left one open.

    A ``reply_prefix`` is always part of it.
    """
    if prefix := prefix_of(prompt.sample):
        return prefill_of(replace(prompt, sample=_unprefixed(prompt.sample), text=prompt.text[: -len(prefix)])) + prefix
    asked = [part for each in prompt.sample.messages if each["role"] != "assistant" for part in each["content"]]
    last = next(filter(None, ((part.get("text") or "").strip() for part in reversed(asked))), "")
    # Tags in the question are only spoken of.
    reply = prompt.text.rpartition(last)[2] if last and last in prompt.text else ""
    if any(reply.rfind(f"<{name}>") > reply.rfind(f"</{name}>") for name in ("think", "answer")):
        return reply[min(reply.index(tag) for tag in ("<think>", "<answer>") if tag in reply) :]
    return opened[0] if (opened := _OPENED.search(prompt.text)) else ""


def prefix_of(sample: Sample) -> str:
    """The run's ``reply_prefix``, from the sample of a prompt."""
    return sample.messages[-1]["content"][0]["text"] if sample.messages[-1].get("prefix") else ""


def _unprefixed(sample: Sample) -> Sample:
    return replace(sample, messages=sample.messages[:-1]) if prefix_of(sample) else sample


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    """The fields of a ``Completion`` that its prompt decides."""
    prefill, sample = prefill_of(prompt), _unprefixed(prompt.sample)
    fields: dict[str, Any] = {"sample": sample, "prompt": prompt.text.removesuffix(prefill), "prefill": prefill}
    if previews := prompt.previews:
        fields |= {"original_size": previews[0].size, "thumbnails": [jpeg for p in previews for jpeg in p.jpegs]}
    if prompt.media and not prompt.processor_call:  # without an adapter, the processor resizes them later
        frames, _, height, width = prompt.media[0].pixels.shape
        if frames == 1 or prompt.media[0].times:
            fields["resized_size"] = (width, height)
    return fields
