"""The rules that decide which answer a text commits to. They are the same for letters, numbers, formulas and yes or no.

A grader only finds the places where an answer of its kind is named. The reference plays no part, so no text can be
right for two different references. Each place is judged by a window of fixed width, which keeps the time linear.
"""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

_WINDOW = 100
_HIDDEN = "\N{OBJECT REPLACEMENT CHARACTER}"


def _words(english: str, other: str = "(?!)") -> re.Pattern[str]:
    return re.compile(rf"\b(?:{english})\b|{other}", re.IGNORECASE)


_ADVERB = r"(?:(?:[a-z]{2,12}ly|also|therefore|thus|then|still|indeed|most|more) ){0,2}"
_IS = rf"(?:is|are|was|(?:would|should|must|will|could|might|may|can) {_ADVERB}be|(?:seems|appears|has) to be|seems)"
_LABEL = r"(?:(?:the |an? )?(?:options?|choices?|letters?|caption|sentence|选项) ?)?"
_OPENERS = r"""[ \n:=(\["'>#*•—-]"""
ANSWER_IS = (
    r"\b(?:answers?|(?:correct|best|right|final|closest|appropriate|likely|my) (?:options?|choices?|one)"
    r"|option letter)"
    rf"(?: (?:to|for) (?:the|this|your) question| here| letter)?(?:,? {_ADVERB}{_IS}\b| ?[:=\n])"
    r"|答案(?:应该?)?(?:[是为选]| ?:)|选项[是为]|[故应]选"
)
_UP_TO_IT = rf"{_OPENERS}{{0,6}}{_ADVERB}(?:about |maybe |perhaps |either |that )?{_LABEL}{_OPENERS}{{0,4}}\Z"
_STATES = re.compile(rf"(?:{ANSWER_IS}|####|\banswer){_UP_TO_IT}", re.IGNORECASE)
_CHOOSES = re.compile(rf"\b(?:I|we)(?:'d|'ll| would| will)? (?:choose|pick|select|go with){_UP_TO_IT}", re.IGNORECASE)
_HEADS_WORKING = re.compile(
    rf"\b(?:(?:to \w+ the|each) (?:\w+ )?(?:answer|option|choice)|answer (?:option|choice)s):?\n{_UP_TO_IT}",
    re.IGNORECASE,
)
_CLOSERS = r"""[)\]"' ]{0,4}"""
_APPROVES = re.compile(
    rf"{_CLOSERS}(?:{_IS} {_ADVERB}(?:(?:correct|right)(?! ?[a-z-])|(?:the|my) {_ADVERB}"
    r"(?:answers?|best|(?:correct|right|final) (?:answers?|options?|choices?|one)))|是?正确)",
    re.IGNORECASE,
)
_REJECTS = re.compile(
    rf"{_CLOSERS}(?:(?:,? which |[:(-] ?)?(?:{_IS} )?{_ADVERB}(?:wrong|incorrect|ruled out|eliminated|excluded|unlikely"
    r"|impossible|(?:not|isn't) (?:correct|right|it\b|the (?:answer|correct|right|best)))|\? no\b|是?(?:错|不对"
    r"|不正确))",
    re.IGNORECASE,
)
_IS_NOT = re.compile(
    rf"{_CLOSERS}(?:(?:is|are|was|does|do|would|could|can|should) ?(?:not|n'?t|'t)\b|is (?:false|never|absent"
    r"|missing|too \w+))",
    re.IGNORECASE,
)
_NEGATION = (
    r"\b(?:not(?! only)|never|cannot|neither|nor|no(?! doubt)|none|unable|impossible|unlikely|(?<!no )doubt(?= "
    r"(?:that|it|the))"
    r"|rather than|instead of|other than|unlike|opposed to|except|rul(?:e|es|ed|ing) out|eliminat\w{1,3}|exclud\w{1,3}"
    r"|reject\w{0,3}|wrong|incorrect|false that|without(?! (?:a |any )?doubt)|nothing|disagree\w?|avoid)\b|n't\b"
    r"|无法|不是|不选|不能|不对|并非|排除|≠|!=|\\neq?\b"
)
NEGATES = re.compile(_NEGATION, re.IGNORECASE)
_DENIES_A_CLAIM = re.compile(
    rf"(?:{_NEGATION})(?: \w{{1,12}})?? (?:think|believe|say|claim|conclude|sure|certain|clear|true|tell|know|mean|way"
    r"|that|answer|option|choice|confirm|determine)\b|\b(?:doubt|unlikely|false) (?:that|it|the)",
    re.IGNORECASE,
)
_RIGHT_AFTER_NOT = re.compile(rf"(?:\bnot|n't|cannot) (?:be )?{_LABEL}\(?\Z", re.IGNORECASE)
_DESCRIBES = re.compile(r"\b(?:the|an?) \w+ (?:that|who) \w+ ?n[o']t(?= \w+ \w+ )", re.IGNORECASE)
_COPULA = _words("is|are|was|were|equals", "=")
_NEW_CLAUSE = re.compile(
    r"[.,;:!?](?!\w)|\n|[,;](?!\d)|—|\b(?:(?<!anything )(?<!all )but|because|since|so(?! far)|therefore|thus|hence|and"
    r"|which|while|leaving|making)\b|而是|所以",
    re.IGNORECASE,
)
DOUBTS = _words(
    r"maybe|perhaps|possibly|might|(?:could|may|can(?= also)) (?:also |just |well |equally |as well )?be|either"
    r"|whether|if(?! you| we| I\b)"
    r"|unless|alternatively|otherwise|suppose|assuming|(?:many|some|others) (?:would )?(?:say|think)|so far|"
    r"(?:one|first|another|wild|random) (?:guess|possibility)",
    "可能|也许|或许",
)
_UNSURE = _words("maybe|perhaps|possibly|might")
_FULL_WORD = re.compile(
    r"\b(?!(?:an?|the|i[st]|are|was|be|to|as|of|for|with|that|this|equals?|answers?|options?|choices?|correct|right"
    r"|final|[a-z]+ly)\b)[a-z0-9]+|(?:(?![的是为答案选项])[\u4e00-\u9fff]){1,2}",
    re.IGNORECASE,
)
_BOUND = re.compile(
    r"(?:\b(?:at least|at most|(?:more|less|\w+er) than|up to|above|below|exceeds?|between|anything but|all but"
    r"|over|under) "
    r"|[<>≤≥] ?)\Z",
    re.IGNORECASE,
)
_LEAVES_OPEN = re.compile(
    rf"{_CLOSERS}(?:[,.(-]{{0,3}} ?\(?(?:not[.!]|or\b(?! \w+ (?:words|terms))|或|还是|so far\b"
    r"|at (?:most|least)\b(?! \w)|(?:maybe|perhaps|possibly)(?! [a-z]))"
    r"|,? ?if\b(?! you| we| I\b)"
    r"|[,.]? ?(?:but|(?:al)?though|however,) (?:it|that|this) (?:could|might|may) (?:also )?be\b"
    rf"|\?|(?:might|may|could) (?:also )?(?:be|work)|{_IS} (?:also|equally|possible|plausible))",
    re.IGNORECASE,
)
_ALSO = re.compile(
    rf"{_CLOSERS}(?:(?:{_IS}|works?|fits?) (?:also|too|equally|as well|possible|plausible)|too\b|as well|also\b"
    rf"|instead(?! of)|if\b|otherwise|(?:could|might|may|would) {_ADVERB}(?:be (?:right|correct|it|the answer)"
    r"|work|fit|do\b))",
    re.IGNORECASE,
)
_OFFERS = re.compile(
    r"(?:\b(?:so|therefore|thus|hence|maybe|perhaps|possibly|or|also|alternatively|otherwise|else|(?:could|might"
    rf"|may|can) {_ADVERB}(?:well )?be"
    rf"|(?:it|that|this)(?: is|'s)|(?:guess|possibility|choice|pick|alternative)(?: {_IS})?|(?<=, )and|but),?"
    rf"(?: it is| it's)?|可能是?) ?{_LABEL}{_OPENERS}{{0,2}}\Z",
    re.IGNORECASE,
)
RETRACTS = re.compile(
    r"(?:^|(?<=[.,;!?\n(—-])|(?<=but)|(?<=oh)) ?(?:wait|actually(?=,| it| the (?:\w+ )?answer)|no(?=[,.!]| wait)"
    r"|correction|on second thoughts?|sorry(?! if| for)|oops|I mean|scratch that|just kidding|I was wrong|I take "
    r"(?:that|it) back"
    r"|(?:that|this)(?: answer)?(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct)))\b|等等|不对",
    re.IGNORECASE,
)
_GIVES_UP = re.compile(
    r"\b(?:(?:I|we) (?:really |just )?(?:cannot|can't|can not|don't|do not) (?:really )?(?:tell|know|say|decide"
    r"|determine"
    r"|be sure|answer)|(?:I am|I'm) (?:not sure|unsure|not certain|unable to)|no idea|(?:hard|impossible) to "
    r"(?:tell|say))\b"
    r"|[,.(] ?not sure\b|不确定|不知道",
    re.IGNORECASE,
)
_JOINER = re.compile(
    r"""(?:[ ,;/&|+()\[\]"'.:~±-]"""
    r"|\b(?:and|or|nor|vs|versus|to|through|options?|maybe|perhaps|possibly|probably|else|also|both|then|as well as)\b"
    r"|或者?|还是|[和与及])*",
    re.IGNORECASE,
)
_ALTERNATIVE = _words("or|vs|versus|to|through|maybe|perhaps|possibly|probably|else", "[/|~±或]|还是")
_KEEPS_OPEN = re.compile(
    r"\b(?:(?:could|might|may)(?! seem| look| appear| be tempting)|would also|if"
    r"|maybe|perhaps|possibl[ey]|otherwise|arguably|close second|give or take)\b",
    re.IGNORECASE,
)
_NOT_RULED_OUT = re.compile(r"(?:not|n't) (?:\w+ ){0,2}(?:ruled? out|excluded?|eliminated?)\b", re.IGNORECASE)
_AFFIRMS_BEFORE = re.compile(
    rf"(?:\b(?:{_IS}|so|therefore|thus|hence|but|both|[a-z]+ly|think|say|guess|choose|pick|select|leaves|leaving"
    r"|match(?:es|ing)"
    r"|correspond\w* (?:to|with)|(?:closest|points?|leads?) to|aligns? with|(?:given|shown|described) (?:by|in))"
    r"|'s|[:=(→—-]|[^\W\x00-\x7f])"
    rf",? ?{_ADVERB}{_LABEL}{_OPENERS}{{0,3}}\Z",
    re.IGNORECASE,
)
_AFFIRMS_AFTER = re.compile(
    rf"{_CLOSERS}{_ADVERB}(?:best )?(?:match|fit|describ|captur|represent|show|correspond|align|{_IS} (?:true|the "
    r"(?:most|one|only|clos)))"
)
_SENTENCE_END = re.compile(r"[.!?](?= |\Z)|\n")
_CONCLUDES = _words(
    r"(?:(?<=[.,;] )|(?<=\n))so(?! far| that)"
    rf"|so(?=,| (?:the|there|it|we|I|s?he|they|in)\b| {_HIDDEN})|therefore"
    r"|thus|hence"
    r"|in total|total(?=:)|total of|total is|altogether|in conclusion",
    "所以|因此",
)
_PREMISE = re.compile(r"\b(?:given|since|because)\b[^,.;\n]*\Z", re.IGNORECASE)
_EXPLAINED = re.compile(rf"[^.\n{_HIDDEN}]*\.\s(?:This (?:is|can be|conclusion)|(?:You|We) can tell)\b")
_LINE_START = re.compile(rf"(?:\A|\n|[.!?] ){_OPENERS}{{0,5}}{_LABEL}\(?\Z", re.IGNORECASE)
_ENDS_SENTENCE = re.compile(rf"{_CLOSERS}(?:[.!\n]|\Z)")
_STANDS_APART = re.compile(rf"{_CLOSERS}(?:[.,:;!)\n—(]|- |\Z|because|since|as\b)|\)")


