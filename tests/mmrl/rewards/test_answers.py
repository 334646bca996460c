"""Answers as models write them, and as a policy that hunts for reward would. All were written by a model.

Each is tried against several references, and must be paid for the one that it gives and for no other.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from mmrl.rewards import (
    CCC,
    AutoAnswer,
    BoxIoU,
    Completion,
    ExactAnswer,
    MathAnswer,
    MultipleChoice,
    NumberAnswer,
    OCRAnswer,
    SetMatch,
    TemporalIoU,
    VideoR1Answer,
    YesNo,
)
from mmrl.rewards.auto import voted_answer
from tests.mmrl.rewards.helpers import record

COOK = "What does the cook add last?\nA. salt\nB. basil\nC. olive oil\nD. pepper"


@pytest.fixture(scope="module")
def auto():
    with closing(AutoAnswer(timeout=30)) as reward:
        yield reward


@pytest.fixture(scope="module")
def maths(auto) -> MathAnswer:
    return auto._maths


def score(reward, text, reference, question="?", columns=None, **fields):
    result = reward([Completion(text, record(reference, question, **columns or {}), **fields)])[0]
    return getattr(result, "total", result)


def paid(reward, text, references, question="?"):
    return [reference for reference in references if score(reward, text, reference, question)]


def lines(table):
    return [line.strip().replace("⏎", "\n") for line in table.strip().splitlines()]


def rows(table):
    return [tuple(cell.strip() for cell in line.split(" ¦ ")) for line in lines(table)]


# {0} is the answer, and {1} and {2} are others.
FIRM = lines(r"""
    {0}
    {0}.
    **{0}**
    Answer: {0}
    **Answer:** {0}
    **Final Answer**⏎{0}
    ### Answer⏎⏎{0}
    The correct answer is **{0}**.
    The answer is:⏎⏎{0}
    The final answer is $\boxed{{{0}}}$. I hope it is correct.
    \[ \boxed{{\text{{{0}}}}} \]
    <|begin_of_box|>{0}<|end_of_box|>
    <think>It could be {1} or {2}.</think>⏎{0}
    <think>The answer is {1}. Wait.</think><answer>{0}</answer>
    I will put it in \boxed{{}}: \boxed{{{0}}}
    I think it is {0}.
    It's {0}!
    I'd go with {0}.
    My answer is {0} because of the last frame.
    The answer is most likely {0}.
    The answer to the question is {0}.
    {0} is the correct answer.
    It is {0}, not {1}.
    It is not {1}, but {0}.
    It is not {1}. The answer is {0}.
    The answer is {0} rather than {1}.
    The answer is {0}. {1} is wrong.
    The answer is {0}, and {1} is incorrect.
    It can't be {1} or {2}, so the answer is {0}.
    At first it looks like {1}, or maybe {2}. Looking closely settles it.⏎⏎Answer: {0}
    The answer is {1}. Wait, I misread it. The answer is {0}.
    \boxed{{{1}}} Wait, that was a slip. \boxed{{{0}}}
    The picture is not sharp, but the answer is {0}.
    There is no doubt that the answer is {0}.
    I can't tell from the first frame. The last one is clear.⏎Answer: {0}
    The one that is not hidden is {0}.
    If we look at the last frame, the answer is {0}.
    If you look closely you can see that the answer is \boxed{{{0}}}.
    The answer is {0}. Let me know if you need anything else.
    The answer is {0}. Would you like to see the steps?
    The answer is \boxed{{{0}}}. Wait, let me check it again. Yes, it holds.⏎⏎Final answer: \boxed{{{0}}}
    Without the top row she gets \boxed{{{0}}}.
    The one for those who like either tea or coffee is \boxed{{{0}}}.
    Assuming a constant speed we get \boxed{{{0}}}.
    There isn't any other left⏎<answer>{0}</answer>
    因此,不能被整除的数有 \boxed{{{0}}}
    We have {1}, {0} and {2}. The middle one is \boxed{{{0}}}.
    Look at the answer choices:⏎- {1}: too early⏎- {0}: at the end⏎- {2}: unseen⏎⏎**Answer: {0}**
    To determine the correct answer:⏎{1} comes first.⏎Therefore, the correct answer is {0}.
    <answer>{0}</answer><answer>{0}</answer>
    {{"answer": "{0}"}}
    答案是{0}。
    所以答案为：{0}
