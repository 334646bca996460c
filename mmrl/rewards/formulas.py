"""Finds the formulas in a text, and compares two of them."""

import re
import unicodedata
from collections.abc import Hashable
from typing import Any

from mmrl.rewards.commitment import Mention
from mmrl.rewards.markup import plain
from mmrl.rewards.numbers import OTHER_SCALE, SCALES, VULGAR, find_numbers, spelled_numbers
from mmrl.rewards.units import CLOCK, UNIT, same_time, unit_at, units_agree, with_degree_sign
from mmrl.utils.internal_errors import needed

_LONGEST = 2000  # characters. The parser is slower than linear, so a longer formula is only compared as text.
_SIGNS = str.maketrans(
    {"π": "\\pi ", "∞": "\\infty ", "\N{MULTIPLICATION SIGN}": "\\times ", "·": "\\cdot ", "÷": "/", "±": "\\pm "}
    | {"≤": "\\le ", "≥": "\\ge ", "≠": "\\ne ", "≈": "=", "\N{UNION}": "\\cup ", "θ": "\\theta ", "∠": "\\angle "}
    | {"△": "\\triangle ", "€": "", "£": "", "¥": ""}
    | {
        sign: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", sign).split("\N{FRACTION SLASH}"))
        for sign in VULGAR
    }
)
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴-⁹⁻]+")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (
            r"(?:√|(?<![\\A-Za-z])sqrt) ?(?:\(([^()]{1,80})\)|\{([^{}]{1,80})\}|(\d{1,30}(?:\.\d{1,30})?|[a-z]))",
            r"\\sqrt{\1\2\3}",
        ),
        (r"∛ ?(\d{1,30})", r"\\sqrt[3]{\1}"),
        (r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln)(?![A-Za-z])", r"\\\1"),
        (r"(?<![\d.])(\d{1,9}) (\d{1,2})/(\d{1,3})(?!\d)", r"\1\\frac{\2}{\3}"),
        (r"(?<=\d)[eE]([-+]?\d{1,3})\b", r"\\times 10^{\1}"),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"(?<=\d) times (?=\d)", r" \\times "),
        (r"(?<=\d) (?:divided by|over) (?=\d)", "/"),
        (r"\b(?:the )?square root of (\d{1,30})", r"\\sqrt{\1}"),
        (r"\btwice (?=\d)", r"2 \\times "),
        (r"\bhalf of (?=\d)", r"0.5 \\times "),
        (r"(?<=\d) squared\b", "^2"),
        (r"(?<=\d) cubed\b", "^3"),
        (r"\*\*", "^"),
        (r"\\approx", "="),
        (r",? or (?=[a-z] ?(?:[=<>]|\\[lg]e))", ", "),  # x = 2 or x = 3
        *((rf"(?<=\d) {word}s?\b", rf"\\times {scale}") for word, scale in SCALES.items()),
    ]
]
# A few letters beside a digit or a sign are variables, as in 2xy. Other runs of letters are words.
_PIECES = re.compile(
    r"(?P<command>\\(?:begin|end|operatorname|mathbb)\{\w{1,20}\}|\\[A-Za-z]+|\\.|_\{\w{1,20}\})"
    r"|(?P<word>[A-Za-z][a-z]++(?:'[a-z]+)?|\bI\b|(?<![^\n.] )\b[Aa](?= [a-z]{3})|[\u3040-\ud7ff]+)"
    r"|(?P<stop>[.:;!?](?= |\Z)|\n|[\"—#•])|[(\[{]|[)\]}]|[A-Z]+"
)
_SHORT_WORD = re.compile(r"(?i:is|it|of|to|or|so|in|be|as|at|by|if|no|we|on|and|the|not|are|was|has|get|but|for)")
_TOUCHES = re.compile(r"[\d)}]\Z|[-+*/^=({] ?\Z")
_TOUCHED = re.compile(r"[\d^_}]| ?[+*/=]| - ")
_HAS_CONTENT = re.compile(r"[\d\\]|[A-Za-z] ?[-+*/^=<>]|\A\(?[A-Za-z]\)?\Z|\A[A-Z]+\Z")
_POINTS = re.compile(r"[A-Z]{2,}")


