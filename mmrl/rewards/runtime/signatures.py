"""How other trainers call a reward function, and how to tell which of them a function was written for."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, Literal

from mmrl.records.sample import Message, Sample
from mmrl.rewards.base import Completion

Signature = Literal["mmrl", "trl", "swift", "easyr1", "easyr1_sequential", "verl", "verl_batch"]

ONE_AT_A_TIME = ("mmrl", "easyr1_sequential", "verl")
# Stands for max_steps until the run's length can be told, so that step / max_steps is 0.
_ENDLESS = 2**31 - 1


def detect(function: Callable[..., Any], module: ModuleType | None) -> Signature:
    """The signature, from the names of the parameters."""
    names = list(inspect.signature(function).parameters)
    first = names[0] if names else ""
    if "solution_str" in names or "solution_strs" in names:
        return "verl" if "solution_str" in names else "verl_batch"
    if "prompts" in names or "completion_ids" in names:
        return "trl"
    if "completions" in names:
        return "trl" if inspect.isroutine(function) or isinstance(function, partial) else "swift"
    if first == "completion":
        return "mmrl"
    declared = getattr(module, "REWARD_TYPE", None)
    if declared or first in ("reward_input", "reward_inputs") or getattr(function, "__name__", "") == "compute_score":
        sequential = declared == "sequential" if declared else first == "reward_input"
        return "easyr1_sequential" if sequential else "easyr1"
    return "trl"


def easyr1_input(completion: Completion) -> dict[str, Any]:
    return {
        "response": completion.text,
        "response_length": len(completion.ids),
        "ground_truth": completion.sample.answer,
    }


def verl_arguments(completion: Completion) -> dict[str, Any]:
    columns = completion.sample.columns
    stated = columns.get("reward_model")
    return {
        "data_source": columns.get("data_source"),
        "solution_str": completion.text,
        # As the record holds it, which may be a number, a list or a dict.
        "ground_truth": (stated if isinstance(stated, dict) else {}).get("ground_truth", completion.sample.answer),
        "extra_info": columns.get("extra_info") or {},
    }


def verl_batch_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    rows = [verl_arguments(completion) for completion in completions]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def trl_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    return _columns(completions) | {
        "prompts": [_trl_prompt(each.sample) for each in completions],
        "completions": [each.text if each.sample.plain_text else [_assistant_message(each)] for each in completions],
        "completion_ids": [each.ids for each in completions],
    }


def swift_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    return _columns(completions) | {
        "completions": [each.text for each in completions],
        "messages": [
            [*map(_with_placeholders, each.sample.messages), _assistant_message(each)] for each in completions
        ],
    }


def media_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    """For TRL and ms-swift, whose media are columns too."""
    samples = [completion.sample for completion in completions]
    return {
        "images": [sample.images for sample in samples],
        "videos": [sample.videos for sample in samples],
        "image": [next(iter(sample.images), None) for sample in samples],
    }


def _columns(completions: Sequence[Completion]) -> dict[str, Any]:
    samples = [completion.sample for completion in completions]
    # Functions know the reference by either name, whatever the dataset calls it.
    names = dict.fromkeys(["answer", "solution", *(name for sample in samples for name in sample.columns)])
    arguments: dict[str, Any] = {name: [_column(sample, name) for sample in samples] for name in names}
    step, progress = completions[0].step, completions[0].progress
    max_steps = round(step / progress) if step and progress else _ENDLESS
    return arguments | {"trainer_state": SimpleNamespace(global_step=step, max_steps=max_steps)}


def _column(sample: Sample, name: str) -> Any:
    value = sample.columns.get(name)
    return sample.answer if value is None and name in ("answer", "solution") else value


def _trl_prompt(sample: Sample) -> Any:
    stated = sample.columns.get("prompt")
    return stated if isinstance(stated, list) else sample.question if sample.plain_text else sample.messages


def _assistant_message(completion: Completion) -> Message:
    return {"role": "assistant", "content": completion.text}


def _with_placeholders(message: Message) -> Message:
    parts = (part["text"] if part["type"] == "text" else f"<{part['type']}>" for part in message["content"])
    return {**message, "content": "".join(parts)}
