"""Finds where a text says yes or no."""

import re

from mmrl.rewards.commitment import DOUBTS, NEGATES, Mention
from mmrl.rewards.markup import plain

_MEANING = {
    **dict.fromkeys(("yes", "yeah", "yep", "true", "是", "是的", "对", "对的"), True),
    **dict.fromkeys(("no", "nope", "false", "否", "不是", "不", "没有"), False),
}
# In "no dog", "no one" and "true colours" these words answer nothing.
_VERDICT = re.compile(
    r"\b(?:yes|yeah|yep|nope)\b|\b(?:no|true|false)\b(?!-[a-z])(?=(?! ?\w)| (?:and|or|nor|but|because|since|as|is"
    r"|are|could|might|if|instead|too|it|he|she"
    r"|they|there|the|this|that|I|we|yes|no|true|false|maybe)\b)"
    r"|(?:(?<!\w)|(?<=答案[是为])|(?<=或))(?:是的?|对的?|否|不是?|没有)(?:(?!\w)|(?=或))|(?<=[案为是])(?:yes|no)\b",
    re.IGNORECASE,
)
_QUESTION = re.compile(r"\b(?:is|are|was|were|do|does|did|has|have|can|will|would) ([^?\n]{1,300})\?", re.IGNORECASE)
_SENTENCE = re.compile(r"(?<=[.!?]) |\n")
_WORD = re.compile(r"\w+")
_EMPTY = {"a", "an", "the", "there", "this", "that", "any"}
_EMPTY |= {"is", "are", "was", "were", "be", "has", "have", "does", "do", "did", "can", "will"}


def yes_or_no(text: str) -> bool | None:
    """What a text means if it is one word such as "Yes" or "false"."""
    return _MEANING.get(plain(text))


def find_yes_no(text: str) -> list[Mention]:
    """Each yes or no in a tidy text, with True or False as the value."""
    return [Mention(*match.span(), _MEANING[match[0].casefold()]) for match in _VERDICT.finditer(text)]


def restated(text: str, question: str) -> bool | None:
    """The verdict of a tidy text with a clause that opens with the question's words, with or without a "not"."""
    asked = _QUESTION.findall(question)
    if not asked or NEGATES.search(asked[-1]) or " or " in asked[-1]:
        return None
    wanted = _stems(asked[-1])
    verdicts: set[bool | None] = set()
    for sentence in _SENTENCE.split(text):
        clauses = (_stems(NEGATES.sub(" ", re.sub(r"n't\b", "", clause))) for clause in sentence.split(", "))
        if len(wanted) > 1 and any(words[: len(wanted)] == wanted for words in clauses):
            negations = len(NEGATES.findall(sentence))
            asks = sentence.endswith("?") or _QUESTION.match(sentence + "?")
            unsure = asks or DOUBTS.search(sentence) or negations > 1 or " or " in sentence
            elsewhere = negations and not re.search(
                r"(?:is|are|was|were|do|does|did|has|have) ?n[o']t\b|\bno ", sentence
            )
            verdicts.add(None if unsure or elsewhere else not negations)
    return verdicts.pop() if len(verdicts) == 1 else None


def _stems(text: str) -> list[str]:
    return [word.removesuffix("s") for word in _WORD.findall(text.lower()) if word not in _EMPTY]
