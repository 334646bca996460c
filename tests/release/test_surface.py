import json
from pathlib import Path

import pytest

from tests.release.surface import arguments, breaks, surface


def test_every_name_command_and_argument_of_the_release_is_still_there():
    assert breaks(json.loads(Path(__file__).with_name("surface.json").read_text()), surface()) == []


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (lambda a, b=None, new=0, *, c=3, newer=0: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (None, ["f is gone"]),
        (lambda a, b=1: 0, ["f: c is gone"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["f: b has moved"]),
        (lambda a, *, b=1, c=2: 0, ["f: b has moved"]),
        (lambda a, b, *, c=2: 0, ["f: b is now required"]),
        (lambda a, b=1, *, c=2, new: 0, ["f: new is now required"]),
    ],
)
def test_only_a_change_that_would_stop_a_caller_is_a_break(now, expected):
    before = {"f": arguments(lambda a, b=1, *, c=2: 0)}
    assert breaks(before, {"g": {}} | ({"f": arguments(now)} if now else {})) == expected
