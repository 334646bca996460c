"""The options of a multiple-choice question."""

import re
from collections.abc import Iterable
from itertools import pairwise
from string import ascii_uppercase

# Each of these has a full-width form, which stands in for it one to one, so that offsets still hold.
_NARROW = {ord(character) + 0xFEE0: character for character in f"().:,;?{ascii_uppercase}"} | {ord("、"): "."}
_LETTER = r"(?:\*\*)?(?:[Oo]ption )?(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Za-z])(?:\.\)|[.):]| - ))(?:\*\*)?"
_ON_ITS_LINE = re.compile(rf"(?:^[ \t]*(?:[-*•] )?|(?i:\b(?:options|choices):) ?){_LETTER}", re.MULTILINE)
_WITHIN_A_LINE = re.compile(rf"(?<![^\s,;:?。]){_LETTER}")
_AFTER_A_WORD = re.compile(r"(?<!ptions)(?<!hoices)(?<=[a-z] )(?!\([A-Z])")
_SENTENCE_END = re.compile(r"(?<=\w\w)[.?] (?=[A-Z])")


def listed_options(question: str) -> dict[str, str]:
    """The options that a question lists, by capital letter. Empty unless it has at least A and B.

    They stand one a line or side by side, marked as in ``A.``, ``A)``, ``(A)``, ``[A]`` or ``A:``, in either letter
    case. Of several lists the last counts, since examples come first.
    """
    narrow = question.translate(_NARROW)
    if marks := _last_run(_ON_ITS_LINE.finditer(narrow)):
        return dict(zip(ascii_uppercase, _texts(question, marks), strict=False))
    # "... through point A. It ends at point B. Find ..." lists nothing.
    found = _WITHIN_A_LINE.finditer(narrow)
    marks = _last_run(mark for mark in found if _letter(mark) != "A" or not _AFTER_A_WORD.match(narrow, mark.start()))
    if not marks:
        return {}
    *texts, last = [text.removesuffix(" or").rstrip(",; ") for text in _texts(question, marks)]
    if not any(map(_SENTENCE_END.search, texts)):  # an instruction may follow on the same line
        last = _SENTENCE_END.split(last)[0]
    texts.append(last.removesuffix("?"))
    return dict(zip(ascii_uppercase, texts, strict=False)) if all(text.strip(".") for text in texts) else {}


def _letter(mark: re.Match[str]) -> str:
    return (mark[1] or mark[2]).upper()


def _last_run(marks: Iterable[re.Match[str]]) -> list[re.Match[str]]:
    """The last two or more marks that go through the alphabet from A."""
    runs: list[list[re.Match[str]]] = [[]]
    for mark in marks:
        run = runs[-1]
        if run and mark.re is _WITHIN_A_LINE and mark.start() - run[-1].end() < 2:
            continue  # an initial, as in "A. B. subtilis"
        if _letter(mark) == "A":
            runs.append([mark])
        elif run and ascii_uppercase.index(_letter(mark)) == len(run):
            run.append(mark)
    return next((run for run in reversed(runs) if len(run) > 1), [])


def _texts(question: str, marks: list[re.Match[str]]) -> list[str]:
    """What follows each mark: up to the next, or for the last to the end of its line."""
    texts = [question[mark.end() : following.start()] for mark, following in pairwise(marks)]
    return [text.strip() for text in (*texts, question[marks[-1].end() :].partition("\n")[0])]