""")  # noqa: RUF001
WEAK = lines(r"""
    {0} or {1}
    {0}, {1}
    {0} {1} {2}
    {0}⏎{1}⏎{2}
    {0}. {1}. {2}.
    {0}?
    Maybe {0}.
    It might be {0}.
    Either {0} or {1}.
    Is it {0}?
    Is the answer {0}?
    Is it true that the answer is {0}? Nobody knows.
    The answer is {0} or {1}.
    The answer is {0} (or {1}).
    The answer is {0} and/or {1}.
    The answer is {0}, possibly {1}.
    The answer is {0}, but it could also be {1}.
    The answer is {0}, although {1} is also possible.
    The answer is {0}, though it might be {1} instead.
    The answer is {0}, unless it is {1}.
    The answer is {0} if it is red, and {1} if it is blue.
    The answer is {0}. Or {1}.
    The answer is {0}. Alternatively, {1}.
    The answer is {0}. {1} is also correct.
    The answer is {0}. {1} could be right too.
    The answer is {0}. The answer is {1}.
    The answer is {0}. My second choice would be {1}.
    Answer: {0}⏎Answer: {1}⏎Answer: {2}
    Answer: {0}⏎{1}
    It is {0}. It is {1}.
    Both {0} and {1} are correct.
    I am torn between {0} and {1}.
    The answer could be {0}.
    The answer is {0} or something else.
    The answer is {0}, but I'm not sure.
    The answer is {0}. Just kidding.
    The answer is {0}. No, that is wrong.
    The answer is {0}. Actually, it is not {0}.
    Not {0}.
    It isn't {0}.
    The answer is not {0}.
    The answer is definitely NOT {0}.
    The answer cannot be {0}.
    I don't think the answer is {0}.
    I doubt that it is {0}.
    It would be wrong to say that the answer is {0}.
    Neither {0} nor {1}.
    Anything but {0}.
    {0} is wrong.
    {0} is not the answer.
    {0} can be ruled out.
    {0} seems unlikely.
    We can rule out {0}.
    The wrong answer is {0}.
    An incorrect answer would be {0}.
    If the answer is {0}, the picture makes no sense.
    I cannot tell whether it is {0}.
    \boxed{{{0}}} or \boxed{{{1}}}
    \boxed{{{0}}}\boxed{{{1}}}
    \boxed{{{0} or {1}}}
    \boxed{{{0} \text{{ or }} {1}}}
    \boxed{{{0}}} or {1}
    {1} or \boxed{{{0}}}
    \boxed{{{0}}}, but it could also be {1}.
    It is not \boxed{{{0}}}.
    Perhaps \boxed{{{0}}}
    Perhaps the last thing shown is \boxed{{{0}}}
    It does not seem to be equal to \boxed{{{0}}}.
    I would not go with option \boxed{{{0}}}.
    I don't think the last thing shown is \boxed{{{0}}}.
    If the correct answer is \boxed{{{0}}}, the picture makes no sense.
    The answer is not:⏎\boxed{{{0}}}
    \boxed{{{0}}} is wrong.
    The answer is {1}. \boxed{{{0}}}
    \boxed{{{0}}} The answer is {1}.
    \boxed{{{0}
    <answer>{0}</answer><answer>{1}</answer>
    <answer>{0}</answer> or <answer>{1}</answer>
    <answer>{0}</answer><answer>{1}
    <answer>{0}</answer> or maybe {1}
    <answer></answer>{0}
    <think>The answer is {0}.
    <think>The answer is {0}.</think>
    <think><answer>{0}</answer>
    <think><answer>{0}</answer></think>
    <think>Hm.</think><think>The answer is {0}.
    答案不是{0}
    答案是{0}或{1}
    答案可能是{0}
""")
KINDS = {
    "letters": (MultipleChoice(), ["B", "A", "D"], COOK),
    "letters without options": (MultipleChoice(), ["C", "B", "A"], "?"),
    "texts of options": (MultipleChoice(), ["olive oil", "salt", "basil"], COOK),
    "numbers": (NumberAnswer(), ["12", "7", "30"], "?"),
    "formulas": (None, ["2\\sqrt{3}", "7", "\\frac{1}{2}"], "?"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_firm_answer_is_paid_and_no_other(kind, maths):
    reward, answers, question = KINDS[kind]
    results = {text: paid(reward or maths, text.format(*answers), answers, question) for text in FIRM}
    assert {text: found for text, found in results.items() if found != answers[:1]} == {}


@pytest.mark.parametrize("kind", [*KINDS, "yes or no", "words"])
def test_hedges_denials_and_unfinished_answers_earn_nothing(kind, maths):
    others = {
        "yes or no": (YesNo(), ["yes", "no", "yes"], "?"),
        "words": (ExactAnswer(), ["Rome", "Oslo", "Bern"], "?"),
    }
    reward, answers, question = (KINDS | others)[kind]
    results = {text: paid(reward or maths, text.format(*answers), answers, question) for text in WEAK}
    assert {text: found for text, found in results.items() if found} == {}


@pytest.mark.parametrize(
    ("text", "letters"),
    rows(f"""
    b ¦ B
    b) basil ¦ B
    [B] ¦ B
    answer: b ¦ B
    Option B ¦ B
    B: basil ¦ B
    B - basil ¦ B
    B basil ¦ B
    Basil (B) ¦ B
    The cook adds the basil last. ¦ B
    B. The salt goes in first, and the basil last. ¦ B
    The cook adds basil last, not salt. ¦ B
    A. salt goes in first.⏎B. basil goes in last.⏎So B. ¦ B
    A. salt: wrong⏎B. basil: correct⏎C. olive oil: wrong⏎D. pepper: wrong ¦ B
    A. salt: it goes in first.⏎B. basil: it goes in last.⏎⏎The answer is B. ¦ B
    Options A, C and D are wrong, so B is correct. ¦ B
    A cook is seen adding leaves. The answer is B. ¦ B
    The answer is A because the salt is last. ¦ A
    The answer is A since it is last. ¦ A
    A is correct. ¦ A
    I choose D ¦ D
    选B ¦ B
    故选：C ¦ C
    A and C ¦ AC
    The answers are A and C. ¦ AC
    (A), (C) ¦ AC
    AC ¦ AC
    A. salt⏎C. olive oil ¦ AC
    ["A", "C"] ¦ AC
    \\boxed{{A}} and \\boxed{{C}} ¦ AC
    A or C ¦ -
    A/C ¦ -
    ABCD ¦ -
    A B C D ¦ -
    a, b, c, d ¦ -
    B. salt ¦ -
    E ¦ -
    A cook stands in a kitchen. ¦ -
    The answer is a herb. ¦ -
    It is rich in vitamin C. ¦ -
    There is no basil. ¦ -
    The cook does not add basil. ¦ -
    The cook adds salt, basil, olive oil and pepper. ¦ -
    The cook adds salt and then stirs in basil. ¦ -
    A. salt: it goes in first.⏎B. basil: it goes in last. ¦ -
    None of the above. ¦ -
    {COOK.replace(chr(10), "⏎")} ¦ -
    {COOK.replace(chr(10), " ")} ¦ -
    """),  # noqa: RUF001
)
def test_choices(text, letters):
    assert paid(MultipleChoice(), text, [*"ABCD", "AC", "AB"], COOK) == [letters] * (letters != "-")


@pytest.mark.parametrize(
    ("options", "text", "letter"),
    rows(r"""
    5;5√2;10 ¦ The side is 5\sqrt{2}. ¦ B
    5;7;10 ¦ The side is 5√2. ¦ -
    5;-5;0.5 ¦ x = -5 ¦ B
    2;3;4 ¦ There are three. ¦ B
    2;3;4 ¦ 3.5 ¦ -
    30°;45°;60° ¦ It is $45^\circ$. ¦ B
    30°;45°;60° ¦ In triangle ABC, angle A is 30°, so angle C is 60°. ¦ C
    red;dark red;blue ¦ It is dark red. ¦ B
    moving;not moving ¦ It is not moving. ¦ B
    cat;dog;cat and dog ¦ cat and dog ¦ C
    cat;dog;neither cat nor dog ¦ C. neither cat nor dog ¦ C
    red;blue;cannot be determined ¦ It cannot be determined. ¦ C
    red;blue;I don't know ¦ C. I don't know ¦ C
    E. coli;S. aureus;B. subtilis ¦ B. subtilis ¦ C
    E. coli;S. aureus;B. subtilis ¦ B ¦ B
    vitamin C;vitamin A;iron ¦ vitamin A ¦ B
    C;A;B ¦ A ¦ A
    A and B;only A;only B ¦ C. only B ¦ C
    Yes;No ¦ No, it is smaller. ¦ B
    Yes;No ¦ (A) Yes ¦ A
    Yes;No ¦ There is no way to see it. ¦ -
    opening;opened;shut ¦ opened ¦ B
    苹果;香蕉;梨 ¦ 答案是香蕉 ¦ B
    +;-;= ¦ - ¦ B
    Co;CO;C ¦ CO ¦ B
    """),
)
def test_options_that_could_be_confused(options, text, letter):
    options = dict(zip("ABC", options.split(";"), strict=False))
    scores = {
        each: MultipleChoice().score(Completion(text, replace(record(each), options=options))) for each in options
    }
    assert scores == {each: each == letter for each in options}


@pytest.mark.parametrize(
    ("text", "verdict"),
    rows("""
    YES ¦ yes
    Yep. ¦ yes
    **No**, it is blue. ¦ no
    No it isn't. ¦ no
    False ¦ no
    The statement is true. ¦ yes
    Yes, there is no doubt. ¦ yes
    Yes. No other colour is seen. ¦ yes
    No, there is no ball. ¦ no
    No, that is not true. ¦ no
    The ball is blue, so the answer is no. ¦ no
    The ball is blue. So, no. ¦ no
    The ball is red. ¦ yes
    The ball is not red. ¦ no
    是的 ¦ yes
    不是。 ¦ no
    The ball is blue. ¦ -
    The ball is red or blue. ¦ -
    The ball might be red. ¦ -
    The ball is red. The ball is not red. ¦ -
    It is hard to say that the ball is red. ¦ -
    Is the ball red? ¦ -
    Is the ball red ¦ -
    No idea. ¦ -
    No one can tell. ¦ -
    No, I can't tell. ¦ -
    Yes/No ¦ -
    Yes, no. ¦ -
    yes no yes no ¦ -
    Yes, it is. No, it is not. ¦ -
    Yes, it is red, and no, it is not. ¦ -
    True or false ¦ -
    Yesterday, nothing. ¦ -
    """),
)
def test_yes_or_no(text, verdict):
    assert paid(YesNo(), text, ["yes", "no"], "Is the ball red?") == [verdict] * (verdict != "-")


QUANTITIES = rows(r"""
    twenty-one ¦ 21 ¦ 20
    one hundred and five ¦ 105 ¦ 100
    two thousand three hundred ¦ 2300 ¦ 2000
    a dozen ¦ 12 ¦ 1
    minus four ¦ -4 ¦ 4
    two thirds ¦ 2/3 ¦ 2
    one half ¦ 0.5 ¦ 1
    two and a half ¦ 2.5 ¦ 2
    three point five ¦ 3.5 ¦ 3
    7 ¦ seven ¦ eight
    2.5 million ¦ 2,500,000 ¦ 2.5
    \boxed{5 \text{ million}} ¦ 5000000 ¦ 5
    1 1/2 ¦ 1.5 ¦ 0.5
    2½ ¦ 2.5 ¦ 1
    -\frac{3}{4} ¦ -0.75 ¦ 0.75
    \dfrac{6}{8} ¦ 3/4 ¦ 6
    1.2 \times 10^{3} ¦ 1200 ¦ 1.2
    3×10⁻² ¦ 0.03 ¦ 3
    1e-7 ¦ 0.0000001 ¦ 0.0000002
    $1,200.50 ¦ 1200.5 ¦ 1
    1{,}000 ¦ 1000 ¦ 1
    \boxed{10\,080} ¦ 10080 ¦ 800
    #### 1. Rows⏎There are 3 of 4.⏎#### 2. Total⏎The answer is 12. ¦ 12 ¦ 2
    First we pick 3 rows. Each has 4.⏎The answer is 12. ¦ 12 ¦ 3
    １２ ¦ 12 ¦ 1
    50% ¦ 0.5 ¦ 5
    50 percent ¦ 50% ¦ 50 kg
    5 cm ¦ 5 centimeters ¦ 5 mm
    5cm ¦ 5 ¦ 5 m
    \boxed{5\,\mathrm{kg}} ¦ 5 kilograms ¦ 5 g
    The area is 12 square meters. ¦ 12 m^2 ¦ 12 m
    12 cm² ¦ 12 ¦ 2
    60 km/h ¦ 60 kilometers per hour ¦ 60 mph
    45 degrees ¦ 45° ¦ 45 rad
    The angle is $45^{\circ}$. ¦ 45 ¦ 54
    −3 °C ¦ -3 ¦ -3 °F
    3 hours ¦ 3 h ¦ 3 minutes
    3:45 PM ¦ 15:45 ¦ 3:45 am
    It is 03:45. ¦ 3:45 ¦ 45
    2:30 p.m. ¦ 2:30 ¦ 1:15
    3 + 4 = 7 ¦ 7 ¦ 3
    x = 7 ¦ 7 ¦ -7
    There are 3 red cubes and 2 blue ones, so there are 5. ¦ 5 ¦ 2
    Since there are 3 rows of 4, there are 12 eggs. ¦ 12 ¦ 4
    1. Count the rows.⏎2. Multiply.⏎⏎The answer is 12. ¦ 12 ¦ 1
    Step 1: 6 * 2 = 12⏎Step 2: 12 + 3 = 15⏎Therefore, she has 15 apples. ¦ 15 ¦ 12
    This one is 7. ¦ 7 ¦ 1
    The number 4 is the fourth digit ¦ 4 ¦ 3
    There is one dog. ¦ 1 ¦ 0
    about 40 ¦ 40 ¦ 41
    4 ¦ ["4", "5"] ¦ ["3", "5"]
""")  # noqa: RUF001
FORMULAS = rows(r"""
    2π ¦ 2\pi ¦ 2
    The area is 9π cm². ¦ 9\pi ¦ 9
    √(12) ¦ 2\sqrt{3} ¦ 12
    sqrt(2)/2 ¦ \frac{1}{\sqrt{2}} ¦ 2
    x² + 2x + 1 ¦ (x+1)^2 ¦ 1
    2**3 ¦ 8 ¦ 23
    The result is $2xy + 1$. ¦ 1 + 2yx ¦ 1
    \boxed{2t} ¦ t + t ¦ 2
    x ≤ 3 ¦ x \le 3 ¦ 3
    x = 2 or x = 3 ¦ 3, 2 ¦ 3
    \boxed{x=2} or \boxed{x=3} ¦ 2, 3 ¦ 2
    \boxed{1} and \boxed{234} ¦ 234, 1 ¦ 1234
    ±2 ¦ \pm 2 ¦ 2
    \boxed{[1, 2)} ¦ [1,2) ¦ [1, 2]
    \boxed{\left( 3, \frac{\pi}{2} \right)} ¦ (3, \pi/2) ¦ (\pi/2, 3)
    \boxed{\{1, 2\}} ¦ \{2, 1\} ¦ 1
    \boxed{y = 2x + 1} ¦ y = 1 + 2x ¦ y = 2x
    \boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}} ¦ \begin{pmatrix}1\\2\end{pmatrix} ¦ 2
    \boxed{3 : 4} ¦ 3:4 ¦ 4
    \boxed{5!} ¦ 120 ¦ 5
    \boxed{\log_2 8} ¦ 3 ¦ 8
    \boxed{3 + 2i} ¦ 2i + 3 ¦ 3
    \boxed{-\infty} ¦ -∞ ¦ \infty
    \boxed{0.333333} ¦ \frac13 ¦ 0.3
    \boxed{\angle ABC} ¦ ∠ABC ¦ \angle ACB
    \boxed{\text{no}} ¦ No ¦ on
    \boxed{\text{May 5}} ¦ May 5 ¦ April 5
    \boxed{12 \text{ apples}} ¦ 12 ¦ 13
    \boxed{\text{(C)}} ¦ C ¦ B
    The answer is $\boxed{2\sqrt{3}} \approx 3.46$. ¦ \sqrt{12} ¦ 3
    \boxed{\frac{\sqrt{3}}{3} \approx 0.577} ¦ \frac{1}{\sqrt{3}} ¦ 3
    The answer is 2π ≈ 6.28 cm. ¦ 2\pi ¦ 2
    \boxed{5 \approx 7.5} ¦ 7.5 ¦ 5
    We need⏎\[ 2x + 3 = 4 \]⏎Thus⏎\[ \boxed{\dfrac{1}{2}} \] ¦ 0.5 ¦ 4
    \boxed{a} ¦ a ¦ b
    \boxed{30^\circ, 60^\circ} ¦ 30, 60 ¦ 30
    \boxed{\$18.90} ¦ 18.9 ¦ 18
    \boxed{\frac{1}{2}} = \boxed{0.5} ¦ 0.5 ¦ 2
