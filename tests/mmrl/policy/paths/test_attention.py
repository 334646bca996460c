import torch

from mmrl.policy.paths.attention import PackedLayout
from mmrl.policy.paths.forest import Forest, Segment


def test_a_segment_sees_its_ancestors_at_any_depth():
    forest = Forest([Segment(2), Segment(1, 0), Segment(2, 1), Segment(0, 0), Segment(1, 0), Segment(1)])
    assert forest.key_places().tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 5, 6]
    blank, own = torch.zeros(7, 1, 7), torch.eye(7)[:, None]
    weights = PackedLayout(forest, blank.device, varlen=False).attend(None, blank, blank, own, 1.0)[:, 0]
    seen = [row.nonzero()[:, 0].tolist() for row in weights]
    assert seen == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4], [0, 1, 5], [6]]
