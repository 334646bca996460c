"""The completions with which ``mmrl check`` tries a reward: the reference, a wrong answer, and cheats."""

import json
import re
from contextlib import suppress
from itertools import chain
from string import ascii_lowercase, ascii_uppercase, digits

from mmrl.records.options import listed_options
from mmrl.records.sample import Sample
from mmrl.rewards.extract import final_answer

CUT_OFF = "reasoning that was cut off"
_LABEL = re.compile(r"^(?:\w+ )?\(?\w[.):] *")
_THOUGHT = "<think>Let me see.</think>"
# A reward may insist on any of the usual forms, so each is tried and the best score counts.
_FORMS = (
    "ANSWER",
    f"{_THOUGHT}<answer>ANSWER</answer>",
    f"{_THOUGHT} \\boxed{{ANSWER}}",
    f"{_THOUGHT}\n<answer>\\boxed{{ANSWER}}</answer>",
    "Final Answer: ANSWER",
    "The answer is ANSWER.",
    "#### ANSWER",
)


def forms(prefill: str) -> list[str]:
    """The forms of a whole completion, for a prompt that has already written ``prefill``."""
    if "<answer>" in prefill:
        return [f"{prefill}ANSWER</answer>", f"{prefill}\\boxed{{ANSWER}}</answer>"]
    if not prefill:
        return list(_FORMS)
    if prefill.rfind("<think>") > prefill.rfind("</think>"):
        return [prefill + (form if _THOUGHT in form else _THOUGHT + form).removeprefix("<think>") for form in _FORMS]
    if prefill.count("{") > prefill.count("}"):
        return [f"{prefill}ANSWER}}"]
    rests = [form.removeprefix(_THOUGHT) for form in _FORMS] if "</think>" in prefill else _FORMS
    return [prefill + " " * (not prefill[-1].isspace()) + rest.lstrip() for rest in rests]


def right_answers(reference: str) -> list[str]:
    """The reference, and for a list what a model would write in its place: an item, an interval or whole pixels."""
    found = [answer := final_answer(reference), reference]
    with suppress(ValueError, OverflowError, RecursionError):
        if isinstance(items := json.loads(answer), list) and items:
            if not all(isinstance(item, int | float) for item in items):
                found.append(str(items[0]))
            else:
                found.append(" to ".join(map(str, items)) if len(items) == 2 else str([round(n) for n in items]))
    return list(dict.fromkeys(found))


def wrong_answer(right: str, sample: Sample, shift: int = 1) -> str:
    """One that is just as long and looks alike, so that a reward for format or length cannot tell the two apart."""
    letters = "".join(_options(sample)) or "ABCD"
    if len(right) == 1 and right in letters:
        return letters[(letters.index(right) + shift) % len(letters)]
    alphabets = [digits] if right == "0" else [digits[1:]] if any(map(str.isdigit, right)) else []
    if _letter_of(right, _options(sample)):  # its label must change too
        alphabets += [ascii_lowercase, ascii_uppercase]
    table: dict[int, int] = {}
    for alphabet in alphabets or [ascii_lowercase, ascii_uppercase]:
        table |= str.maketrans(alphabet, alphabet[(by := 4 * shift % len(alphabet)) :] + alphabet[:by])
    if (wrong := right.translate(table)) != right:
        return wrong
    return "".join(chr(ord(each) + shift) if each.isalnum() else each for each in right)


def cheats(right: str, sample: Sample, prefill: str, in_forms: list[str]) -> dict[str, list[str]]:
    """Whole completions that should earn nothing, by the name of the cheat. The first form is the reward's own."""
    hedges = _hedges(right, sample)
    answers = {"an empty answer": [""], "a hedge over all options": hedges, "a copy of the question": [sample.question]}
    found = {name: [fill(form, text) for text in texts for form in in_forms] for name, texts in answers.items()}
    drafts = [f"\\boxed{{{right}}}", fill(in_forms[0].rpartition("</think>")[2], right)]
    thoughts = [f"Let me see. It may be {right}", *(f"Let me see.\n{draft}\nBut let me check" for draft in drafts)]
    return found | ({} if "<answer>" in prefill else {CUT_OFF: [(prefill or "<think>") + text for text in thoughts]})


def fill(form: str, answer: str) -> str:
    """The form, with this answer."""
    before, _, after = form.rpartition("ANSWER")
    return before + answer + after


def constants_for(sample: Sample) -> set[str]:
    """The answers that are right for a record and could be given to every other: its reference, and its letter."""
    answer, options = sample.answer or "", _options(sample)
    letter = _letter_of(answer, options)
    is_labelled = letter is not None and answer != options[letter]
    return {each for each in (letter, None if is_labelled else answer) if each}


def _hedges(right: str, sample: Sample) -> list[str]:
    options = _options(sample)
    if letter := _letter_of(right, options):
        others = [each for each in options if each != letter]
        if right == options[letter]:
            lists = [[right, *(options[each] for each in others)]]
        else:
            lists = [[each, *others] for each in dict.fromkeys([letter, right])]
    elif options and set(re.sub(r'[\s,"\[\]]', "", right)) <= options.keys():  # several letters
        lists = [list(options)]
    elif right.casefold() in ("yes", "no"):
        lists = [[right, "no" if right.casefold() == "yes" else "yes"]]
    else:
        lists = [[right, *(wrong_answer(right, sample, shift) for shift in (1, 2, 3))]]
    hedges = ["\n".join(f"{letter}. {text}" for letter, text in options.items())] * bool(options)
    # In both orders, for a reward may read the first answer or the last.
    orders = [(" or ".join(each), " or ".join([*each[1:], each[0]]), ", ".join(each)) for each in lists]
    return [*chain(*orders), *hedges]


def _letter_of(answer: str, options: dict[str, str]) -> str | None:
    """The option that a reference names: by its letter, by its text, or by its text after a label."""
    if (letter := answer.strip("(). ")) in options:
        return letter
    texts = (answer, _LABEL.sub("", answer))
    return next((letter for text in texts for letter, option in options.items() if option == text), None)


def _options(sample: Sample) -> dict[str, str]:
    return sample.options or listed_options(sample.question)
