"""What holds for any answer, tried on seeded random ones."""

import random
import re

import pytest

from mmrl.rewards import Completion, ExactAnswer, MultipleChoice, NumberAnswer, OCRAnswer, SetMatch, YesNo
from mmrl.rewards.maths import _pairs
from tests.mmrl.rewards.helpers import record

OPTIONS = {"A": "salt", "B": "basil", "C": "olive oil", "D": "pepper"}
QUESTION = "What goes in last?\n" + "\n".join(f"{letter}. {text}" for letter, text in OPTIONS.items())
FORMS = ["{0}", "({0})", "{0}. {1}", "({0}) {1}", "{1}", "option {0}", "**{0}**", "\\boxed{{{0}}}"]
LEADS = ["", "", "The answer is ", "Answer: ", "I think it is ", "I looked twice.\n\n", "Final answer:\n"]
JOINS = [" or ", ", ", " and ", "/", "\n", " ", "; ", ", or maybe ", ". Or ", " & ", ". The answer is ", ", perhaps "]
ENDS = ["", ".", "!", "\n"]
WRAPPERS = ["**{}**", "\\boxed{{{}}}", "<answer>{}</answer>", "$\\boxed{{\\text{{{}}}}}$", "<answer>**{}**</answer>"]


def score(reward, text, reference):
    return reward.score(Completion(text, record(reference, QUESTION)))


def naming(stream, letter, forms=FORMS):
    return stream.choice(forms).format(letter, OPTIONS[letter])


def test_an_answer_that_names_two_options_never_scores():
    stream, scored = random.Random(0), []
    for _ in range(400):
        letters = stream.sample("ABCD", 2)
        lead, (one, other), end = stream.choice(LEADS), (naming(stream, each) for each in letters), stream.choice(ENDS)
        assert score(MultipleChoice(), lead + one + end, letters[0]) == 1, lead + one + end
        text = lead + one + stream.choice(JOINS) + other + end
        if not re.search(r"\bA\W{0,2} \W{0,2}[a-z]", text):  # "A pepper" names one
            scored += [text for letter in letters if score(MultipleChoice(), text, letter)]
    assert scored == []


@pytest.mark.parametrize(
    ("reward", "answers"),
    [
        (MultipleChoice(), [*OPTIONS, *OPTIONS.values(), "(b)", "C. olive oil"]),
        (NumberAnswer(), ["3", "-3", "1/2", "twelve", "5 cm", "1,200"]),
        (YesNo(), ["yes", "No", "True"]),
        (ExactAnswer(), ["Paris", "stop sign", "3"]),
        (SetMatch(), ["cat", "dog", "cat, dog"]),
        (OCRAnswer(), ["STOP", "SHOP 24"]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_bold_a_box_or_tags_never_change_a_score(reward, answers):
    stream, seen = random.Random(1), set()
    wrappers = [wrapper for wrapper in WRAPPERS if "$" not in wrapper or reward.name != "ocr_answer"]
    for _ in range(80):
        one, other = stream.choices(answers, k=2)
        reference = stream.choice([one, other])
        text = stream.choice([one, one, f"not {one}", one + stream.choice(JOINS) + other])
        text = stream.choice(LEADS) + text + stream.choice(ENDS[:2])
        seen.add(bare := score(reward, text, reference))
        assert [score(reward, each.format(text), reference) for each in wrappers] == [bare] * len(wrappers), text
    assert {0, 1} <= seen


def test_wrapping_never_changes_the_formula_that_is_checked():
    for text in ["2x + 1", "5√2", "-3", "\\frac{1}{2}", "140°", "5 cm", "x = 2", "3:45", "(1, 2)", "2 or 3", "twelve"]:
        found = {_pairs(Completion(each.format(text), record("7")))[0] for each in ["{}", *WRAPPERS]}
        assert len(found) == 1, text


def test_no_text_is_right_for_two_references_or_breaks_a_grader():
    stream = random.Random(2)
    words = [*"ABCD12.,:()?/-=\n{}$%", *OPTIONS.values(), "yes", "no", "not", "or", "so", "answer is", "wait,", "minus"]
    words += ["one", "point", "\\boxed{", "\\frac", "<answer>", "</answer>", "**", "½", "٣", "²", "İ", "e9", "1/0"]
    words += ["ye\N{LATIN SMALL LETTER LONG S}"]
    graders = [(MultipleChoice(), "ABCD"), (NumberAnswer(), "12"), (YesNo(), ["yes", "no"])]
    for _ in range(400):
        text = "".join(word + stream.choice(["", " "]) for word in stream.choices(words, k=stream.randrange(9)))
        assert all(sum(score(reward, text, each) for each in references) <= 1 for reward, references in graders), text
        assert len(_pairs(Completion(text, record("1")))) == 1