def as_latex(text: str) -> str:
    """A tidy text with its signs and number words as math-verify reads them."""
    pieces = list(text)
    for number in spelled_numbers(text):
        pieces[number.start : number.end] = [str(number.value)] + [""] * (number.end - number.start - 1)
    text = with_degree_sign("".join(pieces))
    text = _SUPERSCRIPTS.sub(lambda run: f"^{{{unicodedata.normalize('NFKC', run[0])}}}", text)
    text = text.translate(_SIGNS).replace("\N{MINUS SIGN}", "-")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def find_formulas(text: str) -> list[Mention]:
    """Each stretch between the words of a LaTeX text that holds a formula, with the formula as the detail."""
    cuts, depth, resume = [(0, 0)], 0, 0
    for piece in _PIECES.finditer(text):
        start, end = piece.span()
        if start < resume:
            continue
        depth = max(0, depth + (piece[0] in "([{") - (piece[0] in ")]}"))
        if piece.lastgroup == "word":
            after_number = re.search(r"(?:[\d}°]|\\pi) {0,2}\Z", text[max(0, start - 5) : start])
            if after_number and (unit := UNIT.match(text, start)):
                resume = unit.end()
                continue
            touches = _TOUCHES.search(text[max(0, start - 2) : start]) or _TOUCHED.match(text, end)
            if len(piece[0]) <= 3 and piece[0].isascii() and touches and not _SHORT_WORD.fullmatch(piece[0]):
                continue
        factorial = piece[0] == "!" and len(text) < 8
        in_formula = (depth and piece[0] in ";:\n") or (
            piece[0] == "\n" and "\\begin" in text[max(0, start - 200) : start]
        )
        ratio = piece[0] == ":" and re.search(r"\d ?: \d", text[max(0, start - 2) : end + 2])
        if piece.lastgroup in ("word", "stop") and not (factorial or in_formula or ratio):
            cuts.append((start, end))
    mentions = []
    for (_, start), (end, _) in zip(cuts, [*cuts[1:], (len(text), 0)], strict=True):
        stretch = text[start:end]
        start += len(stretch) - len(stretch.lstrip(" ,)="))
        formula = stretch.lstrip(" ,)=").rstrip(" ,(")
        if formula.count(")") + formula.count("]") > formula.count("(") + formula.count("["):
            formula = formula.removesuffix(")")
        if _HAS_CONTENT.search(formula):
            end = start + len(formula)
            if scaled := OTHER_SCALE.match(text, end):  # an unknown factor, so that it equals no number
                end, formula = scaled.end(), f"{formula} \\cdot \\omega"
            mentions.append(Mention(start, end, _result(formula), formula))
    return mentions


def _result(formula: str) -> Hashable:
    """What a formula comes to, as far as can be seen without a parser: x = 1/2 is the same answer as 0.5."""
    result = _without_unit((formula if ", " in formula else formula.rpartition("=")[2]).strip())[0]
    numbers = find_numbers(result)
    whole = len(numbers) == 1 and numbers[0].end - numbers[0].start == len(result)
    return numbers[0].value if whole else result.replace(" ", "")


def _without_unit(formula: str) -> tuple[str, str]:
    for match in re.finditer(r"[\d})]|\\pi ?", formula[-60:]):
        end = max(0, len(formula) - 60) + match.end()
        unit, stop = unit_at(formula, end)
        variable = stop - end == 1 and formula[end] not in "m°%" and formula[end].isascii()  # 2s, but not 2 s
        algebra = (
            len(unit) == 1 and unit.isalpha() and re.search(r"(?<![\\A-Za-z])[a-z]\b", formula[:end].rpartition("=")[2])
        )
        if end < stop == len(formula) and not variable and not algebra:
            return formula[:end].strip(), unit
    return formula, ""


def same_formula(reference: str, answer: str) -> bool:
    """Whether two LaTeX texts are equal. This may take very long, so it belongs in a process that can be killed."""
    with needed("math-verify", "The reward MathAnswer"):
        from latex2sympy2_extended import NormalizationConfig
        from math_verify import LatexExtractionConfig, parse, verify

    if reference == answer:
        return True
    (reference, reference_unit), (answer, unit) = _without_unit(reference), _without_unit(answer)
    sides = [text.rpartition("=")[2].strip() for text in (reference, answer)]
    if any(re.fullmatch(CLOCK, side) for side in sides):  # which math-verify would read as ratios
        return same_time(sides[0], reference_unit, sides[1], unit)
    if not units_agree(reference_unit, unit) or len(answer) > _LONGEST:
        return False
    # Letters are multiplied, in any order, so ABC would equal ACB.
    if re.search("(?<![\\\\A-Za-z{])[A-Za-z]{4}", reference) or all(side.isalpha() for side in sides):
        return plain(sides[0]) == plain(sides[1])
    if sorted(_POINTS.findall(sides[0])) != sorted(_POINTS.findall(sides[1])):
        return False
    # math-verify's own removal of units would take the t off 2t.
    cleaning = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all")
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=cleaning)]

    def read(text: str, its_unit: str = "") -> list[Any]:
        return parse(f"\\boxed{{{text.replace('°', '')}{'%' * (its_unit == '%')}}}", config, parsing_timeout=None)

    expected, found = read(reference, reference_unit), read(answer, unit)
    # An exact value may be followed by its decimals, where math-verify would read only those.
    if "=" in answer and (decimals := re.fullmatch(r"-?\d+\.(\d+)", sides[1])):
        exact = read(answer.split("=")[-2])
        if verify(exact, read(sides[1]), float_rounding=len(decimals[1]), timeout_seconds=None):
            found = [*found, *exact]
    # It rounds to six places, at which all small numbers are equal.
    small = any(re.search(r"0\.000|10\^\{?-", side) for side in sides)
    return bool(verify(expected, found, float_rounding=30 if small else 6, timeout_seconds=None))
