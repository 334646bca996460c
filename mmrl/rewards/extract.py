"""Finds the final answer in a completion, and the references in a record. Everything here runs in linear time."""

import json
import re
from collections.abc import Callable
from itertools import pairwise

from mmrl.records.sample import Sample
from mmrl.rewards.base import Completion
from mmrl.rewards.commitment import ANSWER_IS, RETRACTS, Mention, bearing_on_mark, committed, contradicts, is_firm
from mmrl.rewards.markup import BOX, braced, plain, tidy, unstyled

_BOX = "\\boxed{"
_THINK = r"(?:think|thinking|reasoning)"
_OPENS = re.compile(rf"<{_THINK}>|◁think▷|\[THINK\]")
_CLOSES = re.compile(rf"</{_THINK}>|◁/think▷|\[/THINK\]")
_ANSWER_TAG = re.compile(r"</?answer>")
_FINISHED = re.compile(r"(?<!\d)[.!。]|[.!](?=\s)|[\n}]|</answer>")
_NEXT_SENTENCE = re.compile(r"(?<!\b[A-Za-z])[.!?] |\n")  # "B. basil" is one sentence
_LEAD = re.compile(ANSWER_IS, re.IGNORECASE)
_STATEMENT = re.compile(
    rf"(?:{ANSWER_IS}):? ([^\s.]{{1,40}}(?: [^\s.]{{1,40}}){{0,2}})(?:\.(?!\S)|$)", re.IGNORECASE | re.MULTILINE
)
_OR = re.compile(r"\bor\b|或|/", re.IGNORECASE)
_OR_BEFORE = re.compile(r"\w,? or\Z|或\Z")
_SIDES = re.compile(r" ?(?:=|≈|\\approx) ?")
_SIGN = re.compile(r"(?<![\w-])[-√]\Z")
_FACTOR = re.compile(r" ?(?:\\sqrt|\\pi|[√π]|\^\{?\d)")
_WORKED = re.compile(r"^#### ?(\S.*)\Z", re.MULTILINE)

Span = tuple[int, int, int, int]  # the start of a mark, the start and end of what it holds, and its own end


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
    """The record's answer, without any tags, box or working around it."""
    return None if sample.answer is None else _reference(sample.answer)


def references(sample: Sample, whole: bool = False) -> list[str]:
    """The answers that count as right: each item of a list, or else the one. None of them is empty.

    ``whole`` keeps the text around a box, for rewards that compare free text.
    """
    items = _listed(sample) or [sample.answer or ""]
    found = [unstyled(after_reasoning(item)).strip() if whole else _reference(item) for item in items]
    return list(dict.fromkeys(filter(None, found)))


def opens_reasoning(prompt: str) -> bool:
    """Whether the chat template has begun the reply with ``<think>``."""
    return any(not prompt[match.end() :].strip() for match in _OPENS.finditer(prompt, max(0, len(prompt) - 32)))


def reply(completion: Completion) -> str:
    """What follows the reasoning. It is empty if the reasoning, an answer element or a box was never closed.

    Of a completion that was cut off, the finished sentences count once its reasoning or its answer element is closed.
    Without either, all of it may be reasoning, so it counts only as a single sentence: see ``breaks_off``.
    """
    *reasoning, text = _CLOSES.split(completion.text)
    if _OPENS.search(text) or (not reasoning and opens_reasoning(completion.prompt)):
        return ""
    text = text.replace("<|begin_of_box|>", _BOX).replace("<|end_of_box|>", "}")
    if text.rfind("<answer>") > text.rfind("</answer>"):
        return ""
    closed = {start for kind, start, _, _ in braced(text) if kind == "box"}
    if any(box.start() not in closed for box in re.finditer(BOX, text)):
        return ""
    if not completion.truncated:
        return text.strip()
    if _closes_reasoning(completion) or "</answer>" in text:
        finished = max((match.end() for match in _FINISHED.finditer(text)), default=0)
        return text[:finished].strip() if is_firm("", tidy(text[finished:])) else ""
    boxes = _boxes(text)
    if _NEXT_SENTENCE.search(tidy(text)) or (boxes and breaks_off(completion, tidy(text[boxes[-1][3] :]))):
        return ""
    return text.strip()


def breaks_off(completion: Completion, after: str) -> bool:
    """Whether a completion was cut off with nothing closed, and its answer is followed by these further words."""
    closed = "</answer>" in completion.text or _closes_reasoning(completion)
    return completion.truncated and not closed and bool(after.strip(" .!)]\"'"))


def _closes_reasoning(completion: Completion) -> bool:
    """A block that the prefill has closed does not count, since the model may reason after it."""
    return bool(_CLOSES.search(completion.text.removeprefix(completion.prefill)))


def split_reasoning(text: str, lead: str) -> tuple[str, str] | None:
    """The reasoning, and the tag that closes it. Without that tag it ends where ``lead`` or a mark opens the answer."""
    if closes := list(_CLOSES.finditer(text)):
        return text[: closes[-1].start()], closes[-1][0]
    starts = [text.index(mark) for mark in (lead.strip(), "<answer>", _BOX) if mark and mark in text]
    return (text[: min(starts)], "") if starts else None


