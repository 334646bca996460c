"""How to tell which trainer a reward function was written for."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from types import ModuleType
from typing import Any, Literal

from mmrl.rewards.runtime.code import Usage

Signature = Literal["mmrl", "trl", "vlm_r1", "time_r1", "swift", "easyr1", "easyr1_sequential", "verl", "verl_batch"]

ONE_AT_A_TIME = ("mmrl", "easyr1_sequential", "verl")
WITH_COLUMNS = ("trl", "vlm_r1", "time_r1", "swift")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")
_COMPLETIONS = {"completion", "completions", "completion_ids", "reward_input", "reward_inputs", "infer_requests"}
_VLM_R1 = {"accu_reward_method", "image_grid_thw"}
_TEXT_OPERATIONS = {
    *("re", "search", "match", "fullmatch", "findall", "finditer", "sub"),
    *("strip", "lower", "split", "partition", "rpartition", "find", "rfind", "startswith", "endswith", "str"),
}


def reads_completions(signature: inspect.Signature) -> bool:
    """Whether any trainer would hand it a completion."""
    return any(
        name in _COMPLETIONS or name.removesuffix("s") in _VERL or parameter.kind is parameter.VAR_KEYWORD
        for name, parameter in signature.parameters.items()
    )


def detect(function: Callable[..., Any], module: ModuleType | None, usage: Usage, given: Collection[str]) -> Signature:
    """The signature, from the names of the parameters. Those in ``given`` are the user's own."""
    parameters = inspect.signature(function).parameters
    names, needed = list(parameters), required(function, given)
    first = names[0] if names else ""
    if "solution_str" in names or "solution_strs" in names:
        return "verl" if "solution_str" in names else "verl_batch"
    is_object = not (inspect.isroutine(function) or isinstance(function, partial))
    is_plugin = any(cls.__name__.endswith("ORM") for cls in type(function).__mro__)
    if (is_plugin or (is_object and "completions" in names)) and not {"prompts", "completion_ids"} & {*names}:
        return "swift"
    if {"prompts", "completion_ids", "completions"} & {*names}:
        if _VLM_R1 & {*names, *usage.strings}:
            return "vlm_r1"
        return "time_r1" if "completions" in names and _reads_strings(parameters["completions"], usage) else "trl"
    declared = getattr(module, "REWARD_TYPE", None)
    is_easyr1 = declared or first in ("reward_input", "reward_inputs")
    is_compute_score = getattr(function, "__name__", "") == "compute_score"
    # verl calls its own scorers by position, so they name the response as they like.
    if not is_easyr1 and len(needed) > 1 and needed[0].removesuffix("s") != "ground_truth":
        if "ground_truths" in needed:
            return "verl_batch"
        if "ground_truth" in needed or is_compute_score:
            return "verl"
    if first == "completion":
        return "mmrl"
    if is_easyr1 or is_compute_score:
        sequential = declared == "sequential" if declared else first == "reward_input"
        return "easyr1_sequential" if sequential else "easyr1"
    return "trl"


def second_guess(first: Signature | None, mentioned: Collection[str], error: Exception) -> Signature | None:
    """What to try when the first call fails: TRL's forks share its parameters, and differ in what they put in them."""
    if first not in ("trl", "time_r1"):
        return None
    if isinstance(error, TypeError | AttributeError):  # a chat for a string, or the other way round
        return "trl" if first == "time_r1" or "content" in mentioned else "time_r1"
    looks_for_tags = first == "trl" and any("<answer>" in text for text in mentioned)
    return "vlm_r1" if looks_for_tags and isinstance(error, IndexError) else None


def required(function: Callable[..., Any], given: Collection[str]) -> list[str]:
    """The parameters that have no value yet."""
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return [p.name for p in named if p.default is p.empty and p.name not in given]


def verl_names(function: Callable[..., Any], given: Collection[str], plural: bool) -> dict[str, str]:
    """The function's own names for the response and the reference, where they are not verl's."""
    known = [name + "s" * plural for name in _VERL]
    parameters = inspect.signature(function).parameters
    if known[1] in parameters:
        return {}
    unnamed = (name for name in known[1:3] if name not in parameters)
    return dict(zip(unnamed, (name for name in required(function, given) if name not in known), strict=False))


def _reads_strings(completions: inspect.Parameter, usage: Usage) -> bool:
    """Whether it works on text, and never takes that out of a chat."""
    annotated = str(completions.annotation).lower().endswith(("list[str]", "sequence[str]"))
    return "content" not in usage.strings and (annotated or bool(_TEXT_OPERATIONS & usage.names))
