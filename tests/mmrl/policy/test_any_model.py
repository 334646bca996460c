"""What every model gets, with an adapter or without: views, pixel limits, begun replies and literal tags."""

from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from mmrl.modules import PAPO, PEPO, PGPO, VPPO, VideoKTR
from mmrl.policy.adapters import ADAPTERS, Adapter
from mmrl.policy.adapters.limits import limited_image
from mmrl.policy.loading import load_adapter
from mmrl.signals import BlackenedPatches, HiddenVision, ShuffledFrames
from mmrl.signals.rubric import WithoutRubric
from mmrl.utils.errors import ConfigError, RecordError
from tests.helpers import clip, fit, make_module, make_policy, picture, prepare, random_answers, sample


@pytest.fixture
def unknown(tiny, monkeypatch):
    """Gives the folder of a model for which mmrl then has no adapter."""

    def folder(kind):
        monkeypatch.delitem(ADAPTERS, kind, raising=False)
        return tiny(kind)

    return folder


def logp_of(policy, prompt):
    return policy.measure(random_answers([prompt], [[4]])).logp


@pytest.mark.parametrize("kind", ["llava", "qwen3_5", "internvl", "gemma3"])
def test_a_view_equals_a_record_whose_media_were_altered(unknown, kind):
    policy, has_video = make_policy(unknown(kind)), kind not in ("llava", "gemma3")
    assert type(policy.adapter) is Adapter
    record = sample("What? Be brief.", [picture(0, 84, 56), picture(1)], videos=[clip(0)] * has_video)
    (prompt,) = prepare(policy, [record])
    before = logp_of(policy, prompt)
    for view in [BlackenedPatches(), ShuffledFrames()][: 1 + has_video]:
        altered = view.prompt_of(prompt, 0)
        frames = [medium.pixels.permute(0, 2, 3, 1).numpy() for medium in altered.media]
        videos = [replace(clip(0), frames=each) for each in frames[:has_video]]
        images = [Image.fromarray(each[0]) for each in frames[has_video:]]
        expected = logp_of(policy, policy.adapter.prepare(record, images, videos))
        torch.testing.assert_close(logp_of(policy, altered), expected)
        assert (expected - before).abs().max() > 1e-3
    cut = WithoutRubric("rubric", policy.adapter.tokenizer)
    shorter = cut.prompt_of(replace(prompt, sample=replace(record, columns={"rubric": " Be brief."})), 0)
    (expected,) = prepare(policy, [sample("What?", record.images, videos=record.videos)])
    torch.testing.assert_close(logp_of(policy, shorter), logp_of(policy, expected))
    assert torch.equal(logp_of(policy, prompt), before)


@torch.no_grad()
def test_hiding_equals_masking_attention(tiny):
    policy = make_policy(tiny("llava"))
    rollouts = random_answers(prepare(policy, [sample("What?", [picture(0), picture(1)])]), [[4]])
    (prompt,), answer = rollouts.prompts, rollouts.completion_ids[0]
    inputs = policy.adapter.model_inputs(prompt, answer)
    inputs["attention_mask"][0, : len(prompt)] = ~prompt.vision_mask
    logits = policy.model.eval()(**inputs).logits[0, -5:-1].index_fill(1, policy.vocabulary.banned_ids, -torch.inf)
    expected = logits.log_softmax(dim=1).gather(1, answer[:, None]).T
    torch.testing.assert_close(policy.measure(HiddenVision().apply(rollouts)).logp, expected, atol=1e-4, rtol=0)


def test_black_squares_have_their_size_in_what_the_model_sees(tiny):
    adapter = load_adapter(tiny("llava"))
    prompt = adapter.prepare(sample("?", [None]), [Image.new("RGB", (640, 640), "white")])
    seen = adapter.model_inputs(BlackenedPatches(side=8).prompt_of(prompt, 0), prompt.ids[:0])["pixel_values"]
    centres = seen[0, 0, 4::8, 4::8]
    assert len(centres.round(decimals=1).unique()) == 2
    torch.testing.assert_close(seen[0, 0, 2::8, 5::8], centres)


