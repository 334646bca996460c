import random

import pytest
import torch

from mmrl.samplers.vllm.media import _time_step, media_items
from tests.helpers import (
    clip,
    make_policy,
    picture,
    prepare,
    sample,
)


def items_of(policy, *samples):
    return [media_items(policy.adapter, prompt, torch.float32) for prompt in prepare(policy, samples)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("qwen2_5_vl", [("video", 8), ("image", 4)]),  # two units of 2 x 2 cells, in one run
        ("qwen3_vl", [("image", 1), ("image", 1), ("image", 4)]),  # a time is written ahead of each unit
        ("smolvlm", [("image", 4)] * 9),  # four frames, four tiles and the whole image
        ("qwen2_vl", [("video", 8), ("image", 4)]),
        ("qwen3_5", [("image", 1), ("image", 1), ("image", 4)]),
        ("glm4v", [("image", 4)] * 3),
        ("internvl", [*[("image", 4)] * 4, ("image", 20)]),  # four frames; four tiles and a thumbnail
        ("llava_onevision", [("image", 51), ("video", 17)]),  # with no text between the two
    ],
)
def test_items_fill_the_vision_tokens_with_the_trainers_pixels(tiny, kind, expected):
    policy = make_policy(tiny(kind))
    (prompt,) = prepare(policy, [sample("?", [picture(0)], videos=[clip(0)])])
    items = media_items(policy.adapter, prompt, torch.float32)
    assert [(item.modality, item.length) for item in items] == expected
    filled = [at for item in items for at in range(item.offset, item.offset + item.length)]
    assert filled == prompt.vision_mask.nonzero().flatten().tolist()

    def pixels(inputs):
        return torch.cat([v.flatten() for each in inputs for k, v in each.items() if k.startswith("pixel_values")])

    own = [policy.adapter.media_inputs([medium]) for medium in prompt.media]
    assert torch.equal(pixels(item.pixels for item in items), pixels(own))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("glm4v", {"pixel_values": (16, 1176), "image_grid_thw": (1, 3)}),
        ("internvl", {"pixel_values": (5, 3, 32, 32), "image_num_patches": (1,), "image_token_id": (1,)}),
        ("llava_onevision", {"pixel_values": (1, 1, 3, 26, 26), "image_sizes": (1, 2)}),
        ("gemma3", {"pixel_values": (1, 3, 32, 32), "num_patches": (1,)}),
    ],
)
def test_each_of_several_images_has_the_fields_that_vllms_model_reads(tiny, kind, fields):
    policy = make_policy(tiny(kind))
    (prompt,) = prepare(policy, [sample("?", [picture(0), picture(1)])])
    items = media_items(policy.adapter, prompt, torch.float32)
    assert [{name: each.shape for name, each in (item.pixels | item.layout).items()} for item in items] == [fields] * 2
    assert [item.length for item in items] == [prompt.vision_mask.sum() // 2] * 2
    assert items[0].key != items[1].key


def test_text_has_no_items(tiny):
    assert items_of(make_policy(tiny("llava_onevision")), sample("?")) == [[]]


def test_qwen2_vl_counts_one_position_for_each_pair_of_frames(tiny):
    ((item,),) = items_of(make_policy(tiny("qwen2_vl")), sample("?", videos=[clip(0, 6, interval=2.0)]))
    assert float(item.layout["second_per_grid_ts"]) == pytest.approx(1)


def test_a_cache_key_stands_for_the_frames_and_their_pace(tiny):
    clips = [clip(0), clip(0), clip(1), clip(0, interval=2.0)]
    found = items_of(make_policy(tiny()), *(sample(str(n), videos=[each]) for n, each in enumerate(clips)))
    keys = [item.key for (item,) in found]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]
    assert [float(item.layout["second_per_grid_ts"]) for (item,) in found] == pytest.approx([1, 1, 1, 4])


def test_the_pace_gives_back_the_trainers_positions():
    stream, exact = random.Random(0), 0
    for _ in range(500):
        units, step = stream.randint(1, 40), stream.choice([stream.uniform(0.01, 30), stream.randint(1, 99) / 10])
        positions = (torch.arange(units) * step).long().tolist()
        pace = _time_step([7 + at for at in positions])
        off = max(abs(int(unit * pace) - at) for unit, at in enumerate(positions))
        assert off <= 1
        exact += off == 0
        if positions == [int(unit * step) for unit in range(units)]:
            assert off == 0
    assert exact > 490
    assert int(45 * 1.4) == 62  # where the trainer has 63
    assert int(45 * _time_step((torch.arange(46) * 1.4).long().tolist())) == 63
