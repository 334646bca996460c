"""Finds the numbers that a text names, in digits or in English words."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from functools import cache

from mmrl.rewards.commitment import Mention
from mmrl.rewards.units import CLOCK, same_time, unit_at, units_agree, with_degree_sign

VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SUFFIXES = SCALES | {"k": 10**3, "万": 10**4, "亿": 10**8}
_SUPERSCRIPT = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,30}(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![A-Za-z0-9)%°])-[€£¥]?|\b(?:minus|negative) )?(?<![A-Za-z_\d])(?:(?P<clock>{CLOCK})"
    rf"|(?:(?P<whole>\d{{1,9}}) ?)?(?:(?P<vulgar>[{VULGAR}])|\\[dt]?frac ?(?:\{{ ?(?P<top>-?{_DECIMAL}) ?\}} ?"
    rf"\{{ ?(?P<bottom>{_DECIMAL}) ?\}}|(?P<digits>\d\d)))"
    rf"|(?:(?P<mixed>\d{{1,9}}) (?=\d{{1,2}}/))?(?P<number>{_DECIMAL})(?: ?/ ?(?P<divisor>{_DECIMAL}))?"
    r"(?:(?:[eE]| ?(?:\N{MULTIPLICATION SIGN}|x|\*|\\times|\\cdot) ?10(?:\^\{?|(?=[⁰¹²³⁴-⁹⁻])))"
    r"(?P<exponent>[-+⁻]?[\d⁰¹²³⁴-⁹]{1,3})\}?)?)"
    rf"(?P<scale>(?: (?i:{'|'.join(SCALES)})\b|k\b| ?[万亿]){{1,2}})?"
)
_OPERATOR = r"[+*^/÷\N{MULTIPLICATION SIGN}·]|\\times|\\cdot|\\div|(?<= )[-x](?= )"
_PART_BEFORE = re.compile(
    rf"(?:[√∛±^{{]|\\pm|sqrt|(?:root|half|multiple|factor|square|cube) of|twice|double|plus|times"
    rf"|[A-Z]{{2}}-|log|ln|sin|cos|tan|[\d)a-z] ?(?:{_OPERATOR})) ?\(?\Z"
)
OTHER_SCALE = re.compile(
    r"[MB]\b| ?(?:bn|mn|factorial|(?:ten|hundred|thousand)ths?|(?:hundred|thousand|[mb]illion)s)\b"
)
_PART_AFTER = re.compile(
    rf" ?(?:[√π²³^]|\\pi|\\sqrt|pi\b|sqrt|squared|cubed|(?:plus|minus|times|divided by|over) \d"
    rf"|(?:{_OPERATOR}) ?(?:[\d(\\]|[a-z]\b))|[+xyzn](?![A-Za-z])"
    r"|[.:/]\d"
)
_ORDINAL = re.compile(r"(?:st|nd|rd|th|D)\b")
_NUMBERED = re.compile(r"\b(?:Figure|Fig\.|Image|Frame|Table|Question) \Z", re.IGNORECASE)
_BREAKDOWN = re.compile(r"(?: [a-z]+){0,5}(?:: | \()([\w ,+]{1,80})(?:\)|\.(?!\d)|\Z)")
_STEP = re.compile(r"\b(?:Step|Case) \Z")
_WORD = re.compile(r"[A-Za-z]+")
_PRONOUN = re.compile(
    r"\b(?:no|this|that|which|the|each|every|any|another|other|last|first|right|correct|next|same|an? \w+"
    r"|the \w+(?<!s))"
    r" \Z",
    re.IGNORECASE,
)
_PRONOUN_AFTER = re.compile(r" (?:can|cannot|could|might|may|must|should|would|another|by one|of|moment)\b|'s")


def find_numbers(text: str) -> list[Mention]:
    """Each number in a tidy text, with its unit as the detail.

    The value is a fraction, or the text of a time. A part of a longer formula, as in 5√2, has its offset as a tuple,
    which equals no number. Those to the left of an equals sign are working, and are left out.
    """
    found: list[Mention] = []
    ordinals: list[Mention] = []
    resume = 0
    digits = [Mention(*match.span(), _value(match)) for match in _NUMBER.finditer(text)]
    for mention in sorted([*digits, *spelled_numbers(text)], key=lambda each: each.start):
        start, value = mention.start, mention.value
        if start < resume or (found and start < found[-1].end):
            continue
        tail = text[mention.end : mention.end + 48]
        signed = with_degree_sign(tail)
        unit, length = unit_at(signed, 0)
        end = mention.end + (length and length + len(tail) - len(signed))
        goes_on = _PART_AFTER.match(signed, length) or OTHER_SCALE.match(tail)
        if value is None or goes_on or _PART_BEFORE.search(text[max(0, start - 14) : start]):
            value = (start,)
        if re.search(r"(?:=|≈|\\approx) ?\Z", text[max(0, start - 8) : start]):
            while found and re.fullmatch(
                r"[^A-Za-z,;\n]{0,12}|.{0,2}(?:x|\\[a-z]+).{0,3}", text[found[-1].end : start]
            ):
                start = found.pop().start
        opens_a_line = text[start - 1 : start] == "\n" or (not start and re.search(r"\n2[.)] ", text))
        counts_off = (opens_a_line and re.match(r"[.)] [A-Za-z]", tail)) or _STEP.search(
            text[max(0, start - 8) : start]
        )
        if not counts_off:
            names = _ORDINAL.match(tail) or _NUMBERED.search(text[max(0, start - 10) : start])
            (ordinals if names else found).append(Mention(start, end, value, unit))
        # The parts in "5 cubes: 3 red and 2 blue" are no other answers.
        if (breakdown := _BREAKDOWN.match(text, end)) and not re.search(r"\bor\b", breakdown[1]):
            parts = list(map(int, re.findall(r"\d+", breakdown[1])))
            resume = breakdown.end() if len(parts) > 1 and sum(parts) == value else resume
    return found or ordinals


def same_number(one: Mention, other: Mention) -> bool:
    """Whether two numbers are equal, with units that agree. 50% is both 50 and 0.5."""
    if isinstance(one.value, str) and isinstance(other.value, str):
        return same_time(one.value, one.detail, other.value, other.detail)
    if not (isinstance(one.value, Fraction) and isinstance(other.value, Fraction)):
        return False
    shares = (
        {"%": one.value / 100, "": one.value}.get(one.detail),
        {"%": other.value / 100, "": other.value}.get(other.detail),
    )
    return units_agree(one.detail, other.detail) and (
        one.value == other.value or (None not in shares and shares[0] == shares[1])
    )


def _value(match: re.Match[str]) -> Fraction | str | None:
    if match["clock"]:
        return match["clock"]
    if len(match[0]) > 200:
        return None
    top, bottom = match["top"] or match["number"], match["bottom"] or match["divisor"] or "1"
    if match["digits"]:
        top, bottom = list(match["digits"])
    if match["vulgar"]:
        top, bottom = unicodedata.normalize("NFKC", match["vulgar"]).split("\N{FRACTION SLASH}")
    if not (divisor := Fraction(bottom.replace(",", ""))):
        return None
    value = Fraction(top.replace(",", "")) / divisor + int(match["whole"] or match["mixed"] or 0)
    value *= Fraction(10) ** int((match["exponent"] or "0").translate(_SUPERSCRIPT))
    for scale in re.findall(r"[a-z]+|\S", (match["scale"] or "").casefold()):
        value *= _SUFFIXES.get(scale, 1)
    return -value if match["sign"] else value


@cache
def _vocabulary() -> tuple[dict[str, int], dict[str, int]]:
    """The words for numbers below 100, and those for the parts of a whole."""
    from num2words import num2words

    parts = {num2words(n, to="ordinal") + plural: n for n in range(3, 13) for plural in ("", "s")}
    small = {num2words(n): n for n in (*range(20), *range(20, 100, 10))}
    return small, parts | {"half": 2, "halves": 2, "quarter": 4, "quarters": 4}


def spelled_numbers(text: str) -> Iterator[Mention]:
    """Each number in words, such as "twenty-one", "a hundred and five", "minus two" or "two thirds"."""
    small, _ = _vocabulary()
    matches = list(_WORD.finditer(text))
    place = 0
    while place < len(matches):
        first = matches[place]
        words = [first[0].lower()]
        if words[0] in small or words[0] in ("a", "half", "minus", "negative"):
            for match, previous in zip(matches[place + 1 : place + 24], matches[place : place + 23], strict=False):
                if match.start() - previous.end() != 1 or text[previous.end()] not in " -":
                    break
                words.append(match[0].lower())
            value, count = _spelled(words)
            before = text[max(0, first.start() - 24) : first.start()]
            pronoun = words[:count] == ["one"] and (
                _PRONOUN_AFTER.match(text, first.end())
                or (_PRONOUN.search(before) and not before.endswith(("number ", "digit ")))
            )
            if count and not pronoun:
                place += count - 1
                yield Mention(first.start(), matches[place].end(), value)
        place += 1


def _spelled(words: list[str]) -> tuple[Fraction, int]:
    """The number that these words begin with, and how many of them it takes."""
    small, parts = _vocabulary()
    if words[0] in ("minus", "negative") and len(words) > 1:
        value, count = _spelled(words[1:])
        return -value, count and count + 1
    if words[0] == "half":
        return (Fraction(6), 3) if words[1:3] == ["a", "dozen"] else (Fraction(1, 2), int(len(words) == 1))
    total, group, count = Fraction(0), Fraction(0), 0
    for place, word in enumerate(words):
        previous, following = words[place - 1] if place else "", "".join(words[place + 1 : place + 2])
        if word in small and (previous not in small or (small[previous] >= 20 and 0 < small[word] < 10)):
            group += small[word]
        elif word == "a" and not place and (following in SCALES or following in ("half", "quarter")):
            group += 1
        elif word in SCALES and (group or total):
            group *= SCALES[word]
            if SCALES[word] > 100:
                total, group = total + group, Fraction(0)
        elif word == "and" and count and words[place + 1 : place + 3] == ["a", "half"]:
            return total + group + Fraction(1, 2), place + 3
        elif word == "and" and previous in SCALES and following in small:
            continue
        elif word == "point" and count and following in small:
            digits = [small.get(each, 10) for each in words[place + 1 :]]
            digits = digits[: next((index for index, digit in enumerate(digits) if digit > 9), len(digits))]
            decimals = sum(Fraction(digit, 10**power) for power, digit in enumerate(digits, 1))
            return total + group + decimals, place + 1 + len(digits)
        elif word in parts and count:
            return (total + group) / parts[word], place + 1
        else:
            break
        count = place + 1
    return total + group, count
