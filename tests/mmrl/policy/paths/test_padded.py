"""The padded path, and how a model comes to take it."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from mmrl.policy.activations import traces
from mmrl.policy.loading import load_adapter
from mmrl.policy.paths.choice import choose_path
from mmrl.policy.policy import SIMILARITY
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler
from mmrl.signals import HiddenVision
from mmrl.utils.errors import ConfigError
from tests.helpers import flat, make_policy, mixed_samples, picture, prepare, random_answers, relative_error, sample
from tests.mmrl.policy.oracle import Oracle

LENGTHS = [[5, 1, 9], [3, 7], [1, 1], [4, 2, 6]]
each_kind = pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
policy_of = cache(make_policy)


@each_kind
@pytest.mark.parametrize("share_prefix", [None, False])
def test_sampling_equals_the_models_own_forward_as_rows_finish(tiny, kind, share_prefix):
    policy = make_policy(tiny(kind), share_prefix=share_prefix)
    policy.vocabulary.eos_ids = torch.arange(0, 256, 6)
    sampling = Sampling(group_size=3, temperature=0.8, max_new_tokens=12, seed=1)
    rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()[:3]), sampling, [SIMILARITY])
    assert len(set(rollouts.lengths.tolist())) > 3
    found = {"logp": rollouts.sampler_logp, **rollouts.signals}
    Oracle(tiny(kind)).assert_matches(rollouts, found, policy.vocabulary.banned_ids)


@each_kind
def test_hidden_vision_tokens_and_traces_equal_the_plain_paths(tiny, kind):
    padded, plain = policy_of(tiny(kind)), policy_of(tiny(kind), share_prefix=False)
    rollouts = random_answers(prepare(padded, mixed_samples()), LENGTHS).select([0, 3, 7, 1, 5])
    hidden = HiddenVision().apply(rollouts)
    torch.testing.assert_close(padded.measure(hidden).logp, plain.measure(hidden).logp, atol=1e-4, rtol=0)
    found, expected = ({t.row: t.hidden for t in traces(policy, rollouts, range(5))} for policy in (padded, plain))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@each_kind
def test_gradient_checkpointing_changes_nothing(tiny, kind):
    gradients = []
    for checkpointing in (False, True):
        policy = make_policy(tiny(kind), gradient_checkpointing=checkpointing)
        policy.score(random_answers(prepare(policy, mixed_samples()[:2]), LENGTHS[:2])).logp.sum().backward()
        gradients.append(flat(weight.grad for weight in policy.parameters() if weight.requires_grad))
    assert relative_error(*gradients) < 1e-5


def test_each_image_is_encoded_once_and_a_micro_batch_counts_its_padding(tiny):
    policy, encoded, shapes = make_policy(tiny("gemma3"), micro_batch_tokens=200), [], []
    policy.model.model.multi_modal_projector.register_forward_hook(lambda _, __, output: encoded.append(len(output)))
    policy.model.get_decoder().layers[0].register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    prompts = prepare(policy, mixed_samples())
    rollouts = NativeSampler()(policy, prompts, Sampling(group_size=4, max_new_tokens=3, min_new_tokens=3))
    assert shapes == [(4, max(map(len, prompts))), (16, 1), (16, 1)]
    shapes.clear()
    policy.measure(rollouts)
    assert sum(encoded) == 3
    assert sum(rows for rows, _ in shapes) == 16
    assert 1 < len(shapes) < 8
    assert max(rows * width for rows, width in shapes) <= 200


def test_gemmas_crops_reach_the_model(tiny):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    padded, plain = (make_policy(tiny("gemma3"), crops, share_prefix=share) for share in (None, False))
    rollouts = random_answers(prepare(padded, [sample("?", [picture(0, 96, 32)])]), [[3]])
    assert rollouts.prompts[0].vision_mask.sum() == 4 * 4
    torch.testing.assert_close(padded.measure(rollouts).logp, plain.measure(rollouts).logp, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "settings", "path", "reason"),
    [
        ("qwen2_vl", {}, "packed", "every layer of this qwen2_vl model has full attention"),
        ("qwen2_vl", {"layer_types": ["full_attention", "sliding_attention"]}, "padded", "sliding_attention layers"),
        ("smolvlm", {"sliding_window": 8}, "padded", "sliding_attention layers"),
        ("qwen3_5", {}, "padded", "linear_attention layers"),
        ("gemma3", {"layer_types": ["full_attention"]}, "padded", "attend in both directions"),
        ("llava", {}, "plain", "no adapter for llava"),
        ("llama", {"final_logit_softcapping": 30.0}, "plain", "no adapter for llama"),
    ],
)
def test_the_config_decides_the_path(tiny, kind, settings, path, reason):
    adapter = load_adapter(tiny(kind))
    vars(adapter.config.get_text_config()).update(settings)
    found, why = choose_path(adapter, None)
    assert found == path
    assert reason in why
    if path != "packed":
        with pytest.raises(ConfigError, match=f"{reason}.* to take the {path} path"):
            choose_path(adapter, True)


def test_the_path_is_logged_once(tiny, monkeypatch):
    lines = []
    monkeypatch.setattr("mmrl.policy.speedups.kernels.rank_zero_info", lines.append)
    policy = make_policy(tiny("gemma3"))
    rollouts = random_answers(prepare(policy, mixed_samples()[:1]), [[2]])
    policy.measure(rollouts), policy.measure(replace(rollouts))
    assert lines == ["Path: padded, since this gemma3 model has sliding_attention layers."]