@dataclass(frozen=True)
class Mention:
    """A place where a text names an answer.

    Attributes:
        start: Its first character.
        end: The character after its last.
        value: Equal for two mentions of the same answer.
        detail: What else the grader needs of it, such as a unit.
        label: Whether it is only an option's letter, which a sentence can speak of without choosing it.
    """

    start: int
    end: int
    value: Hashable
    detail: str = ""
    label: bool = False


class _Force(IntEnum):
    PASSING = 0  # within a sentence
    APART = 1  # it opens a line, is the last sentence, or is what the next sentence explains
    STATED = 2  # "The answer is B", "B is correct"


@dataclass
class _Claim:
    """Mentions that are listed together, as in "A and C", and what the words around them say of them."""

    mentions: list[Mention]
    force: _Force
    denied: bool  # "it is not B", "B does not fit"
    refuted: bool  # denied in so many words: "B is wrong"
    doubted: bool
    premise: bool  # "since there are 3"
    offered: bool  # put forward in a few words, as in "or maybe C" and "it is C"
    kept_open: bool  # its sentence allows for it: "one could argue for C", "C cannot be ruled out"
    affirmed: bool  # a letter within a sentence needs a word that chooses it: not "consider option B"

    @property
    def start(self) -> int:
        return self.mentions[0].start

    @property
    def end(self) -> int:
        return self.mentions[-1].end

    @property
    def values(self) -> set[Hashable]:
        return {mention.value for mention in self.mentions}


