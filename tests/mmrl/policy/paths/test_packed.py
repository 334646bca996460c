"""The shared-prefix path against the plain path, and both against transformers alone."""

import pytest
import torch
from transformers.integrations import moe

from mmrl.policy import vocabulary
from mmrl.policy.policy import ENTROPY, SIMILARITY
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler
from tests.helpers import (
    SMALL_TILES,
    SMOLVLM2,
    make_policy,
    mixed_samples,
    prepare,
    random_answers,
    sample,
)
from tests.mmrl.policy.equality import assert_paths_agree
from tests.mmrl.policy.oracle import Oracle
from tests.tiny import FAMILIES, OTHER_MODELS

LENGTHS = [[5, 1, 9], [3, 7], [1, 1], [4, 2, 6]]


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("freeze_vision", [True, False])
def test_log_probs_and_gradients_equal_the_plain_paths(family, freeze_vision, checkpointing, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_TOKENS", 16)
    shared = make_policy(family, freeze_vision=freeze_vision, gradient_checkpointing=checkpointing)
    plain = make_policy(family, freeze_vision=freeze_vision, share_prefix=False)
    rollouts = random_answers(prepare(shared, mixed_samples()), LENGTHS, sampling=Sampling(temperature=0.7))
    interleaved = rollouts.select([0, 3, 7, 1, 5, 8, 2, 4, 6, 9])
    trained = assert_paths_agree(shared, plain, interleaved)
    assert any("vis" in name for name in trained) != freeze_vision


@pytest.mark.pretrained
@pytest.mark.parametrize("trained_encoder", [False, True])
def test_the_same_holds_for_the_real_smolvlm2(trained_encoder):
    shared = make_policy(
        SMOLVLM2, SMALL_TILES, freeze_vision=not trained_encoder, gradient_checkpointing=trained_encoder
    )
    plain = make_policy(SMOLVLM2, SMALL_TILES, freeze_vision=not trained_encoder, share_prefix=False)
    assert_paths_agree(shared, plain, random_answers(prepare(shared, mixed_samples()[:3]), [[5, 1], [3], [2, 6]]))


@pytest.mark.parametrize(
    ("kind", "share"), [(k, s) for k in FAMILIES for s in (True, False)] + [(k, None) for k in OTHER_MODELS]
)
def test_log_probs_entropy_and_similarity_equal_the_models_own(tiny, kind, share):
    policy = make_policy(tiny(kind), share_prefix=share, micro_batch_tokens=150)
    rollouts = random_answers(prepare(policy, mixed_samples()), LENGTHS, sampling=Sampling(temperature=0.7))
    scores = policy.measure(rollouts, [ENTROPY, SIMILARITY])
    assert scores.signals[SIMILARITY].abs().max() > 0.01
    Oracle(tiny(kind)).assert_matches(rollouts, {"logp": scores.logp, **scores.signals}, policy.vocabulary.banned_ids)


@pytest.mark.pretrained
def test_the_real_smolvlm2_gives_its_own_ids_and_similarity():
    policy = make_policy(SMOLVLM2, SMALL_TILES)
    rollouts = random_answers(prepare(policy, mixed_samples()[2:3]), [[4, 2]])
    scores = policy.measure(rollouts, [SIMILARITY])
    oracle = Oracle(SMOLVLM2, **SMALL_TILES, image_seq_len=4)
    oracle.assert_matches(rollouts, {"logp": scores.logp, **scores.signals}, policy.vocabulary.banned_ids)


def test_ids_and_pixels_are_the_processors(family):
    policy, oracle = make_policy(family), Oracle(family)
    for prompt in prepare(policy, mixed_samples()):
        expected = oracle.inputs(prompt.sample)
        found = policy.adapter.model_inputs(prompt, prompt.ids[:0])
        assert all(medium.pixels.dtype == torch.uint8 for medium in prompt.media)
        for name in {"input_ids", "pixel_values", "image_grid_thw"} & set(expected):
            torch.testing.assert_close(found[name], expected[name])


def test_the_language_model_runs_each_prompt_once(family):
    policy = make_policy(family)
    prompts = prepare(policy, mixed_samples())
    seen = []
    policy.model.get_decoder().layers[0].register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    policy.measure(random_answers(prompts, LENGTHS))
    assert seen == [(1, sum(map(len, prompts)) + sum(length - 1 for group in LENGTHS for length in group))]


def test_only_a_chunk_of_completion_tokens_is_projected_at_once(family, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_TOKENS", 16)
    policy = make_policy(family)
    rollouts = random_answers(prepare(policy, mixed_samples()), LENGTHS)
    projected, saved = [], []
    head = policy.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: projected.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        policy.score(rollouts)
    assert projected == [16, 16, 7]
    kept = {shape[0] for shape in saved if shape[-1:] == (head.out_features,)}
    assert kept == {7, head.in_features}  # the last chunk, and the head's weight


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradient_checkpointing_runs_a_layer_again_in_the_backward_pass(family, checkpointing):
    policy = make_policy(family, gradient_checkpointing=checkpointing)
    calls = []
    policy.model.get_decoder().layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    policy.score(random_answers(prepare(policy, mixed_samples()), LENGTHS)).logp.sum().backward()
    assert len(calls) == 1 + checkpointing


def test_casting_to_bf16_keeps_the_rotary_frequencies_exact(family):
    policy = make_policy(family)
    before = policy.model.get_decoder().rotary_emb.inv_freq.clone()
    policy.to(torch.bfloat16)
    assert policy.model.dtype == torch.bfloat16
    assert torch.equal(policy.model.get_decoder().rotary_emb.inv_freq, before)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_moe"])
def test_decoding_never_copies_an_expert_for_each_token(tiny, kind, monkeypatch):
    # What transformers answers while a CUDA graph is captured, except for bf16 on Hopper and Blackwell.
    monkeypatch.setattr(moe, "get_best_experts_implementation", lambda *_: "batched_mm", raising=False)
    monkeypatch.setattr(moe, "batched_mm_experts_forward", lambda *_: pytest.fail("It copied the experts."))
    policy = make_policy(tiny(kind))
    rollouts = NativeSampler()(policy, prepare(policy, [sample("Go on.")]), Sampling(2, 1.0, 3, 3))
    assert rollouts.lengths.tolist() == [3, 3]
