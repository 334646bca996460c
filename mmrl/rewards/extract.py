"""Finds the final answer in a completion. Everything here runs in linear time."""

from mmrl.records.sample import Sample

_BOX = "\\boxed{"


def boxed(text: str) -> str | None:
    """What the last ``\\boxed{}`` holds, if it is closed."""
    start = text.rfind(_BOX)
    if start < 0:
        return None
    depth, escaped = 1, False
    for index, character in enumerate(text[start + len(_BOX) :], start + len(_BOX)):
        if not escaped:
            depth += (character == "{") - (character == "}")
        if not depth:
            return text[start + len(_BOX) : index]
        escaped = character == "\\" and not escaped
    return None


def tagged(text: str) -> str | None:
    """What the last ``<answer>`` element holds."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, inside = before.rpartition("<answer>")
    return inside if opened and closed else None


def after_reasoning(text: str) -> str:
    """The answer element if there is one, or else all that follows the reasoning."""
    inside = tagged(text)
    return text.rpartition("</think>")[2] if inside is None else inside


def final_answer(text: str) -> str:
    """The last box after the reasoning, or else all that stands there."""
    text = after_reasoning(text)
    inside = boxed(text)
    return (text if inside is None else inside).strip()


def reference_answer(sample: Sample) -> str | None:
    """The record's answer, without any tags or box around it."""
    return None if sample.answer is None else final_answer(sample.answer)
