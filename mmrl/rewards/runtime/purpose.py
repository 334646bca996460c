"""Guesses whether a user's reward grades the answer, or only its form or length. It seldom says so itself."""

import re
from typing import Any

from mmrl.rewards.base import Reward
from mmrl.rewards.runtime.code import usage_of

_FORM = re.compile(r"format|length|\blen\b|long|short|brev|repet|penal|punish|divers|\btags?\b|structure|style")
_REFERENCE = re.compile(r"(reference_)?(answer|solution|ground_truth|reference|label|target|gt|gold)s?")


def is_named_for_form(name: str) -> bool:
    """Whether a reward's name speaks of form or length."""
    return bool(_FORM.search(name.lower().replace("_", " ")))


def grades_answers(reward: Reward) -> bool:
    """Whether it claims to judge answers, and its code reads the reference."""
    if not reward.judges_answer:
        return False
    function: Any = getattr(reward, "_function", reward)
    if function is reward and type(reward).__module__.startswith("mmrl.rewards."):
        return True
    usage = usage_of(function if function is not reward else [type(reward).score, type(reward).__call__])
    read = usage.strings | usage.names | usage.arguments
    return not is_named_for_form(reward.name) and any(map(_REFERENCE.fullmatch, read))