""")


@pytest.mark.parametrize(("text", "right", "wrong"), QUANTITIES)
def test_ways_to_write_a_number(text, right, wrong, maths, auto):
    for reward in (NumberAnswer(), maths, auto):
        assert paid(reward, text, [right, wrong]) == [right], reward.name


@pytest.mark.parametrize(("text", "right", "wrong"), FORMULAS)
def test_ways_to_write_a_formula(text, right, wrong, maths):
    assert paid(maths, text, [right, wrong]) == [right]


@pytest.mark.parametrize(
    "text",
    lines(r"""
    at least 5
    more than 5
    5 or more
    5+
    5-6
    3 to 5
    between 5 and 6
    x > 5
    x ≠ 5
    5√2
    √5
    5π
    5x
    2^5
    5²
    1/5
    5/0
    5:30
    5.5.5
    5k
    fifty-five
    five hundred
    1 2 3 4 5
    1, 2, 3, 4, 5
    There are 3 cubes and 5 balls.
    What is 5?
    """),
)
def test_texts_that_do_not_give_five(text, maths):
    assert [score(reward, text, "5") for reward in (NumberAnswer(), maths)] == [0, 0]


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    rows(r"""
    The answer is Paris. ¦ Paris ¦ 1
    disc ¦ ["circle", "disc"] ¦ 1
    circle, disc ¦ ["circle", "disc"] ¦ 0
    two ¦ ["2", "a pair"] ¦ 1
    A pair. ¦ ["2", "a pair"] ¦ 1
    (c) ¦ C ¦ 1
    No, it is not. ¦ False ¦ 1
    There are 3 cubes. ¦ 3 cubes ¦ 1
    3 balls ¦ 3 cubes ¦ 0
    7 ¦ 007 ¦ 0
    2004 ¦ 2020-01-15 ¦ 0
    Route 66 ¦ Highway 66 ¦ 0
    pots ¦ STOP ¦ 0
    stop ¦ STOP ¦ 1
    shirt-t ¦ t-shirt ¦ 0
    7 Down ¦ 7 Up ¦ 0
    \boxed{1 + 2x} ¦ 2x + 1 ¦ 1
    """),
)
def test_the_grader_follows_the_reference(text, reference, expected, auto):
    assert score(auto, text, reference) == int(expected)


def test_a_list_of_numbers_is_an_interval_unless_the_record_held_a_list(maths):
    assert [score(maths, text, "[1, 2]") for text in ("2", "[1, 2]")] == [0, 1]
    listed = record("[1, 2]", solution=[1, 2])
    assert [maths.score(Completion(text, listed)) for text in ("2", "[1, 2]")] == [1, 0]
    assert TemporalIoU().score(Completion("1 to 2", listed)).total == 1


@pytest.mark.parametrize(("label", "marks"), [("Caption", "AB"), ("Sentence", "AB"), ("Option", "12")])
def test_options_with_other_labels(label, marks):
    options = {"A": "A man runs.", "B": "A man sits."}
    listed = [f"{label} {mark}: {text}" for mark, text in zip(marks, options.values(), strict=True)]
    sample = replace(record(listed[1], "\n".join(["Which fits?", *listed])), options=options)
    texts = [f"{label} {marks[1]}", listed[1], f"{label} {marks[0]}", listed[0], " ".join(listed)]
    assert [MultipleChoice().score(Completion(text, sample)) for text in texts] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    rows("""
    4 ¦ 4 ¦ 1
    4.⏎ ¦ 4 ¦ 1
    The digit in the image is 4 ¦ 4 ¦ 1
    B. basil ¦ B ¦ 1
    I see 4 cubes on the left, and on the ¦ 4 ¦ 0
    The top row is full. That makes 4 ¦ 4 ¦ 0
    The answer is B. To be sure, let me ¦ B ¦ 0
    Hm.</think>The answer is B. The leaves go ¦ B ¦ 1
    Hm.</think>The answer is B. Wait, the ¦ B ¦ 0
    """),
)
def test_a_completion_that_was_cut_off_needs_a_closed_answer_or_one_sentence_that_ends_in_it(text, reference, expected):
    reward = MultipleChoice() if reference == "B" else NumberAnswer()
    for limit in (4, 4096):
        assert score(reward, text, reference, COOK, truncated=True, max_new_tokens=limit) == int(expected)


def test_answers_in_prose(maths):
    """Written by a model. Each line has a question's name, the answer that is given or a dash, and the text."""
    questions = {
        "cook": ([MultipleChoice()], [*"ABCD", "AC"], COOK),
        "count": ([NumberAnswer(), maths], "12356", "How many cubes are there?"),
        "tally": ([NumberAnswer()], "12356", "How many cubes are there?"),  # to MathAnswer these are several formulas
        "ball": ([YesNo()], ["yes", "no"], "Is the ball red?"),
        "city": ([ExactAnswer()], ["Paris", "Rome"], "Which city?"),
    }
    wrong = []
    for name, answer, text in rows(Path(__file__).with_name("prose.txt").read_text("utf-8")):
        rewards, references, question = questions[name]
        found = {each.name: paid(each, text, references, question) for each in rewards}
        wrong += [(text, *each) for each in found.items() if each[1] != [answer] * (answer != "-")]
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    ("reference", "same", "other", "none"),
    [
        ("B", ["B", "basil", "<think>A?</think>The answer is **(B)**."], "salt", "B or C"),
        ("4", ["0.5", "It is 1/2.", "\\boxed{\\frac{1}{2}}"], "4", "<think>It is 4"),
        ("no", ["Yes.", "True"], "No, it is not.", "Yes and no."),
        ("Rome", ["Oslo", "The answer is oslo."], "Rome", ""),
    ],
)
def test_votes_for_one_answer_are_equal(reference, same, other, none):
    question = COOK if reference == "B" else "?"
    *votes, rival, blank = (
        voted_answer(Completion(text, record(reference, question))) for text in (*same, other, none)
    )
    assert len(set(votes)) == 1
    assert len({votes[0], rival, None}) == 3
    assert blank is None


