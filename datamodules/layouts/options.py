"""Shows a record's options under its question, once, and relates its reference to them."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from mmrl.records.options import listed_options
from mmrl.utils.errors import RecordError

from ..readers.literals import parse_literal
from ..warn_once import warn_once
from .chat import Chat, as_text
from .damage import stripped
from .fields import Fields, holds_value

_LETTERED = re.compile(r"(?:[(\[]([A-Za-z])[)\]][.:]?|([A-Za-z])[.):\uff0e\u3001])\s*(\S.*)", re.DOTALL)
_MARK = re.compile(r"[(\[]?\b([a-z])[.):\]]+ ?")
_BULLET = re.compile(r"^(?:[-*•] |\(?\d+[.):] ?)")
_HEADING = re.compile(r"\b(?:options|choices) ?:")
_INDEX = re.compile(r"\s*(\d{1,3})(?:\.0)?\s*")


def read_options(value: Any) -> tuple[dict[str, str], list[str]]:
    """Each option's text by its letter, and the lines that list them. Neither, if the value holds no options."""
    if isinstance(value, str) and value.strip().startswith(("[", "{")):
        value = parse_literal(value.strip())
    if isinstance(value, str):
        return listed_options(as_text(value)), [value.strip()]
    if isinstance(value, Mapping) and all(isinstance(value.get(key), list) for key in ("label", "text")):
        value = dict(zip(map(str, value["label"]), value["text"], strict=False))
    items = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list) else []
    if any(isinstance(each, Mapping | bytes) for each in items):
        return {}, []
    if isinstance(value, Mapping):
        by_key = {str(key).strip(): _text(text) for key, text in value.items() if holds_value(text)}
        by_letter = {key.upper(): text for key, text in by_key.items() if re.fullmatch("[A-Za-z]", key)}
        return by_letter, [f"{key}. {text}" for key, text in by_key.items()]
    while items and not holds_value(items[-1]):  # a table pads its shorter lists
        items = items[:-1]
    texts = list(map(_text, items))
    if len(texts) > len(ascii_uppercase):
        return {}, texts
    # Only letters that run from A are labels: E. coli and B. subtilis are names.
    marks = list(zip(ascii_uppercase, map(_LETTERED.fullmatch, texts), strict=False))
    if all(mark and (mark[1] or mark[2]).upper() == letter for letter, mark in marks):
        return {letter: mark[3] for letter, mark in marks if mark}, texts
    by_letter = dict(zip(ascii_uppercase, texts, strict=False))
    return by_letter, [f"{letter}. {text}" for letter, text in by_letter.items()]


def _text(option: Any) -> str:
    return stripped(str(option) if option is None or isinstance(option, bool) else as_text(option))


def show_options(chat: Chat, fields: Fields, answer: Any) -> dict[str, str]:
    """Add the options to the last question, unless it lists them. Returns them by the letters that the model sees."""
    name, given = fields.find("options")
    options, lines = read_options(given)
    if lines or (isinstance(given, str) and given.strip() in ("[]", "{}")):  # as MMMU's open questions have it
        fields.used.add(str(name))
    if not lines:
        return fields.listed
    question = chat.last_question()
    listed, plain = listed_options(question), _plain(question)
    if options and sorted(map(_plain, listed.values())) == sorted(map(_plain, options.values())):
        return listed
    if options:
        marked = _one_mark(plain)
        if all(_one_mark(f"{letter.lower()}. {_plain(text)}") in marked for letter, text in options.items()):
            return options
        texts = set(map(_plain, options.values()))
        if isinstance(answer, str) and _plain(answer) in texts and _lists_unlettered(question, texts):
            return {}
    elif all(_plain(line) in plain for line in lines):
        return {}
    chat.extend_question("\n".join(["", "Options:", *lines]))
    return options


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def _one_mark(text: str) -> str:
    """With a), (a) and a: all written alike."""
    return _MARK.sub(r"|\1|", text)


def _lists_unlettered(question: str, texts: set[str]) -> bool:
    """One a line, or after a heading. That is enough where the reference is an option's text."""
    lines = {_BULLET.sub("", _plain(line)) for line in question.splitlines()}
    _, *after = _HEADING.split(_plain(question))
    return texts <= lines or (bool(after) and all(text in after[-1] for text in texts))


def answer_is_text(fields: Fields) -> None:
    """For a layout whose reference is an option's text. Where that is itself a letter, it would name another option."""
    name, answer = fields.find("answer")
    if name is not None and isinstance(answer, str) and re.fullmatch(r"\(?[A-Za-z][.)]?", answer):
        letters = [letter for letter, text in read_options(fields.find("options")[1])[0].items() if text == answer]
        if letters:
            fields.provide("answer", name, letters[0], over_mapping=True)


def index_to_letter(answer: Any, options: Mapping[str, str], base: int | None, fields: Fields) -> Any:
    """A bare number may count the options from 0 or from 1, and one record cannot tell which."""
    if not options or answer is None or isinstance(answer, bool):
        return answer
    if isinstance(answer, list):
        return [index_to_letter(each, options, base, fields) for each in answer]
    if not isinstance(answer, int | float | str) or not (number := _INDEX.fullmatch(str(answer))):
        return answer
    index = int(number[1])
    if base is not None:
        if not 0 <= index - base < len(options):
            raise RecordError(
                f"its answer is {index}, but its {len(options)} options count from {base}. "
                "Correct it, or --data.answer_index_base."
            )
        return list(options)[index - base]
    given = fields.find("options")[1]
    same_type = isinstance(answer, str) or (isinstance(given, list) and answer in given)
    if index <= len(options) and not (same_type and as_text(answer).strip() in options.values()):
        warn_once(
            "A record has options, and a bare number as its answer, which is ambiguous: it may count them from 0 or "
            "from 1. It stays a number, so the right letter earns nothing. Set --data.answer_index_base to 0 or 1, "
            "or write the answer as a letter or as the option's text."
        )
    return answer