@pytest.mark.parametrize("cls", [PEPO, VPPO, PGPO, PAPO, VideoKTR])
def test_every_perception_method_trains_without_an_adapter(unknown, cls):
    records = [sample("What?", [picture(0)], videos=[clip(0)])]
    module = make_module(cls, unknown("qwen2_vl"), max_new_tokens=3)
    recorder = fit(module, 2, DataLoader(records, collate_fn=list))
    assert module.policy.path_name == "plain"
    assert recorder.gradients[1].norm() > 0
    assert recorder.metrics[1]["train/sampler_gap"] < 1e-4


@pytest.mark.parametrize("has_adapter", [True, False])
def test_a_records_pixel_limits_set_its_vision_tokens(tiny, unknown, has_adapter):
    adapter = load_adapter((tiny if has_adapter else unknown)("qwen2_vl"))

    def tokens(side, **options):
        record = replace(sample("?", [None]), image_options={0: options})
        return int(adapter.prepare(record, [picture(0, side, side)]).vision_mask.sum())

    assert [tokens(84), tokens(84, max_pixels=8 * 28**2), tokens(28, min_pixels=5 * 28**2)] == [9, 4, 9]
    assert tokens(84, resized_height=28, resized_width=56) == 2
    video = replace(clip(0, 2, 84, 84), max_pixels=4 * 28**2)
    assert adapter.prepare(sample("?", videos=[video]), [], [video]).vision_mask.sum() == 4
    for options, message in [({"max_pixel": 9}, "unknown key"), ({"min_pixels": 9, "max_pixels": 8}, "below min_")]:
        with pytest.raises(RecordError, match=message):
            tokens(84, **options)


@pytest.mark.parametrize("size", [(1000, 30), (30, 1000), (43, 43), (640, 480)])
@pytest.mark.parametrize("cell", [1, 28])
def test_max_pixels_holds_after_the_processor_has_rounded(size, cell):
    width, height = limited_image(Image.new("RGB", size), {"max_pixels": 2000}, cell).size
    assert 500 < max(1, round(width / cell)) * max(1, round(height / cell)) * cell**2 <= 2000


@pytest.mark.parametrize("kind", ["qwen2_vl", "llama"])
def test_a_begun_reply_is_continued(tiny, kind):
    record = sample("Why?")
    record.messages.append({"role": "assistant", "content": [{"type": "text", "text": "Since"}]})
    assert load_adapter(tiny(kind)).prepare(record, []).text.endswith("Why?<|end|><|im_start|>assistant: Since")


@pytest.mark.parametrize("kind", ["smolvlm", "internvl", "llava"])
def test_a_literal_tag_is_no_medium(tiny, kind):
    adapter = load_adapter(tiny(kind))
    plain, tagged = (adapter.prepare(sample(text, [None]), [picture(0)]) for text in ("?", "<video> or <image>?"))
    assert tagged.vision_mask.sum() == plain.vision_mask.sum()
    assert "<video> or <image>?" in adapter.tokenizer.decode(tagged.ids).replace("\u200b", "")


def test_a_cut_clip_says_where_it_starts(tiny):
    cut = replace(clip(0, 2), times=[10.0, 12.0], is_cut=True)
    text = load_adapter(tiny("qwen2_vl")).prepare(sample("?", videos=[cut]), [], [cut]).text
    assert "from 10.0 to 12.0 seconds.\n<|vision_start|>" in text


def test_a_text_only_model_rejects_media_and_the_methods_that_need_them(tiny):
    with pytest.raises(RecordError, match=r"'What\?'.* has an image, and llama models read text alone"):
        load_adapter(tiny("llama")).prepare(sample("What?", [None]), [picture(0)])
    module = make_module(VPPO, tiny("llama"))
    with pytest.raises(ConfigError, match="llama models read text alone"):
        fit(module)
    assert not hasattr(module, "policy")
