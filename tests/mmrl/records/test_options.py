import pytest

from mmrl.records.options import listed_options


@pytest.mark.parametrize(
    "question",
    [
        "Which?\nA. red\nB. dark blue\nC. green\nAnswer with a letter.",
        "Which?\r\n  (A) red\r\n  (B) dark blue\r\n  (C) green\r\n",
        "Which?\na) red\nb) dark blue\nc) green",
        "Which?\n- **A.** red\n- **B.** dark blue\n- **C.** green",
        "Which?\n[A] red\n\n[B] dark blue\n\n[C] green",
        "Which?\nOption A: red\nOption B: dark blue\nOption C: green",
        "Which? Options: A. red\nB. dark blue\nC. green",
        "Which? A. red B. dark blue C. green",
        "Which? Options: A: red, B: dark blue, C: green. Answer with a letter.",
        "Is it (A) red, (B) dark blue, or (C) green?",
        "Which?\n(a) red (b) dark blue\n(c) green",
        "哪个?\nA、red\nB、dark blue\nC、green",
        "哪个?\N{FULLWIDTH LEFT PARENTHESIS}A\N{FULLWIDTH RIGHT PARENTHESIS}red (B)dark blue (C)green",
        "An example:\nA. one\nB. two\nQ: Which?\nA. red\nB. dark blue\nC. green\nA:",
    ],
)
def test_each_way_to_list_options(question):
    assert listed_options(question) == {"A": "red", "B": "dark blue", "C": "green"}


@pytest.mark.parametrize("gap", ["\n", " "])
def test_an_initial_is_not_an_options_letter(gap):
    question = gap.join(["Which grows?", "A. B. subtilis", "B. A. niger", "C. E. coli"])
    assert listed_options(question) == {"A": "B. subtilis", "B": "A. niger", "C": "E. coli"}


def test_an_option_may_take_several_lines_or_be_an_image():
    assert listed_options("Which?\nA. x = 1\ny = 2\nB. \nC. z") == {"A": "x = 1\ny = 2", "B": "", "C": "z"}


@pytest.mark.parametrize(
    "question",
    [
        "",
        "Q: How many?\nA: three",
        "A line goes through point A. It ends at point B. Find its length.",
        "Figure (a) shows a cube and (b) shows its net. How many faces has it?",
        "Which is larger, the circle (A) or the square (B)?",
        "What is P(A) + P(B) here?",
        "B. blue\nC. green",
    ],
)
def test_a_question_that_lists_none(question):
    assert listed_options(question) == {}
