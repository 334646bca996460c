"""A record's reference answer as text."""

import re
from typing import Any

from ..readers.literals import parse_literal
from .chat import as_text
from .damage import stripped

_TAGGED = re.compile(r"\s*<answer>(.*)</answer>\s*", re.DOTALL)


def untagged(answer: Any) -> Any:
    """Without the one ``<answer>`` element that is around it."""
    tagged = _TAGGED.fullmatch(answer) if isinstance(answer, str) else None
    return stripped(tagged[1]) if tagged and "<answer>" not in tagged[1] else answer


def listed_answers(answer: Any) -> Any:
    """A table holds several accepted answers as Python prints a list of texts. Rewards read such a list as JSON."""
    if isinstance(answer, str) and answer.startswith("['"):
        items = parse_literal(answer)
        if isinstance(items, list) and all(isinstance(each, str) for each in items):
            return as_text(items)
    return answer
