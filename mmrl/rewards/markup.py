"""Takes Markdown and LaTeX's decoration off a text, in linear time."""

import re

BOX = r"\\(?:boxed|fbox|framebox) {0,3}\{"
_STYLE = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|emph|underline) {0,3}\{"
_BRACES = re.compile(rf"(?P<box>{BOX})|(?P<style>{_STYLE})|\\.|[{{}}]", re.DOTALL)
_SAME_SIGN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\N{MINUS SIGN}\N{EN DASH}\N{RIGHT SINGLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}“”、\N{FRACTION SLASH}",
    "--''\"\",/",
)
# Stars between two operands, as in 2**3 or 2 * 3, are arithmetic.
_BOLD = re.compile(r"(?<![0-9a-z)])\*\*|\*\*(?![0-9a-z(])|`|</?(?:b|strong|em|u)>|(?<!\w)__|__(?!\w)")
_ITALIC = re.compile(r"(?<![\w*)}])([*_])(?=\S)([^*_\n]{1,200})(?<=\S)\1(?![\w*])")
_MATH_MODE = re.compile(r"(?<!\\)\\[()\[\]]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])|\\!|(?<=\d)\\,(?=\d{3}\b)")
_SPACE = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad)|(?<=[\d}])~(?=\\|[A-Za-z ])")


def braced(text: str) -> list[tuple[str, int, int, int]]:
    """Each closed ``box`` or ``style`` command: its kind, its start, and the start and end of what it holds."""
    found, opened = [], []
    for match in _BRACES.finditer(text):
        if match.lastgroup or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened and (opening := opened.pop()).lastgroup:
            found.append((opening.lastgroup, opening.start(), opening.end(), match.start()))
    return sorted(found, key=lambda command: command[1])


def unstyled(text: str) -> str:
    """The text without bold, italics, boxes and font commands. What they hold stays."""
    pieces = list(text)
    for _, start, inside, end in braced(text):
        pieces[start:inside] = [" " * text[start - 1 : start].isalnum()] + [""] * (inside - start - 1)
        pieces[end] = ""
    return _ITALIC.sub(r"\2", _BOLD.sub("", "".join(pieces)))


def tidy(text: str) -> str:
    """The unstyled text without math delimiters or empty lines, with single spaces and ASCII punctuation."""
    text = _SPACE.sub(" ", _MATH_MODE.sub("", unstyled(text.translate(_SAME_SIGN))))
    text = text.replace("{,}", ",").replace("\\%", "%").replace("。", ". ")
    return "\n".join(" ".join(words) for line in text.splitlines() if (words := line.split()))


def plain(text: str) -> str:
    """The form in which two texts are compared: tidy, on one line, in lower case, without quotes or a full stop."""
    bare = " ".join(tidy(text).casefold().split()).removesuffix(".")
    bare = bare.removesuffix("!") if bare[-3:-1].isalpha() and len(bare) > 2 else bare  # 5! and n! are factorials
    if len(bare) > 2 and bare[0] == bare[-1] and bare[0] in "\"'":
        bare = bare[1:-1].removesuffix(".")
    return bare.strip() or text.strip()
