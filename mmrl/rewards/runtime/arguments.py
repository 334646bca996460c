"""The arguments with which other trainers call a reward function."""

import io
import json
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any

from mmrl.records.sample import Message, Sample
from mmrl.rewards.base import Completion

# Stands for max_steps until the run's length can be told, so that step / max_steps is 0.
_ENDLESS = 2**31 - 1
# Qwen2-VL's and Qwen2.5-VL's, by which VLM-R1 turns a grid back into pixels.
_PATCH = 14


def easyr1_input(completion: Completion) -> dict[str, Any]:
    return {
        "response": completion.text,
        "response_length": len(completion.ids),
        "ground_truth": completion.sample.answer,
    }


def verl_arguments(completion: Completion, mentioned: Collection[str] = ()) -> dict[str, Any]:
    columns = completion.sample.columns
    stated, extra_info = columns.get("reward_model"), columns.get("extra_info") or {}
    extras: dict[str, Any] = {"num_turns": None, "rollout_reward_scores": {}}
    if episode := completion.episode:  # verl counts the prompt and each observation as a turn
        extras |= {"num_turns": 2 * len(episode.turns), "tool_rewards": episode.step_rewards[: len(episode.turns) - 1]}
    added = {name: value for name, value in extras.items() if name in mentioned}
    return {
        "data_source": columns.get("data_source"),
        "solution_str": completion.prefill + episode.transcript if episode else completion.text,
        # As the record holds it, which may be a number, a list or a dict.
        "ground_truth": (stated if isinstance(stated, dict) else {}).get("ground_truth", completion.sample.answer),
        "extra_info": added | extra_info if isinstance(extra_info, dict) else extra_info,
    }


def verl_batch_arguments(completions: Sequence[Completion], mentioned: Collection[str] = ()) -> dict[str, Any]:
    rows = [verl_arguments(completion, mentioned) for completion in completions]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def trl_arguments(completions: Sequence[Completion], chats: bool = False) -> dict[str, Any]:
    return _columns(completions) | {
        "prompts": [_trl_prompt(each.sample) for each in completions],
        "completions": [each.text if each.sample.plain_text and not chats else _messages(each) for each in completions],
        "completion_ids": [each.ids for each in completions],
        **(
            {"environments": [each.episode and each.episode.environment for each in completions]}
            if completions[0].episode
            else {}
        ),
    }


def vlm_r1_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    solutions = (each.sample.answer for each in completions)
    tagged = [text if text is None or "<answer>" in text else f"<answer> {text} </answer>" for text in solutions]
    return trl_arguments(completions, chats=True) | {"solution": tagged}


def time_r1_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    return trl_arguments(completions) | {
        "completions": [each.text for each in completions],
        "solution": [_stored_interval(each.sample) or _column(each.sample, "solution") for each in completions],
    }


def swift_arguments(completions: Sequence[Completion]) -> dict[str, Any]:
    return _columns(completions) | {
        "completions": [each.text for each in completions],
        "messages": [[*map(_with_placeholders, [*each.sample.messages, *_messages(each)])] for each in completions],
        "response_token_ids": [each.ids for each in completions],
        "is_truncated": [each.truncated for each in completions],
        "finish_reason": ["length" if each.truncated else "stop" for each in completions],
        "prompt_id": [f"prompt_{each.group}" for each in completions],
        "request_id": [f"request_{each.step}_{row}" for row, each in enumerate(completions)],
        "rollout_infos": [{} for _ in completions],
    }


def derived_columns(completions: Sequence[Completion], mentioned: Collection[str]) -> dict[str, Any]:
    """Those that the function mentions, of the columns that other trainers make as they read a record."""
    return {
        name: [make(each) if (own := each.sample.columns.get(name)) is None else own for each in completions]
        for name, make in _DERIVED.items()
        if name in mentioned
    }


def _image_file(source: Any) -> Any:
    """A path, or else what ``PIL.Image.open`` takes in its place."""
    if hasattr(source, "save"):
        source.save(file := io.BytesIO(), "TIFF")
        source = file.getvalue()
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _grid(completion: Completion) -> Any:
    import numpy as np  # most reward processes do without it

    size = completion.resized_size
    return np.array([1, size[1] // _PATCH, size[0] // _PATCH]) if size and not any(n % _PATCH for n in size) else None


def _video_path(completion: Completion) -> Any:
    video = next(iter(completion.sample.videos), None)
    return video["video"] if isinstance(video, dict) else video


_DERIVED: dict[str, Callable[[Completion], Any]] = {
    "image": lambda each: next(iter(each.sample.images), None),
    "images": lambda each: each.sample.images,
    "videos": lambda each: each.sample.videos,
    "image_path": lambda each: list(map(_image_file, each.sample.images)),
    "video_path": _video_path,
    "image_grid_thw": _grid,
    "problem": lambda each: each.sample.question,
    "accu_reward_method": lambda _: "default",
    "durations": lambda each: each.sample.columns.get("duration"),
}
MEDIA = {"image", "images", "videos", "image_path", "video_path"}


def _stored_interval(sample: Sample) -> Any:
    """The reference as the record holds it, if that is a start and an end."""
    pairs = (value for value in sample.columns.values() if isinstance(value, list | tuple) and len(value) == 2)
    numbers = (pair for pair in pairs if all(isinstance(each, int | float) for each in pair))
    return None if sample.plain_text else next((pair for pair in numbers if json.dumps(pair) == sample.answer), None)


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


def _messages(completion: Completion) -> list[Message]:
    if completion.episode is None:
        return [{"role": "assistant", "content": completion.text}]
    return [
        each | {"content": completion.prefill + each["content"]} if each["role"] == "assistant" else each
        for each in completion.episode.messages
    ]


def _with_placeholders(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    parts = (part["text"] if part["type"] == "text" else f"<{part['type']}>" for part in message["content"])
    return {**message, "content": "".join(parts)}
