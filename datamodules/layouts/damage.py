"""Text that an editor or a spreadsheet has damaged, so that no answer to it can be right."""

import re

from mmrl.utils.errors import RecordError

from ..warn_once import warn_once

SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я0/_.]+[!?]|#(?:N/[ABD]|NV|Н/Д)|Err:5\d\d|#{5,}")  # noqa: RUF001
_ESCAPES = {
    "\a": ("a", "bell"),
    "\b": ("b", "backspace"),
    "\f": ("f", "form feed"),
    "\v": ("v", "vertical tab"),
    "\t": ("t", "tab"),
    "\r": ("r", "carriage return"),
    "\n": ("n", "line feed"),
}
# A tab or a line break is usual in text, so it counts only before what is left of a LaTeX command.
_COMMAND = re.compile(
    r"[\a\b][a-z]*|\f[a-z]{2,}|\v(?:ec|ar[a-z]+|ert|dots)\b"
    r"|\t(?:imes|heta|riangle|ilde|frac|herefore|ext(?:bf|it|rm)?(?=\{)|an(?=[(\\^{]))(?![a-z])"
    r"|\r(?:ight(?:arrow|(?=[)\]|.\\]))|angle(?= ?[$\\])|floor(?= ?[$\\])|ceil)(?![a-z])|\n(?:abla|otin)\b"
)
_SHORT_COMMAND = re.compile(r"(?:\t(?:an|au|o|op)|\r(?:ho|m|angle|floor)|\n(?:eq|eg))(?![a-z])")
_FORMULA = re.compile(r"\$[^$]+\$|\\\([^$]{1,200}?\\\)")


def lost_backslash(text: str, is_formula: bool = False) -> str | None:
    r"""What is wrong, if a LaTeX command was written with one backslash: JSON reads \frac as a form feed and "rac"."""
    found = _COMMAND.search(text)
    if not found and _SHORT_COMMAND.search(text):
        formulas = [text] if is_formula and len(text) < 100 else _FORMULA.findall(text)
        found = next(filter(None, map(_SHORT_COMMAND.search, formulas)), None)
    if not found:
        return None
    letter, name = _ESCAPES[found[0][0]]
    command = f"\\{letter}{found[0][1:20]}"
    return (
        f"holds the control character \\{letter} ({name}), which is what {command} becomes when it is written with "
        f"one backslash. Double each backslash, as in \\{command}."
    )


def stripped(text: str) -> str:
    """Without the white space around it, unless that is what is left of a backslash, which must yet be found."""
    return text if lost_backslash(text[:40]) else text.strip()


def check_texts(prompt: str, answers: list[str], responses: list[str]) -> None:
    """A damaged prompt or reference makes a bad record. Responses only warn, since RL does not read them."""
    if problem := lost_backslash(prompt):
        raise RecordError(f"its prompt {problem}")
    for answer in answers:
        if problem := lost_backslash(answer, is_formula=True):
            raise RecordError(f"its answer {problem}")
    if problem := next(filter(None, map(lost_backslash, responses)), None):
        warn_once(f"A response {problem}")