def committed(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """The mentions that make up a tidy text's answer: several if it lists them, and none if it gives no firm answer.

    The most forceful claims that are not denied decide. They must agree and be free of doubt, and nothing after them
    may take them back or offer another.
    """
    text = _hide(text, mentions)
    claims = _claims(text, mentions)
    standing = _since_correction(text, [claim for claim in claims if not claim.denied])
    if not standing:
        return []
    force = max(claim.force for claim in standing)
    deciding = [claim for claim in standing if claim.force == force]
    if force == _Force.PASSING:
        deciding = _conclusion(text, [claim for claim in standing if not claim.premise] or standing) or deciding
        deciding = [claim for claim in deciding if not claim.premise] or deciding
    elif force == _Force.APART:
        concluded = [claim for claim in _conclusion(text, standing) if claim.start > deciding[-1].start]
        # The options may be gone through one a line, before the conclusion.
        surveyed = (
            concluded and deciding[0].values != deciding[-1].values and not any(claim.offered for claim in deciding)
        )
        deciding = concluded if surveyed else deciding + concluded[-1:]
    last, values = deciding[-1], deciding[-1].values
    if any(claim.values != values for claim in deciding) or not any(claim.affirmed for claim in deciding):
        return []
    if all(claim.doubted for claim in deciding) or (force == _Force.STATED and last.doubted):
        return []
    for claim in claims:
        rival = claim.offered and not claim.denied and not claim.values <= values
        if claim.start > last.start and (rival or (claim.refuted and claim.values & values)):
            return []
        if rival and force < _Force.STATED and claim.start >= standing[0].start and last.start - claim.end < _WINDOW:
            return []
    if _is_swapped(standing) or _keeps_another_open(claims, last.end, values):
        return []
    repeated = max(claim.end for claim in standing if claim.values == values)
    if RETRACTS.search(text, repeated) or _GIVES_UP.search(text, last.end if force == _Force.STATED else 0):
        return []
    return last.mentions


def contradicts(text: str, mentions: Sequence[Mention], values: set[Hashable]) -> bool:
    """Whether the text around a box or an answer element states another answer, and does not correct it."""
    worked = any("=" in text[mention.start : mention.end] for mention in mentions)  # a step, and then its result
    text = _hide(text, mentions)
    claims = _claims(text, mentions)
    standing = _since_correction(text, [claim for claim in claims if not claim.denied])
    given = max((claim.end for claim in standing if claim.values & values), default=len(text))
    if (_is_swapped(standing) and not worked) or _keeps_another_open(claims, given, values):
        return True
    return any(
        not claim.values <= values
        and (
            claim.force == _Force.STATED
            or (claim.values & values and claim.end == given)
            or (claim.offered and claim.start >= given)
        )
        for claim in standing
    )


def is_firm(before: str, after: str) -> bool:
    """Whether the tidy words before and after an answer leave it standing."""
    clause = _clause(before[-_WINDOW:])
    weakened = _denies(clause) or DOUBTS.search(clause) or _REJECTS.match(after) or _LEAVES_OPEN.match(after)
    return not (weakened or RETRACTS.search(after) or _GIVES_UP.search(after))


def bearing_on_mark(before: str) -> str:
    """The tidy words before a box or an answer element, unless what they deny or suppose is something else.

    Working is full of such words, as in "without tax she pays". They reach past one word of substance, and no further.
    """
    clause = _clause(before[-_WINDOW:])
    last = max((match.end() for words in (NEGATES, DOUBTS) for match in words.finditer(clause)), default=0)
    reaches = len(_FULL_WORD.findall(clause, last)) < 2 or _DENIES_A_CLAIM.search(clause) or _UNSURE.search(clause)
    return before if reaches else ""


def _keeps_another_open(claims: list[_Claim], end: int, values: set[Hashable]) -> bool:
    """Whether the words that follow an answer allow for a different one."""
    return any(claim.kept_open and 0 <= claim.start - end < _WINDOW and not claim.values <= values for claim in claims)


def _is_swapped(claims: list[_Claim]) -> bool:
    """Whether one answer is given and at once another, as in "A. The answer is B"."""
    if len(claims) != 2:
        return False
    first, second = claims
    given = (first.offered or first.force > _Force.PASSING) and not first.doubted
    given = given and (second.offered or second.force > _Force.PASSING)
    return given and second.start - first.end < 32 and not first.values & second.values


def _hide(text: str, mentions: Sequence[Mention]) -> str:
    """The text with its mentions blanked, so that the "not" in an option's own text denies nothing."""
    pieces = list(text)
    for mention in mentions:
        pieces[mention.start : mention.end] = _HIDDEN * (mention.end - mention.start)
    return "".join(pieces)


def _claims(text: str, mentions: Sequence[Mention]) -> list[_Claim]:
    lists = [[mention] for mention in mentions[:1]]
    for previous, mention in pairwise(mentions):
        gap = text[previous.end : mention.start]
        own_lines = gap.strip(".,()-*• ") == "\n" and len(lists) == 1 and lists[0][0].start < 4
        # "B. A is wrong" and "B, and A is wrong" list nothing.
        judged = gap.strip(" )")[:1] in (".", ",", ";") and _is_rejected(text, mention.end)
        new_sentence = _SENTENCE_END.search(gap) and not _ENDS_SENTENCE.match(text, mention.end)
        if own_lines or (len(gap) < 30 and _JOINER.fullmatch(gap) and not judged and not new_sentence):
            lists[-1].append(mention)
        else:
            lists.append([mention])
    return [_claim(text, listed, first=listed is lists[0]) for listed in lists]


def _is_rejected(text: str, end: int) -> bool:
    return bool(_REJECTS.match(text, end) or _IS_NOT.match(text, end))


def _claim(text: str, mentions: list[Mention], first: bool) -> _Claim:
    start, end = mentions[0].start, mentions[-1].end
    before, after = text[max(0, start - _WINDOW) : start], text[end : end + _WINDOW]
    clause = _clause(before)
    ends_clause = bool(_STANDS_APART.match(after))
    alone = ends_clause and _LINE_START.search(before) is not None
    chosen = (ends_clause or mentions[0].label) and _CHOOSES.search(before)  # not "we pick 3 rows"
    heading = _HEADS_WORKING.search(before) or (before.endswith("# ") and re.match(r"[.:)] \w", after))
    if chosen or (_STATES.search(before) and not heading) or _APPROVES.match(after):
        force = _Force.STATED
    elif alone or (first and _EXPLAINED.match(after)):
        force = _Force.APART
    else:
        force = _Force.PASSING
    several = len({mention.value for mention in mentions}) > 1
    sentence_end = _SENTENCE_END.search(after)
    sentence = _SENTENCE_END.split(before)[-1] + _HIDDEN + _SENTENCE_END.split(after)[0]
    denied = _denies(clause) or _is_rejected(after, 0)
    spoken_of = force == _Force.PASSING and all(each.label for each in mentions) and re.search(r"\w", sentence)
    return _Claim(
        mentions,
        force,
        denied=denied,
        refuted=bool(_REJECTS.match(after) or (ends_clause and _RIGHT_AFTER_NOT.search(before[-24:]))),
        doubted=bool(
            DOUBTS.search(clause)
            or _BOUND.search(clause[-16:])
            or (several and _ALTERNATIVE.search(text, start, end))
            or _LEAVES_OPEN.match(after)
            or (force == _Force.PASSING and sentence_end and sentence_end[0] == "?")
        ),
        kept_open=bool(_NOT_RULED_OUT.search(sentence) or (not denied and _KEEPS_OPEN.search(sentence))),
        affirmed=not spoken_of or bool(_AFFIRMS_BEFORE.search(before[-48:]) or _AFFIRMS_AFTER.match(after)),
        premise=bool(_PREMISE.search(before)),
        offered=bool(
            _ALSO.match(after)
            or (_OFFERS.search(before[-48:]) and (ends_clause or after.startswith(("?", " or"))))
            or (alone and not after.lstrip(")]\"' ").strip(".!"))
        ),
    )


def _clause(before: str) -> str:
    """The words of the clause that a text ends in."""
    words = before.rstrip(":(\"' ")
    breaks = [match.end() for match in _NEW_CLAUSE.finditer(words)]
    return before[breaks[-1] if breaks else 0 :]


def _denies(clause: str) -> bool:
    """A negation reaches to the next verb: "the one that is not red is B" denies nothing."""
    clause = _DESCRIBES.sub("", clause)
    negations = [match.end() for match in NEGATES.finditer(clause)]
    return bool(negations and (not _COPULA.search(clause, negations[-1]) or _DENIES_A_CLAIM.search(clause)))


def _since_correction(text: str, claims: list[_Claim]) -> list[_Claim]:
    """The claims after the last "Wait" or "No," that is followed by an answer."""
    answers = [claim.start for claim in claims if claim.force > _Force.PASSING]
    corrections = [match.start() for match in RETRACTS.finditer(text, 0, answers[-1])] if answers else []
    return [claim for claim in claims if claim.start > corrections[-1]] if corrections else claims


def _conclusion(text: str, claims: list[_Claim]) -> list[_Claim]:
    """The claims after the last "so" or "therefore" that leads to one."""
    marks = [match.start() for match in _CONCLUDES.finditer(text, 0, claims[-1].start)]
    return [claim for claim in claims if claim.start > marks[-1]] if marks else []
