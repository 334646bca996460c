"""Finds where a text names the options of a multiple-choice question, by letter or by text."""

import re
from collections.abc import Iterator
from string import ascii_uppercase

from mmrl.records.options import listed_options
from mmrl.records.sample import Sample
from mmrl.rewards.commitment import ANSWER_IS, Mention, committed
from mmrl.rewards.markup import plain, tidy
from mmrl.rewards.numbers import spelled_numbers
from mmrl.rewards.polarity import find_yes_no, yes_or_no

_TOKEN = re.compile(
    r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?|\\?[A-Za-z]+(?:'[a-z]+)?|[^\W\d]|[+*/^<>=√%≤≥]|(?<= )-(?= \d)"
)
_SILENT = {"a", "an", "the", "degree", "degrees", "\\circ"}
_SAME_TOKEN = {"\\sqrt": "√", "sqrt": "√", "\\pi": "π", "pi": "π", "percent": "%"}
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ing|ed|ly|es|e|(?<!s)s)\Z")
_UNREAD_TAIL = re.compile(r"\}{1,3}|°|\^\{?\\circ\}?| degrees?")
_ARITHMETIC = set("+*/^√π-")

_LETTERS = re.compile(
    r"(?<![A-Za-z0-9\\_^'∠△⊙°])(?:[A-Z]{1,10}|[a-z])(?![A-Za-z0-9_^=°]|'[a-z]|\.[A-Za-z]\.|-[a-z]{2})"
)
_ANNOUNCED = re.compile(
    rf"(?:{ANSWER_IS}|\b(?:options?|choices?|letter|caption|sentence)|选项?)[ \n:(\[\"'-]{{0,5}}\Z", re.IGNORECASE
)
# After any other word a letter is a name, as in "point C" or "vitamin B".
_LEADS_TO_A_LETTER = re.compile(
    r"(?:\A|[^A-Za-z ]|\b(?:is|are|be|it's|so|not|n?or|and|but|maybe|perhaps|think|say|choose|pick|select|with"
    r"|answer|than|for|vs"
    r"|out|between|(?:al)?though|however|(?-i:[A-Z])|both|n?either|also|therefore|thus|hence|then|guess|except"
    r"|otherwise|else|unless|leaves|leaving|\w+ly)) ?\Z",
    re.IGNORECASE,
)
_FOLLOWS_A_LETTER = re.compile(
    r"(?! ?[A-Za-z0-9=+*<>])| (?:and|n?or|because|since|as|but|too|also|maybe|perhaps|vs|would|if|instead|options?"
    r"|[B-HJ-Z]|[AI](?! [a-z]))\b"
    r"| (?:is|are|was|seems|would|could|might|may|can|does)(?:n't|not| not| be)? (?:\w+ly |the |my )?"
    r"(?:correct|right|best|final|answer|a close|ruled|excluded|wrong|incorrect|also|too|possible|plausible|be|not)\b"
)
_NUMBERED = re.compile(r"\b[Oo]ption ([1-9])\b")
_MISLABELLED = re.compile(r"[.:)] _[.\n]?\Z")
_STARTS_A_PHRASE = re.compile(r" (?!(?:is|and|or|because|since|as|but|seems)\b)[a-z]")


