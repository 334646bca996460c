"""Episodes through the samplers and the three paths, against the model's own forward on the whole transcript."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from lightning.pytorch import Callback
from torch.nn.functional import normalize
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmrl import GRPO, PEPO, PGPO, SFT, TGRPO, VPPO, Distill, MMRLError, Teacher, VideoKTR
from mmrl.credit import AnchorCredit, THRCredit, ToolUseCredit
from mmrl.environments import CropImage
from mmrl.policy.paths.packed import SharedPrefixPath
from mmrl.records.sample import Response
from mmrl.samplers import NativeSampler
from mmrl.samplers.vllm.shared import VLLMSampler
from mmrl.signals import BlackenedPatches, HiddenVision, ShuffledFrames
from mmrl.signals.observation import HiddenObservations
from tests.helpers import Checksum, clip, fit, flat, make_policy, mixed_samples, picture, relative_error, sample
from tests.mmrl.environments.players import Scripted, Slides, call, play, save_caller
from tests.mmrl.samplers.vllm.stand_in import StandIn
from tests.mmrl.teachers.models import build, data, save_teacher
from tests.tiny import ALL_FAMILIES, FAMILIES


@pytest.fixture(scope="module")
def caller(tiny, tmp_path_factory):
    return cache(lambda kind="qwen2_5_vl": save_caller(tiny(kind), tmp_path_factory.mktemp(kind)))


def slides(model, cls=GRPO, steps=1, clips=False, least=0, samples=None, **options):
    module = build(model, cls, environment_factory=Slides(clips, least), **{"max_new_tokens": 30} | options)
    return module, fit(module, steps, data(samples))


def own_forward(folder, rollouts, row, banned, **processor_kwargs):
    """transformers' processor expands the media, and the model numbers the positions. The sampled ids are put in."""
    processor = AutoProcessor.from_pretrained(folder, **processor_kwargs)
    model, prompt = AutoModelForImageTextToText.from_pretrained(folder), rollouts.prompts[rollouts.group[row]]
    messages, images, turns = list(prompt.sample.messages), list(prompt.sample.images), rollouts.turn[row]
    for insert in rollouts.inserts[row]:
        messages += [{"role": "assistant", "content": [{"type": "text", "text": "~"}]}, *insert.context.sample.messages]
        images += insert.context.sample.images
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    options = {"add_special_tokens": not text.startswith(processor.tokenizer.bos_token or "\0"), "return_tensors": "pt"}
    inputs = dict(processor(text=[text], images=[images] if images else None, **options))
    marks = (inputs["input_ids"][0] == processor.tokenizer.convert_tokens_to_ids("~")).nonzero()[:, 0].tolist()
    # The template has a space before each mark, which the model would have sampled, and an end token after it.
    cuts = zip([0, *(mark + 2 for mark in marks)], [*(mark - 1 for mark in marks), None], strict=True)
    own = [rollouts.completion_ids[row][(turns == n) & rollouts.completion_mask[row]] for n in range(len(marks) + 1)]
    pieces = list(zip((slice(*cut) for cut in cuts), own, strict=True))
    inputs["sampled"] = torch.zeros_like(inputs["input_ids"])
    for name in {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids", "sampled"} & inputs.keys():
        fill = name in ("attention_mask", "sampled")
        parts = [
            [inputs[name][0, cut], ids if name == "input_ids" else torch.full_like(ids, fill)] for cut, ids in pieces
        ]
        inputs[name] = torch.cat([each for pair in parts for each in pair])[None]
    places = inputs.pop("sampled")[0].nonzero()[:, 0]
    output = model(**inputs, output_hidden_states=True)
    logits = output.logits[0, places - 1].detach()
    logp = logits.index_fill(1, banned[banned < logits.shape[1]], -1e9).log_softmax(dim=1)
    hidden = normalize(torch.cat(output.hidden_states).detach(), dim=2)
    seen = (inputs["input_ids"][0] == model.config.image_token_id) & (torch.arange(hidden.shape[1]) < places[:, None])
    similarity = ((hidden[:, places] @ hidden.mT).mean(dim=0) * seen).sum(dim=1) / seen.sum(dim=1).clamp(min=1)
    return logp.gather(1, torch.cat(own)[:, None])[:, 0], similarity


@pytest.mark.parametrize(
    ("kind", "share_prefix"), [*((k, None) for k in ALL_FAMILIES), *((k, False) for k in FAMILIES)]
)
def test_after_images_of_two_shapes_all_log_probs_and_the_similarity_are_the_models_own(caller, kind, share_prefix):
    samples = [sample("What is this?", [picture(0, 84, 56)]), sample("No picture here, and a longer text.")]
    options = {"share_prefix": share_prefix, "kl_coef": 0, "max_turns": 4, "max_new_tokens": 60}
    module, seen = slides(caller(kind), PEPO, least=2, samples=samples, **options)
    rollouts = seen.rollouts[0]
    assert len({insert.context.sample.images[0].size for insert in rollouts.inserts[0][:2]}) == 2
    assert len(set(rollouts.lengths.tolist())) > 1
    if kind == "llava_onevision":  # its processor would not tile an image among others, as it did each by itself
        plain = make_policy(caller(kind), share_prefix=False).measure(rollouts).logp
        torch.testing.assert_close([rollouts.sampler_logp, rollouts.old_logp], [plain] * 2, atol=2e-4, rtol=0)
    for row in (0, 3) * (kind != "llava_onevision"):
        logp, similarity = own_forward(caller(kind), rollouts, row, module.policy.vocabulary.banned_ids)
        found = [rollouts.sampler_logp, rollouts.old_logp, rollouts.signals["visual_similarity"]]
        torch.testing.assert_close(
            [each[row, : len(logp)] for each in found], [logp, logp, similarity], atol=2e-4, rtol=0
        )


def test_with_no_call_the_ids_and_the_gradient_are_those_of_a_single_turn(terse):
    samples = [
        replace(
            each, messages=[{"role": "system", "content": [{"type": "text", "text": "crop_image"}]}, *each.messages]
        )
        for each in mixed_samples()
    ]
    single, multi = (
        fit(build(terse, PEPO, tools=each, min_new_tokens=2), data=data(samples)) for each in (None, ["CropImage"])
    )
    assert torch.equal(single.rollouts[0].completion_ids, multi.rollouts[0].completion_ids)
    assert torch.equal(single.rollouts[0].truncated, multi.rollouts[0].truncated)
    assert relative_error(multi.gradients[0], single.gradients[0]) < 1e-5


def test_the_native_sampler_reads_each_token_once(caller, monkeypatch):
    read, run = [], SharedPrefixPath.run_layout

    def counted(path, ids, *rest):
        read.append(len(ids) * (not torch.is_grad_enabled()))
        return run(path, ids, *rest)

    monkeypatch.setattr(SharedPrefixPath, "run_layout", counted)
    rollouts = slides(caller(), sampler=NativeSampler(max_answers=4))[1].rollouts[0]
    inserts = [len(each.context) + 1 for own in rollouts.inserts for each in own]  # each with the turn's end token
    assert len(inserts) > 4
    assert sum(read) == sum(map(len, rollouts.prompts)) + sum(inserts)
    assert torch.equal(rollouts.completion_ids, slides(caller())[1].rollouts[0].completion_ids)


@pytest.mark.parametrize("cls", [VPPO, PGPO, VideoKTR])
def test_the_perception_methods_act_on_returned_media_alike_in_any_micro_batches(caller, cls):
    options = {
        "clips": True,
        "least": 1,
        "samples": [sample("Text alone.")],
        "group_size": 4,
        "dynamic_sampling": False,
    }
    whole, split = (slides(caller(), cls, micro_batch_tokens=n, **options)[1] for n in (None, 1))
    assert relative_error(split.gradients[0], whole.gradients[0]) < 1e-4
    rollouts = whole.rollouts[0]
    assert rollouts.has_media.all()
    views = [name for name in rollouts.signals if name.startswith(("logp_", "kl_"))]
    assert len(views) == 1 + (cls is VideoKTR)
    for name in views:
        change = (rollouts.signals[name] - rollouts.signals["logp"] * name.startswith("logp")).abs()
        assert change[rollouts.turn == 0].max() < 1e-4 < change[rollouts.turn == 1].max()


@pytest.mark.parametrize("view", [HiddenVision(), BlackenedPatches(), ShuffledFrames(), HiddenObservations()])
def test_a_view_of_episodes_scores_alike_on_the_packed_and_the_plain_path(caller, view):
    rollouts = slides(caller(), clips=True, learning_rate=0)[1].rollouts[0]
    packed, plain = (make_policy(caller(), share_prefix=x).measure(view.apply(rollouts)).logp for x in (None, False))
    torch.testing.assert_close(packed, plain, atol=1e-4, rtol=0)
    assert (packed - rollouts.old_logp).abs().max() > 0.01


def test_tool_dependence_hides_what_came_back_and_no_markup(tiny):
    def echo() -> str:
        """Says something."""
        return "Forty-two"

    scripts = [call("echo"), "42"], [call(bbox_2d=[0, 0, 500, 500]), "A cat"], ["No call"]
    seen = play(tiny(), *scripts, tools=[echo, "CropImage"], credit=ToolUseCredit(1, threshold=99), learning_rate=0)
    rollouts, policy = seen.rollouts[0], make_policy(tiny())
    hidden = HiddenObservations().apply(rollouts)
    text = policy.adapter.tokenizer.decode(hidden.inserts[0][0].context.ids)
    assert text == "<|im_start|>user: <tool_response>\n\n</tool_response><|end|><|im_start|>assistant:"
    assert torch.equal(hidden.inserts[0][0].context.ids, hidden.inserts[1][0].context.ids)
    torch.testing.assert_close(
        rollouts.signals["tool_dependence"], rollouts.old_logp - policy.measure(hidden).logp, atol=1e-4, rtol=0
    )
    assert seen.metrics[0]["train/used_observations"] == 0
    assert rollouts.token_advantage[:2][rollouts.turn[:2] == 0].max() <= 0


def test_t_grpos_shuffled_episodes_get_shuffled_frames(tiny):
    seen = []

    script, samples = [call("sample_frames", start_time=0, end_time=9), "1"], [sample("?", videos=[clip(0, 8)])]
    module = build(tiny(), TGRPO, sampler=Scripted(script), tools=["SampleFrames"], length_bonus=0, max_new_tokens=200)
    generate = module.generate
    module.generate = lambda *arguments: seen.append(generate(*arguments)) or seen[-1]
    fit(module, data=DataLoader(samples, collate_fn=list))
    ordered, shuffled = (each.inserts[0][0].context.media[0].digests for each in seen)
    assert ordered != shuffled
    assert sorted(ordered) == sorted(shuffled)


def test_hidden_states_serve_a_rule_and_attention_is_refused(caller):
    packed, plain = (slides(caller(), credit=THRCredit(), share_prefix=x)[1] for x in (None, False))
    rollouts = packed.rollouts[0]
    assert any(rollouts.inserts)
    assert plain.gradients[0].isfinite().all()
    with pytest.raises(MMRLError, match="AnchorCredit reads attention, which mmrl cannot do with tools"):
        slides(caller(), credit=AnchorCredit())


def test_a_teacher_scores_episodes_with_its_own_processor(caller, tmp_path):
    large = {"size": {"shortest_edge": 112**2, "longest_edge": 140**2}}
    teacher = Teacher(save_teacher(caller(), tmp_path), processor_kwargs=large)
    module, seen = slides(caller(), Distill, least=1, teacher=teacher, micro_batch_tokens=300)
    rollouts = seen.rollouts[0]
    logp, _ = own_forward(str(tmp_path), rollouts, 1, module.policy.vocabulary.banned_ids, **large)
    torch.testing.assert_close(rollouts.signals["teacher_logp"][1, : len(logp)], logp, atol=1e-4, rtol=0)
    for options in ({}, {"share_prefix": False}):
        same = slides(caller(), Distill, teacher=Teacher(caller()), **options)[1].metrics[0]
        assert abs(same["train/loss"]) < 1e-5


def test_sft_learns_each_turn_of_a_transcript_as_rl_would_have_sampled_it(tiny):
    turns, image = [call(bbox_2d=[0, 0, 500, 1000]), "A cat"], picture(0, 168, 56)
    sampled = play(tiny(), [f" {turn}" for turn in turns], samples=[sample("What?", [image])], tools=[CropImage()])
    record = sample("What?", [image])
    record.messages += [{"role": "assistant", "content": [{"type": "text", "text": turns[0]}]}]
    record.messages += [{"role": "tool", "content": [{"type": "image"}]}]
    record = replace(record, images=[image, image.crop((0, 0, 84, 56))], responses=[Response(turns[1])])
    seen = fit(SFT(tiny(), tools=[CropImage()], max_grad_norm=None), data=data([record]))
    found, expected = seen.rollouts[0], sampled.rollouts[0].select([0])
    assert torch.equal(found.prompts[0].ids, expected.prompts[0].ids)
    assert torch.equal(found.completion_ids, expected.completion_ids)
    assert [(each.at, each.key) for each in found.inserts[0]] == [(each.at, each.key) for each in expected.inserts[0]]
    policy = make_policy(tiny(), share_prefix=False)
    (-policy.score(found).logp.mean()).backward()
    assert relative_error(seen.gradients[0], flat(w.grad for w in policy.parameters() if w.requires_grad)) < 1e-4


def test_vllm_gets_each_turn_as_the_ids_so_far_with_all_their_media(tiny):
    engine, requests = StandIn(), []
    module = build(tiny(), GRPO, sampler=VLLMSampler(), environment_factory=Slides(least=2), max_new_tokens=40)
    submit = module.sampler._submit
    module.sampler._submit = lambda request: requests.append(request) or submit(request)
    rollouts = fit(module, data=data([sample("What?", [picture(0)])]), callbacks=[engine]).rollouts[0]
    assert len(requests) == 1 + sum(map(len, rollouts.inserts)) > 3
    assert len({request.settings["seed"] for request in requests}) == len(requests)
    first, second = rollouts.inserts[0][:2]
    own = rollouts.completion_ids[0]
    ids = torch.cat(
        [rollouts.prompts[0].ids, own[: first.at], first.context.ids, own[first.at : second.at], second.context.ids]
    )
    (request,) = (each for each in requests if each.ids == ids.tolist())
    assert (len(request.items), request.settings["max_tokens"]) == (3, 40 - second.at)
    sampler = VLLMSampler(engine_kwargs={"limit_mm_per_prompt": {"image": 2}})
    with pytest.raises(MMRLError, match="limit_mm_per_prompt is 2 for images"):
        fit(build(tiny(), GRPO, sampler=sampler, tools=["CropImage"]), callbacks=[StandIn()])


@pytest.mark.parametrize("options", [{"cls": PEPO}, {"cls": GRPO, "lora": {"rank": 2}}])
def test_a_resumed_run_equals_an_unbroken_one(caller, tmp_path, options):
    def module():
        tools = {"tools": ["CropImage"], "max_new_tokens": 20, "max_turns": 3, "rewards": [Checksum()]}
        return build(caller(), **tools | options)

    class Stop(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 1

    whole, first = fit(module(), 3, data()), module()
    fit(first, 3, data(), callbacks=[Stop()])
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit(module(), 3, data(), ckpt_path=tmp_path / "last.ckpt")
    assert whole.metrics[-1]["train/tool_calls"] > 0
    torch.testing.assert_close(resumed.gradients, whole.gradients[1:], atol=0, rtol=0)