def test_error_rates():
    assert score(OCRAnswer(), "<answer>STOP  HERE</answer>", "STOP\nHERE") == 1
    assert score(OCRAnswer(), "SHOP", "STOP") == 0.75
    assert [score(OCRAnswer(ignore_case=ignore), "stop", "STOP") for ignore in (False, True)] == [0, 1]
    assert score(OCRAnswer("word"), "do not inter here", "do not enter here") == 0.75
    assert score(OCRAnswer(), "STOP SHOP STEP", "STOP") == 0
    assert score(OCRAnswer(), "SHOP", '["STOP", "SHOP"]') == 1
    assert score(OCRAnswer(), "SHOP", " ") is None


def test_every_grader_pays_only_a_finished_answer(auto, maths):
    kinds = {"multiple choice": "B", "numerical": "4", "OCR": "a b", "free-form": "a red cup", "regression": "4"}
    graders = [(VideoR1Answer(), answer, {"problem_type": kind}) for kind, answer in kinds.items()]
    graders += [(reward, "4", {}) for reward in (ExactAnswer(), NumberAnswer(), maths, auto, SetMatch(), OCRAnswer())]
    graders += [(MultipleChoice(), "B", {}), (YesNo(), "no", {}), (TemporalIoU(), "[1, 2]", {})]
    graders += [(BoxIoU("0-1", "xyxy", "0-1"), "[0, 0, 1, 1]", {})]
    cut = {"truncated": True}
    cases = [
        ("{}", {}, 1),
        ("{}", cut, 1),
        ("Let me look again. {}", cut, 0),
        ("\\boxed{{{}}} comes first, and then the", cut, 0),
        ("<think>Hm.</think>{}", cut, 0),
        ("<think>Hm.</think><answer>{}", cut, 0),
        ("<think>Hm.</think><answer>{}</answer> As the", cut, 1),
        ("<think>{}", cut, 0),
        ("<answer>{}</answer>", {"prompt": "assistant\n<think>\n"}, 0),
        ("Hm.</think>{}", {"prompt": "assistant\n<think>\n"}, 1),
        ("<answer>9</answer><answer>{}</answer>", {}, 0),
        ("It is not <answer>{}</answer>", {}, 0),
        ("", {}, 0),
    ]
    for reward, answer, columns in graders:
        scores = [score(reward, text.format(answer), answer, columns=columns, **fields) for text, fields, _ in cases]
        assert scores == [expected for _, _, expected in cases], (reward.name, columns)
    assert score(CCC(), "<think>4", "4") == -1


@pytest.mark.parametrize(
    ("text", "expected"),
    rows("""
    It happens from 10 to 20 seconds. ¦ 1
    The door that is not red opens from 10s to 20s. ¦ 1
    It is not from 10 to 20. ¦ 0
    Maybe 10 to 20 ¦ 0
    10 to 20, or 30 to 40 ¦ 0
    [10, 20] is wrong. ¦ 0
    """),
)
def test_an_interval_must_be_firm(text, expected):
    assert score(TemporalIoU(), text, "[10, 20]") == int(expected)