class Choices:
    """The options of one question. Without any, every capital is a letter that may be chosen."""

    def __init__(self, options: dict[str, str], numbered: bool = False) -> None:
        self.numbered = numbered  # whether the question calls them "Option 1" and so on
        self.options = {letter.upper(): tidy(text) for letter, text in options.items()}
        self.letters = set(self.options or ascii_uppercase)
        # "zoomed in" names "zooming in", unless endings are all that tells two options apart.
        counts = [len({_phrase(text, stem) for text in self.options.values()}) for stem in (True, False)]
        self.stem = counts[0] == counts[1]
        self.phrases: dict[tuple[str, ...], list[str]] = {}
        self.verdicts = {yes_or_no(text): letter for letter, text in self.options.items()}
        self.verdicts.pop(None, None)
        for letter, text in self.options.items():
            phrase = _phrase(text, self.stem)
            if phrase and text.strip("(). ") not in self.letters and letter not in self.verdicts.values():
                self.phrases.setdefault(phrase, []).append(letter)

    @classmethod
    def of(cls, sample: Sample) -> "Choices":
        return cls(sample.options or listed_options(sample.question), "Option 1" in sample.question)

    def reference(self, text: str) -> set[str]:
        """The letters that a reference names. Empty if it is no choice."""
        text = tidy(text)
        if text not in self.letters:
            for same in (str, plain):
                if letters := [letter for letter, option in self.options.items() if same(option) == same(text)]:
                    return {letters[0]}
        if not self.options and text.isalpha() and len(text) > 1 and (list(text) != sorted(text) or max(text) > "J"):
            return set()  # a word in capitals
        if not re.search(r"[\n,;] ?\(?[A-Z][.):] ", text) and (
            labelled := re.match(r"(?:Caption |Sentence |Option )?\(?([A-Z])[.):] (?![A-Z]\b[,.)])", text)
        ):
            return {labelled[1]} & self.letters
        if re.fullmatch("[A-Z]", text):  # even one that the question does not seem to list
            self.letters.add(text)
        return {str(mention.value) for mention in committed(text, self.find(text))} - {""}

    def find(self, text: str) -> list[Mention]:
        """Each mention of an option in a tidy text, with its letter as the value."""
        exact = [letter for letter, option in self.options.items() if option == text.removesuffix(".")]
        if exact and text.strip("().") not in self.letters:
            return [Mention(0, len(text), exact[0])]
        texts = list(self._texts(text))
        texts += [
            Mention(mention.start, mention.end, self.verdicts[mention.value], self.verdicts[mention.value])
            for mention in (find_yes_no(text) if self.verdicts else [])
            if mention.value in self.verdicts
        ]
        mentions: list[Mention] = []
        for mention in sorted(
            [*texts, *self._letters(text, texts), *self._numbered(text)], key=lambda each: (each.start, -each.end)
        ):
            last = mentions[-1] if mentions else None
            if last and mention.start < last.end:
                continue
            # "B. basil" and "basil (B)" are one mention each.
            if last and mention.start - last.end < 8 and bool(last.detail) != bool(mention.detail):
                letter, phrase = (mention, last) if last.detail else (last, mention)
                gap = text[last.end : mention.start].lower().strip(" .:,)(]-\"'")
                if str(letter.value) in phrase.detail and gap in ("", "a", "an", "the"):
                    mentions[-1] = Mention(last.start, mention.end, letter.value, "*")
                    continue
                if phrase is mention and _MISLABELLED.match(
                    f"{text[last.end : mention.start]}_{text[mention.end : mention.end + 1]}"
                ):
                    mentions[-1] = Mention(last.start, mention.end, "", "*")  # "B. salt", where salt is A
                    continue
            mentions.append(mention)
        return mentions

    def _texts(self, text: str) -> Iterator[Mention]:
        tokens = _tokens(text, self.stem) if self.phrases else []
        words = [word for word, _, _ in tokens]
        longest_first = sorted(self.phrases, key=len, reverse=True)
        for place, (word, start, _) in enumerate(tokens):
            for phrase in longest_first:
                stop = place + len(phrase)
                if word == phrase[0] and tuple(words[place:stop]) == phrase:
                    before, after = "".join(words[place - 1 : place]), "".join(words[stop : stop + 1])
                    end = tokens[stop - 1][2]
                    operand = (before in _ARITHMETIC and "\n" not in text[tokens[place - 1][1] : start + 1]) or (
                        after in _ARITHMETIC and tokens[stop][1] - end < 2
                    )
                    if word.isalpha() or not operand:  # the 5 of 5√2 is not the option "5"
                        letters = self.phrases[phrase]
                        end = tail.end() if (tail := _UNREAD_TAIL.match(text, end)) else end
                        end += text[end : end + 1] == self.options[letters[0]][-1] == "?"
                        yield Mention(start, end, letters[0], "".join(letters))
                    break

    def _numbered(self, text: str) -> Iterator[Mention]:
        for match in _NUMBERED.finditer(text) if self.numbered else ():
            yield Mention(*match.span(), ascii_uppercase[int(match[1]) - 1])

    def _letters(self, text: str, texts: list[Mention]) -> Iterator[Mention]:
        named, ends = {each.start: each.detail for each in texts}, {each.end for each in texts}
        for match in _LETTERS.finditer(text):
            start, end = match.span()
            letters = match[0].upper()
            if not set(letters) <= self.letters or len(set(letters)) < len(letters):
                continue
            before, after = text[max(0, start - 48) : start], text[end : end + 48]
            announced = _ANNOUNCED.search(before)
            if len(letters) > 1 or match[0].islower():
                opens = start < 3 and not before.strip("([\"' ")
                listed = re.search(r"(?<!\w)[A-Za-z]\)?(?:[,/]|,? or|,? and) ?\(?\Z", before[-10:])
                stops = re.match(r"[.,)\]:\"'\n/]|\Z| (?:or|and) \(?[a-z]\b", after)
                enclosed = before[-2:] in (" (", "\n(") and after[:1] == ")" and len(letters) == 1
                is_letter = bool(enclosed or ((opens or announced or listed) and stops))
            elif before[-1:] in ("(", "[") and after[:1] in (")", "]"):
                is_letter = not re.search(r"(?<![A-Za-z])[A-Za-z].\Z", before[-3:])  # P(A) is a formula
            elif letters in named.get(end + 1, "") + named.get(end + 2, "") and after[:1] in " .):":
                is_letter = True
            elif after[:2] in (". ", ") ") and (
                label := re.search(rf"(?<![^\n(])[A-Z]\{after[0]} (?=[^.\n]*\Z)", before)
            ):
                # "B. basil C. cumin" is a list, whatever the words between its letters.
                yield Mention(start - len(before) + label.end(), end, letters)
                continue
            elif announced and not (letters in "AI" and _STARTS_A_PHRASE.match(after)):
                is_letter = True
            else:
                led = start - 1 in ends or _LEADS_TO_A_LETTER.search(before[-16:])
                is_letter = bool(led and _FOLLOWS_A_LETTER.match(after))
            if is_letter:
                yield from (
                    Mention(place, place + 1, letter, label=True) for place, letter in enumerate(letters, start)
                )


def _tokens(text: str, stem: bool) -> list[tuple[str, int, int]]:
    """The words, numbers and signs of a text in the form in which they are compared, each with its offsets."""
    tokens = []
    spelled = {mention.start: mention for mention in spelled_numbers(text)}
    end = 0
    for match in _TOKEN.finditer(text):
        word = match[0].lower()
        if match.start() < end or word in _SILENT or (word == "^" and "\\circ" in text[match.end() : match.end() + 6]):
            continue
        end = match.end()
        if number := spelled.get(match.start()):
            word, end = str(number.value), number.end
        elif word[-1].isdigit():
            word = (word.rstrip("0").rstrip(".") if "." in word else word).replace(",", "")
        elif stem and len(word) < 30:
            word = _ENDING.sub("", word)
        tokens.append((_SAME_TOKEN.get(word, word), match.start(), end))
    return tokens


def _phrase(text: str, stem: bool) -> tuple[str, ...]:
    return tuple(word for word, _, _ in _tokens(text, stem))