def free_text(completion: Completion) -> str:
    """The reply's answer element, or else all of it, unstyled. It is empty if there are several different elements."""
    return unstyled(_element(reply(completion))).strip()


def given_answer(completion: Completion) -> str:
    """What the reply's answer element holds, and within that its boxes, or else all of it.

    It is empty if the words around these deny or doubt them. Different boxes come back as one list.
    """
    return _given(reply(completion))


def short_answer(completion: Completion) -> str:
    """The given answer without a lead such as "The answer is". It is empty if the reply states another as well."""
    whole = reply(completion)
    answer = _given(whole)
    text = tidy(answer)
    if lead := _LEAD.search(text):
        answer = text[lead.end() :].lstrip(": \n") if is_firm(text[: lead.end()], "") else ""
    expected = plain(answer)
    stated = (plain(match[1]) for match in _STATEMENT.finditer(tidy(_ANSWER_TAG.sub(" ", whole))))
    return answer if all(each in expected or expected in each for each in stated) else ""


def read_answer(
    completion: Completion, find: Callable[[str], list[Mention]], rewrite: Callable[[str], str] = str
) -> list[Mention]:
    """The answer that a completion commits to, among those that ``find`` sees in its tidy and rewritten text."""
    text = reply(completion)
    answer, whole = tidy(_given(text)), tidy(_ANSWER_TAG.sub(" ", text))
    if not answer or whole.split() == tidy(completion.sample.question).split():
        return []
    answer, whole = rewrite(answer), rewrite(whole)
    chosen = committed(answer, find(answer))
    if not chosen or breaks_off(completion, answer[chosen[-1].end :]):
        return []
    if whole == answer:
        return chosen
    # A box may hold one side of an equation, whose other side is then no other answer.
    around = [each for each in find(whole) if answer not in _SIDES.split(whole[each.start : each.end])[:-1]]
    return [] if contradicts(whole, around, {mention.value for mention in chosen}) else chosen


def _listed(sample: Sample) -> list[str]:
    """The items of a reference that is a list. The text "[1, 2]" is one answer, unless the record held a list."""
    try:
        items = json.loads(after_reasoning(sample.answer or ""))
    except (ValueError, RecursionError):
        return []
    if not isinstance(items, list):
        return []
    held = any(isinstance(value, list) and value == items for value in sample.columns.values())
    kinds = (str, int, float) if held else str
    return list(map(str, items)) if all(isinstance(item, kinds) for item in items) else []


def _reference(text: str) -> str:
    text = after_reasoning(text).strip()
    if worked := _WORKED.search(text.rpartition("\n")[2]):  # GSM8K
        return worked[1]
    boxes = _boxes(text)
    return text[boxes[-1][1] : boxes[-1][2]].strip() if boxes else text


def _element(text: str) -> str:
    answers = _marked(text, elements) if (elements := _elements(text)) else [text]
    return answers[0] if len(answers) == 1 else ""


def _given(text: str) -> str:
    text = _element(text)
    if boxes := _boxes(text):
        if any(_SIGN.search(text[max(0, box[0] - 2) : box[0]]) or _FACTOR.match(text, box[3]) for box in boxes):
            return unstyled(text)  # the box holds only a part of a formula
        between = (text[before[3] : after[0]] for before, after in pairwise(boxes))
        return (" or " if any(map(_OR.search, between)) else ", ").join(_marked(text, boxes))
    return text


def _marked(text: str, spans: list[Span]) -> list[str]:
    """The different answers that marks hold, from the last correction on. None, if one of them is not firm."""
    spans = [span for span in spans if text[span[1] : span[2]].strip()]
    edges = [0, *(edge for span in spans for edge in (span[0], span[3])), len(text)]
    gaps = [tidy(text[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    first = max((place for place, gap in enumerate(gaps[:-1]) if RETRACTS.search(gap)), default=0)
    answers: dict[str, str] = {}
    for place, (_, start, end, _) in enumerate(spans[first:], first):
        # An "or" between two marks is left to the grader: x = 2 or x = 3 is one answer.
        after = "" if place < len(spans) - 1 and _OR.fullmatch(gaps[place + 1].strip(", ")) else gaps[place + 1]
        if not is_firm(bearing_on_mark(gaps[place]), after) or (place == first and _OR_BEFORE.search(gaps[place][-8:])):
            return []
        answers.setdefault(plain(text[start:end]), text[start:end].strip())
    return list(answers.values())


def _elements(text: str) -> list[Span]:
    return [
        (*opening.span(), *closing.span())
        for opening, closing in pairwise(_ANSWER_TAG.finditer(text))
        if (opening[0], closing[0]) == ("<answer>", "</answer>")
    ]


def _boxes(text: str) -> list[Span]:
    """The boxes that hold no other box."""
    boxes = [(start, inside, end, end + 1) for kind, start, inside, end in braced(text) if kind == "box"]
    return [box for box, following in pairwise([*boxes, (len(text),) * 4]) if following[0] >= box[3]]
