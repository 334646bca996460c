import pytest

from tests.helpers import ROOT


@pytest.fixture
def floor(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return __import__("floor")


def test_the_floor_by_hand(floor):
    sizes = floor.Sizes(tower_flops=1000, prompt=3, blocks=10, head=5, query=2, key=1, bytes_each=4)
    # The prompt takes 60 + 48 and the head 10. Two answers each feed one token: 2 * (30 + 32), reading 4 * 25 bytes.
    assert sizes.floor(2, 2, 1, 1) == {"time/sample": 1118 + 124, "time/update": 3 * (118 + 124)}
    assert sizes.floor(2, 2, 1, 0.5)["time/sample"] == 1118 + 200
    # Three prompts' answers share the reading of the 15 weights.
    assert sizes.floor(2, 2, 1, 0.25, prompts=3) == {"time/sample": 3 * 1118 + 16 * 45, "time/update": 9 * (118 + 124)}


def test_the_towers_work_is_counted_once_for_each_frame(floor, family):
    one, four = (floor.sizes_of(floor.Workload(frames, 2, model=family)) for frames in (1, 4))
    assert one.tower_flops > 0
    assert four.tower_flops == pytest.approx(4 * one.tower_flops, rel=0.01)
