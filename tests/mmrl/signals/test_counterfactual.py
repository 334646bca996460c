from dataclasses import replace
from functools import cache

import pytest
import torch

from mmrl.policy import vocabulary
from mmrl.records.rollouts import Sampling
from mmrl.signals import BlackenedPatches, HiddenVision, Models, ShuffledFrames, ViewKL, ViewLogp
from mmrl.signals.builtin import measure, resolve
from mmrl.utils.errors import ConfigError
from tests.helpers import clip, make_policy, picture, prepare, random_answers, sample, video_samples

LENGTHS = [[5, 1, 9], [3, 7], [2, 4], [6]]
VIEWS = [HiddenVision(), BlackenedPatches(), BlackenedPatches(per_answer=True), ShuffledFrames()]


_loaded = cache(make_policy)


def policy_of(model, **options):
    """Loaded once, and with no vision features left from another test."""
    policy = _loaded(model, **options)
    policy.forget_features(everything=True)
    return policy


def signals_of(policy, needs, samples=None, seed=0):
    prompts = prepare(policy, samples or video_samples())
    rollouts = random_answers(prompts, LENGTHS[: len(prompts)], sampling=Sampling(temperature=0.8, seed=seed))
    measure(resolve(needs).values(), rollouts, Models(policy))
    return rollouts


@torch.no_grad()
def distributions(plain, prompt, answer, hidden=False):
    """From the model's own forward on the whole sequence, with vision tokens masked if they are to be hidden."""
    inputs = plain.adapter.model_inputs(prompt, answer)
    inputs["attention_mask"][0, : len(prompt)] = ~(prompt.vision_mask & hidden)
    logits = plain.model.eval()(**inputs, use_cache=False).logits[0, -len(answer) - 1 : -1] / 0.8
    return torch.distributions.Categorical(logits=logits.index_fill(1, plain.vocabulary.banned_ids, -torch.inf))


def test_hiding_equals_masking_attention_and_the_kl_is_exact(family, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_TOKENS", 4)
    rollouts = signals_of(policy_of(family), ["logp_hidden", "kl_hidden"])
    plain = policy_of(family, share_prefix=False)
    for row, (index, length) in enumerate(zip(rollouts.group, rollouts.lengths, strict=True)):
        prompt, answer = rollouts.prompts[index], rollouts.completion_ids[row, :length]
        seen, hidden = (distributions(plain, prompt, answer, hidden) for hidden in (False, True))
        found = [rollouts.signals[name][row, :length] for name in ("logp_hidden", "kl_hidden")]
        expected = [hidden.log_prob(answer), torch.distributions.kl_divergence(seen, hidden)]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert found[1].any() == bool(prompt.media)


@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_a_view_does_not_depend_on_the_path_or_the_batch(family, view):
    needs = [ViewLogp(view), ViewKL(view)]
    whole = signals_of(policy_of(family), needs)
    assert (whole.signals[needs[0].name] != whole.signals["logp"])[0, :5].all()
    assert torch.equal(whole.signals[needs[0].name][3:5], whole.signals["logp"][3:5])  # text alone
    for options in ({"micro_batch_tokens": 1}, {"share_prefix": False}):
        found = signals_of(policy_of(family, **options), needs).signals
        torch.testing.assert_close(found, whole.signals, atol=1e-4, rtol=0)
    alone = signals_of(policy_of(family), needs, video_samples()[:1]).signals
    torch.testing.assert_close(alone, whole.select([0, 1, 2]).signals, atol=1e-4, rtol=0)


def test_blackening_is_seeded_in_whole_squares_and_leaves_the_original(tiny):
    (prompt,) = prepare(policy_of(tiny()), [sample("?", [picture(0, 112, 84).point(lambda value: value // 2 + 9)])])
    before, view = prompt.media[0].pixels.clone(), BlackenedPatches(0.6)
    drawn = [view.prompt_of(prompt, seed).media[0].pixels for seed in range(40)]
    black = (torch.cat(drawn) == 0).view(40, 3, 6, 14, 8, 14).float().mean(dim=(1, 3, 5))
    assert set(black.unique().tolist()) == {0, 1}
    assert black.mean() == pytest.approx(0.6, abs=0.04)
    assert torch.equal(drawn[0], before * (drawn[0] > 0))
    assert torch.equal(view.prompt_of(prompt, 0).media[0].pixels, drawn[0])
    assert torch.equal(prompt.media[0].pixels, before)


@pytest.mark.parametrize(("per_answer", "patterns"), [(False, 1), (True, 3)])
def test_one_pattern_for_a_prompt_or_for_each_completion(tiny, per_answer, patterns):
    rollouts = random_answers(prepare(policy_of(tiny()), video_samples()[:1]), LENGTHS[:1])
    assert (
        len({p.media[0].digests for p in BlackenedPatches(per_answer=per_answer).apply(rollouts).prompts}) == patterns
    )


def test_shuffling_moves_single_frames_before_they_are_paired(tiny):
    (prompt,) = prepare(policy_of(tiny()), [sample("?", videos=[clip(0, 3)])])
    (original,) = prompt.media
    orders = set()
    for seed in range(60):
        (medium,) = ShuffledFrames().prompt_of(prompt, seed).media
        order = tuple(map(original.digests.index, medium.digests))
        assert torch.equal(medium.pixels, original.pixels[list(order)])
        orders.add(order)
    assert orders == {(0, 2, 1, 1), (1, 0, 2, 2), (1, 2, 0, 0), (2, 0, 1, 1), (2, 1, 0, 0)}


def test_a_clip_of_identical_frames_has_no_temporal_dependence(family):
    still = replace(clip(0), frames=clip(0).frames[[0] * 4])
    signals = signals_of(policy_of(family), ["logp_shuffled", "kl_shuffled"], [sample("?", videos=[still])]).signals
    assert torch.equal(signals["logp_shuffled"], signals["logp"])
    assert not signals["kl_shuffled"].any()


@pytest.mark.parametrize(("need", "runs"), [("logp_hidden", 0), ("logp_shuffled", 0), ("logp_blackened", 4)])
def test_the_towers_output_is_reused_where_the_view_allows_and_altered_frames_are_not_kept(tiny, need, runs):
    policy, seen = make_policy(tiny("smolvlm")), []
    policy.model.model.connector.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    signals_of(policy, [need], video_samples()[:1])
    assert sum(seen) == 4 + runs
    assert len(policy.vision_encoder.this_step) == len(policy.vision_encoder.stored) == 4


def test_two_settings_of_one_signal_are_rejected_and_a_name_takes_the_one_given():
    strong = ViewLogp(BlackenedPatches(0.9))
    assert resolve(["logp_blackened", strong])["logp_blackened"] is strong
    with pytest.raises(ConfigError, match="'logp_blackened' with different settings"):
        resolve([strong, ViewLogp(BlackenedPatches(0.5))])
