"""Videos in each family: against the plain path, and against transformers alone."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from packaging.version import Version

from mmrl.policy.loading import load_adapter
from mmrl.policy.policy import ENTROPY, SIMILARITY
from mmrl.utils.errors import RecordError
from tests.helpers import SMALL_TILES, SMOLVLM2, clip, make_policy, prepare, random_answers, sample, video_samples
from tests.mmrl.policy.equality import assert_paths_agree
from tests.mmrl.policy.oracle import Oracle
from tests.tiny import VIDEO_FAMILIES

LENGTHS = [[5, 1, 9], [3, 7], [2, 4], [6]]
TILE = {"size": {"longest_edge": 32}}
# Older releases round Qwen2.5-VL's time step down before they use it, and pad an odd frame count in other ways.
current = pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="needs transformers 5.27")
adapter_of = cache(load_adapter)


def prompt_of(model_name, video):
    return adapter_of(model_name).prepare(sample("?", videos=[video]), [], [video])


@pytest.mark.parametrize("train_vision", [False, True])
def test_log_probs_and_gradients_equal_the_plain_paths_on_a_mixed_batch(family, train_vision):
    shared = make_policy(family, freeze_vision=not train_vision, gradient_checkpointing=train_vision)
    plain = make_policy(family, freeze_vision=not train_vision, share_prefix=False)
    assert_paths_agree(shared, plain, random_answers(prepare(shared, video_samples()), LENGTHS))


@current
@pytest.mark.parametrize("kind", VIDEO_FAMILIES)
def test_ids_positions_and_log_probs_are_the_models_own(tiny, kind):
    smol = kind == "smolvlm"
    options = TILE if smol else {}  # frames of a tile's size, since its processor would resize them twice
    size = {"smolvlm": (32, 32), "internvl": (32, 32), "llava_onevision": (26, 26)}.get(kind, (150, 90))
    samples = [
        sample("Slow.", videos=[clip(0, 6, *size, interval=1.3)]),
        sample("Fast.", videos=[clip(1, 4, *size, interval=0.2)]),
    ]
    if kind not in ("smolvlm", "glm4v"):  # which take videos or images, and not both
        samples.append(replace(video_samples()[2], videos=[clip(2, 2, *size)]))
    policy, oracle = make_policy(tiny(kind), options), Oracle(tiny(kind), **options)
    prompts = prepare(policy, samples)
    for prompt in prompts:
        expected = oracle.inputs(prompt.sample)
        assert prompt.ids.tolist() == expected["input_ids"][0].tolist()
        if kind in ("qwen2_5_vl", "qwen3_vl"):
            assert torch.equal(prompt.positions, oracle.model.model.get_rope_index(**expected)[0][:, 0])
    rollouts = random_answers(prompts, LENGTHS[: len(prompts)])
    scores = policy.measure(rollouts, [ENTROPY, SIMILARITY])
    oracle.assert_matches(rollouts, {"logp": scores.logp, **scores.signals}, policy.vocabulary.banned_ids)


@pytest.mark.pretrained
def test_the_real_smolvlm2_gets_its_processors_ids():
    video = clip(0, 3, 128, 128, interval=40.0)
    prompt = load_adapter(SMOLVLM2, SMALL_TILES).prepare(sample("?", videos=[video]), [], [video])
    oracle = Oracle(SMOLVLM2, **SMALL_TILES, image_seq_len=4)
    assert prompt.ids.tolist() == oracle.inputs(prompt.sample)["input_ids"][0].tolist()
    assert "Frame from 01:20" in oracle.processor.decode(prompt.ids)


@pytest.mark.parametrize(
    ("interval", "expected"), [(0.5, [0, 2, 4, 6]), (0.2, [0, 0, 1, 2]), (1 / 3, [0, 1, 2, 4]), (1.3, [0, 5, 10, 15])]
)
def test_qwen25_counts_time_by_value(tiny, interval, expected):
    prompt = prompt_of(tiny(), clip(0, 8, 56, 56, interval))
    time = prompt.positions[0, prompt.vision_mask][::4]
    assert (time - time[0]).tolist() == expected  # 2 positions a second, and 2 frames to a patch
    assert prompt.positions[0, prompt.vision_mask.nonzero().max() + 1] == time[0] + expected[-1] + 1


def test_uneven_times_reach_the_text(tiny):
    video = replace(clip(0), times=[10.0, 10.4, 12.0, 75.0])
    for kind, stamps in [("qwen3_vl", ["<10.2 seconds>", "<43.5 seconds>"]), ("smolvlm", ["00:12:", "01:15:"])]:
        text = adapter_of(tiny(kind)).tokenizer.decode(prompt_of(tiny(kind), video).ids)
        assert all(stamp in text for stamp in stamps)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("frames", [1, 3])
def test_the_last_frame_fills_a_temporal_patch(tiny, kind, frames):
    (medium,) = prompt_of(tiny(kind), clip(0, frames)).media
    assert (len(medium.pixels), len(medium.times), medium.has_order) == (frames + 1, frames, frames > 1)
    assert torch.equal(medium.pixels[-1], medium.pixels[-2])


@pytest.mark.parametrize(("kind", "size"), [("qwen2_5_vl", (84, 168)), ("qwen3_vl", (96, 192))])
def test_frames_keep_to_the_pixel_budget(tiny, kind, size):
    (medium,) = prompt_of(tiny(kind), replace(clip(0, 4, 640, 320), max_pixels=19_000)).media
    assert medium.pixels.shape[2:] == size


@pytest.mark.parametrize(
    ("kind", "budget", "message"),
    [("smolvlm", 500, "reads frames at 32 x 32"), ("qwen2_5_vl", 500, "takes 784 pixels"), ("llava", None, "not read")],
)
def test_a_video_that_the_model_cannot_take_is_rejected(tiny, kind, budget, message):
    with pytest.raises(RecordError, match=message):
        prompt_of(tiny(kind), replace(clip(0), max_pixels=budget))
