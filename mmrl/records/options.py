"""The options of a multiple-choice question."""

import re
from string import ascii_uppercase

_LINE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]*(\S.*)$", re.MULTILINE)


def listed_options(question: str) -> dict[str, str]:
    """The options that a question lists, by letter. Empty unless it has at least A and B."""
    options: dict[str, str] = {}
    for letter, text in _LINE.findall(question):
        if letter == "A":
            options = {}
        if ascii_uppercase.index(letter) == len(options):
            options[letter] = text.strip()
    return options if len(options) > 1 else {}
