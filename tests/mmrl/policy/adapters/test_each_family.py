"""What sets each family apart, against its own processor and forward."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoProcessor

from mmrl.policy.loading import load_adapter
from mmrl.signals.views import BlackenedPatches
from mmrl.utils.errors import ConfigError, MMRLError, RecordError
from tests.helpers import (
    OLD_TRANSFORMERS,
    clip,
    flat,
    make_policy,
    picture,
    prepare,
    random_answers,
    relative_error,
    sample,
)
from tests.mmrl.policy.oracle import Oracle
from tests.tiny import VIDEO_FAMILIES

KINDS = ["qwen3_vl_moe", "qwen2_vl", "glm4v", "internvl", "llava_onevision", "qwen3_5", "qwen3_5_moe"]
adapter_of = cache(load_adapter)


def prompt_of(adapter, images=(), videos=()):
    return adapter.prepare(sample("?", images, videos=videos), images, videos)


def own_log_probs(oracle, inputs, completion, banned):
    inputs = {**inputs, "input_ids": torch.cat([inputs["input_ids"], completion[None]], dim=1)}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, len(completion)))
    oracle.model.base_model.rope_deltas = None
    logits = oracle.model(**inputs, use_cache=False).logits[0, -len(completion) - 1 : -1]
    return logits.index_fill(1, banned, -torch.inf).log_softmax(1).gather(1, completion[:, None])[:, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_ids_log_probs_and_gradients_are_those_of_transformers_alone(tiny, kind):
    # After a video that is longer than it is wide, older releases give the text positions that the video has used.
    frames = 4 if OLD_TRANSFORMERS else 6
    samples = [
        sample("Wide.", [picture(0, 150, 40)]),
        sample("Large enough for its grid to be scaled down.", [picture(1, 90, 100)]),
        sample("Three.", [picture(2, 56, 112), picture(3), picture(4, 30, 33)]),
        sample("Text alone."),
        # GLM-4V's own forward takes images or videos, and not both.
        sample(
            "A video ahead of an image.",
            [picture(5, 40, 90)] * (kind != "glm4v"),
            videos=[clip(0, 4, 96, 64, interval=1.3)],
        ),
        sample("Two videos.", videos=[clip(1, frames, 150, 90), clip(2, frames, interval=2.0)]),
    ]
    policy, oracle = make_policy(tiny(kind), freeze_vision=False), Oracle(tiny(kind))
    rollouts = random_answers(prepare(policy, samples), [[5, 1], [3], [2, 7], [4], [3, 2], [6]])
    weights = torch.randn(rollouts.completion_ids.shape, generator=torch.Generator().manual_seed(0))
    found = policy.score(rollouts).logp
    (found * weights).sum().backward()
    for row, (group, length) in enumerate(zip(rollouts.group.tolist(), rollouts.lengths.tolist(), strict=True)):
        inputs = oracle.inputs(samples[group])
        assert rollouts.prompts[group].ids.tolist() == inputs["input_ids"][0].tolist()
        expected = own_log_probs(oracle, inputs, rollouts.completion_ids[row, :length], policy.vocabulary.banned_ids)
        (expected * weights[row, :length]).sum().backward()
        torch.testing.assert_close(found[row, :length], expected, atol=1e-4, rtol=0)
    ours, theirs = (
        {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        for model in (policy.model, oracle.model)
    )
    assert ours.keys() == theirs.keys()
    for part in {".".join(name.split(".")[:2]) for name in theirs}:  # or the language model's could drown the rest
        gradients = (flat(each[name] for name in theirs if name.startswith(part)) for each in (ours, theirs))
        assert relative_error(*gradients) < 1e-4, part


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_path_agrees_on_altered_media_and_an_odd_number_of_frames(tiny, kind):
    fast, plain = (make_policy(tiny(kind), share_prefix=share) for share in (None, False))
    samples = [sample("?", [picture(0, 150, 40)], videos=[clip(0, 3)]), sample("?", videos=[clip(1, 1)])]
    rollouts = BlackenedPatches(side=8).apply(random_answers(prepare(fast, samples), [[4, 2], [3]]))
    torch.testing.assert_close(fast.measure(rollouts).logp, plain.measure(rollouts).logp, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", VIDEO_FAMILIES)
def test_a_family_says_whether_its_text_holds_the_frames_times(tiny, kind):
    adapter = adapter_of(tiny(kind))
    early, late = (prompt_of(adapter, videos=[replace(clip(0, 2), times=[at, at + 1])]) for at in (0, 30))
    assert adapter.writes_times == (early.ids.tolist() != late.ids.tolist())


def test_glm_is_told_whole_seconds_after_each_pair_of_frames(tiny):
    adapter = adapter_of(tiny("glm4v"))
    text = adapter.tokenizer.decode(prompt_of(adapter, videos=[replace(clip(0, 3), times=[10.6, 11, 75])]).ids)
    assert "<|end_of_image|>10<|begin_of_image|>" in text
    assert "<|end_of_image|>75<|end_of_video|>" in text


@pytest.mark.parametrize(
    ("kind", "size"),
    [("qwen2_vl", (84, 168)), ("glm4v", (84, 168)), ("qwen3_vl_moe", (96, 192)), ("internvl", (32, 32))],
)
def test_frames_keep_to_the_pixel_budget(tiny, kind, size):
    (medium,) = prompt_of(adapter_of(tiny(kind)), videos=[replace(clip(0, 4, 640, 320), max_pixels=19_000)]).media
    assert medium.pixels.shape[2:] == size


@pytest.mark.parametrize("kind", ["internvl", "llava_onevision"])
def test_a_budget_below_one_tile_is_rejected(tiny, kind):
    with pytest.raises(RecordError, match=r"reads frames at \d+ x \d+"):
        prompt_of(adapter_of(tiny(kind)), videos=[replace(clip(0), max_pixels=500)])


@pytest.mark.parametrize(
    ("settings", "tiles", "tokens"),
    [
        ({}, 5, 20),
        ({"max_patches": 1}, 1, 4),
        ({"crop_to_patches": False}, 1, 4),
        ({"size": {"height": 16, "width": 16}}, 5, 5),
    ],
)
def test_internvls_settings_limit_an_images_tokens(tiny, settings, tiles, tokens):
    policy = make_policy(tiny("internvl"), settings)
    prompt = prompt_of(policy.adapter, [picture(0, 200, 200)])
    assert (len(prompt.media[0].pixels), int(prompt.vision_mask.sum())) == (tiles, tokens)
    assert len(policy.vision_encoder([prompt])) == tokens


def limited(adapter, images, most):
    record = replace(sample("?", images), image_options={0: {"max_pixels": most}})
    return adapter.prepare(record, images).media


@pytest.mark.parametrize(
    ("kind", "tiles"), [("internvl", [1, 3, 4, 4]), ("smolvlm", [1, 1, 1, 3]), ("llava_onevision", [2, 3, 4, 7])]
)
def test_a_records_own_limit_bounds_an_images_tiles(tiny, kind, tiles):
    adapter, image = adapter_of(tiny(kind)), picture(0, 300, 115)
    found = [limited(adapter, [image], count * adapter.tile**2)[0] for count in (1, 3, 4, 1000)]
    assert [len(medium.pixels) for medium in found] == tiles
    assert found[-1].digests == prompt_of(adapter, [image]).media[0].digests


@pytest.mark.parametrize("kind", ["qwen3_vl", "glm4v"])
def test_the_processors_least_size_gives_way_to_a_records_own_limit(tiny, kind):
    adapter = load_adapter(tiny(kind), {"size": {"shortest_edge": 65536, "longest_edge": 10**6}})
    images = [picture(0, 300, 200), picture(1, 100, 90)]
    first, second = limited(adapter, images, 20_000)
    assert 10_000 < first.pixels[0, 0].numel() <= 20_000
    assert second.digests == prompt_of(adapter, images).media[1].digests


def test_internvl_reads_frames_as_it_reads_tiles_whatever_its_video_processor_says(tiny, tmp_path):
    policy, processor = make_policy(tiny("internvl")), AutoProcessor.from_pretrained(tiny("internvl"))
    processor.video_processor = type(processor.video_processor)(image_mean=[0.1] * 3)  # of 384 pixels
    for part in (processor, policy.model):
        part.save_pretrained(tmp_path)
    (expected,), (found,) = (
        prompt_of(each, videos=[clip(0)]).media for each in (policy.adapter, load_adapter(tmp_path))
    )
    assert found.digests == expected.digests


@pytest.mark.parametrize("kind", ["internvl", "llava_onevision"])
def test_videos_of_unequal_length_share_a_prompt(tiny, kind):
    policy, videos = make_policy(tiny(kind)), [clip(0, 2), clip(1, 5)]
    both = prompt_of(policy.adapter, videos=videos)
    apart = policy.vision_encoder([prompt_of(policy.adapter, videos=[video]) for video in videos])
    assert len(apart) == both.vision_mask.sum()
    torch.testing.assert_close(policy.vision_encoder([both]), apart)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("internvl", {"size": {"height": 24, "width": 24}}, "multiple of 16"),
        ("internvl", {"size": {"height": 32, "width": 64}}, "square tiles"),
        ("llava_onevision", {"image_grid_pinpoints": [[26, 26]]}, "image_grid_pinpoints differs"),
        ("llava_onevision", {"vision_aspect_ratio": "anyres_max_1"}, "vision_aspect_ratio differs"),
    ],
)
def test_settings_that_the_model_cannot_follow_are_refused(tiny, kind, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_adapter(tiny(kind), settings)


def test_a_template_that_drops_a_video_is_named(tiny):
    template = "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    with pytest.raises(MMRLError, match="marks 0 of its 1 images and videos"):
        prompt_of(load_adapter(tiny("llava_onevision"), {"chat_template": template}), videos=[clip(0)])
