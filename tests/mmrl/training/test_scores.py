import pytest

from mmrl.training.scores import Outcome, majority, score_table


@pytest.mark.parametrize(
    ("votes", "correct", "expected"),
    [
        ("aab", [True, True, False], 1),
        ("abb", [True, False, False], 0),
        ("abc", [True, False, False], 1 / 3),
        (["a", None, None], [True, False, False], 1),
        ("abb", [True, None, None], 1),
        ([None, None], [False, False], 0),
    ],
)
def test_majority(votes, correct, expected):
    assert majority(votes, correct) == pytest.approx(expected)


def test_a_table_worked_by_hand():
    outcomes = [
        Outcome("a", None, "1", ["x"], [True, True], ["1", "1"]),
        Outcome("a", None, "2", ["x", "y"], [True, False], ["1", "2"]),
        Outcome("a", None, "3", ["y"], [False, None], ["2", "1"]),
        Outcome("a", None, "4", ["y"], [None, None], ["1", "1"]),
        Outcome("a", "hidden", "1", ["x"], [False, False], ["2", "2"]),
        Outcome("a", "hidden", "2", ["x", "y"], [True, False], ["1", "2"]),
        Outcome("b", None, "1", [], [True, True], ["1", "1"]),
    ]
    rows = {row.prefix("val"): row for row in score_table(outcomes)}
    assert {name: row.records for name, row in rows.items()} == {
        "val/a": 4,
        "val/a/x": 2,
        "val/a/y": 3,
        "val/b": 1,
        "val": 5,
    }
    assert rows["val/a"].metrics == pytest.approx(
        {
            "pass@1": 0.5,
            "pass@1_se": 0.5 / 3**0.5,
            "pass@2": 2 / 3,
            "maj@2": 0.5,
            "pass@1_hidden": 0.25,
            "drop_hidden": 0.5,  # on the two records that have media
            "drop_hidden_se": 0.5,
        }
    )
    assert rows["val/b"].metrics == {"pass@1": 1, "pass@2": 1, "maj@2": 1}
    assert (rows["val"].metrics["pass@1"], rows["val"].metrics["macro_pass@1"]) == (0.625, 0.75)
