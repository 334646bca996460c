from dataclasses import replace

import pytest
import torch

from mmrl.policy.policy import SIMILARITY
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler
from tests.helpers import make_policy, mixed_samples, prepare
from tests.mmrl.policy.oracle import Oracle
from tests.tiny import FAMILIES, OTHER_MODELS

SAMPLING = Sampling(group_size=3, temperature=0.8, max_new_tokens=12, seed=1)


def favour(policy, ids, boost):
    def add(module, inputs, logits):
        return logits.index_add(-1, ids, logits.new_full((*logits.shape[:-1], len(ids)), boost))

    policy.model.get_output_embeddings().register_forward_hook(add)


def ending_early(model_name, **options):
    """A policy for which one token in six or so is an EOS token, so that completions end at many lengths."""
    policy = make_policy(model_name, **options)
    policy.vocabulary.eos_ids = torch.arange(0, 256, 6)
    return policy


@pytest.mark.parametrize("signals", [(), (SIMILARITY,)])
@pytest.mark.parametrize(
    ("kind", "share"), [(k, s) for k in FAMILIES for s in (True, False)] + [(k, None) for k in OTHER_MODELS]
)
def test_what_it_reports_equals_the_models_own_forward(tiny, kind, share, signals):
    policy = ending_early(tiny(kind), share_prefix=share, micro_batch_tokens=120)
    rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()), SAMPLING, signals)
    assert len(set(rollouts.lengths.tolist())) > 3
    assert set(rollouts.signals) == {"logp", "entropy", *signals}
    found = {"logp": rollouts.sampler_logp, **rollouts.signals}
    Oracle(tiny(kind)).assert_matches(rollouts, found, policy.vocabulary.banned_ids)


def test_a_completion_stops_at_its_first_eos_token_and_keeps_it(family):
    policy = ending_early(family)
    rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()), replace(SAMPLING, max_new_tokens=5))
    assert set(rollouts.truncated.tolist()) == {True, False}
    for ids, length, truncated in zip(rollouts.completion_ids, rollouts.lengths, rollouts.truncated, strict=True):
        ends = torch.isin(ids[:length], policy.vocabulary.eos_ids).tolist()
        assert ends == [False] * (length - 1) + [not truncated]
        assert length == 5 or not truncated


def test_every_eos_token_of_the_checkpoint_counts(tiny):
    policy = make_policy(tiny())
    assert policy.adapter.tokenizer.convert_ids_to_tokens(policy.vocabulary.eos_ids) == ["<|end|>", "<|pad|>"]


def test_each_prompt_is_run_once_and_finished_completions_are_dropped(family):
    policy = ending_early(family)
    prompts, seen = prepare(policy, mixed_samples()), []
    policy.model.get_decoder().layers[0].register_forward_hook(lambda _, __, output: seen.append(output.shape[:2]))
    lengths = NativeSampler()(policy, prompts, SAMPLING).lengths
    steps = [(int((lengths > step).sum()), 1) for step in range(1, int(lengths.max()))]
    assert seen == [(1, sum(map(len, prompts))), *steps]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_control_tokens_and_ids_beyond_the_tokenizer_are_never_sampled(family, temperature):
    policy = make_policy(family)
    tokenizer = policy.adapter.tokenizer
    media = [
        i
        for token, i in tokenizer.get_added_vocab().items()
        if token not in ("<|end|>", "<|pad|>", "<|im_start|>", "<end_of_utterance>")
    ]
    forbidden = torch.tensor([*media, *range(len(tokenizer), len(tokenizer) + 7)])
    favour(policy, forbidden, 50)
    rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()), replace(SAMPLING, temperature=temperature))
    assert not torch.isin(rollouts.completion_ids, forbidden).any()
    torch.testing.assert_close(policy.measure(rollouts).logp, rollouts.sampler_logp, atol=1e-4, rtol=0)


def test_min_new_tokens_holds_in_sampling_and_in_scoring(tiny):
    policy = make_policy(tiny())
    favour(policy, policy.vocabulary.eos_ids, 50)
    rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()), replace(SAMPLING, min_new_tokens=4))
    assert set(rollouts.lengths.tolist()) == {5}
    torch.testing.assert_close(policy.measure(rollouts).logp, rollouts.sampler_logp, atol=1e-4, rtol=0)


def test_completions_depend_on_the_seed_and_record_but_not_on_the_batch(family):
    policy = ending_early(family)
    prompts = prepare(policy, mixed_samples())
    together = NativeSampler()(policy, prompts, SAMPLING).texts
    assert len(set(together)) > 8
    assert NativeSampler(max_answers=1)(policy, prompts, SAMPLING).texts == together
    assert NativeSampler()(policy, prompts[2:3], SAMPLING).texts == together[6:9]
    assert NativeSampler()(policy, prompts, replace(SAMPLING, seed=2)).texts != together


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.0, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0, 0.15 / 0.9, 0.25 / 0.9]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_sampled_in_proportion(options, expected):
    logp = torch.tensor([0.1, 0.5, 0.0, 0.15, 0.25]).log().expand(1000, -1)
    tokens = NativeSampler(**options)._choose(logp, torch.arange(1000) / 1000)
    assert (tokens.bincount(minlength=5) / 1000).tolist() == pytest.approx(expected, abs=0.002)
    assert 2 not in tokens
