import pytest
import torch

from mmrl import GRPO
from mmrl.records.rollouts import Sampling
from mmrl.samplers import VLLMSampler, VLLMServerSampler
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.samplers.vllm.base import Reply, _check_reply, sending
from mmrl.scaling.ranks import Ranks
from mmrl.utils.errors import ConfigError, MMRLError
from tests.helpers import (
    bare_prompt,
    make_module,
    make_policy,
)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VLLMSampler(engine_kwargs={"tensor_parallel_size": 2}), r"set --model\.sampler\.tensor_parallel_size"),
        (lambda: VLLMSampler(engine_kwargs={"max_num_seqs": 8}, max_answers=4), "sets max_num_seqs itself"),
        (lambda: VLLMSampler(tensor_parallel_size=0), "tensor_parallel_size must be at least 1"),
        (lambda: VLLMSampler(top_p=95), "top_p must be above 0 and at most 1"),
        (lambda: VLLMServerSampler("http://localhost:8000", top_k=-1), "top_k must be 0"),
        (lambda: VLLMSampler(engine_kwargs={"logprobs_mode": "raw_logprobs"}), "sets logprobs_mode itself"),
        (lambda: VLLMServerSampler("localhost:8000"), "must look like"),
        (lambda: VLLMServerSampler("http://localhost:port"), "must look like"),
        (lambda: VLLMServerSampler("http://me:word@localhost:8000"), "no password"),
        (lambda: VLLMServerSampler("http://localhost:8000", timeout=0), "positive number of seconds"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llava", {}, "there is none for llava models"),
        ("smolvlm", {"processor_kwargs": {"max_image_size": {"longest_edge": 16}}}, "at 32 pixels only"),
        ("qwen3_vl", {}, "Set mrope_interleaved to true"),
        ("internvl", {"processor_kwargs": {"size": {"height": 16, "width": 16}}}, "at 32 pixels only"),
        ("llava_onevision", {}, "is anyres_max_4, and vLLM can sample it only with anyres_max_9"),
        ("qwen2_5_vl", {"temperature": 2.5}, "and temperature is 2.5"),
        ("qwen2_5_vl", {"val_temperature": 0.001}, "and val_temperature is 0.001"),
    ],
)
def test_what_vllm_cannot_do_is_rejected_at_the_start(tiny, with_vllm, kind, options, message):
    with pytest.raises(ConfigError, match=message):
        VLLMSampler().check(make_module(GRPO, tiny(kind), **options))


def test_it_does_not_sample_from_weights_that_may_be_stale(with_vllm):
    with pytest.raises(MMRLError, match=r"within `sampler\.serving"):
        VLLMSampler()(None, [bare_prompt()], Sampling(1, 1.0, 4, 0))


def test_top_p_is_rejected_if_the_engine_cannot_report_what_came_before_it():
    VLLMSampler()._check_truncation({"logp_before_truncation": False})
    with pytest.raises(ConfigError, match="from after top_k and top_p"):
        VLLMSampler(top_p=0.95)._check_truncation({"logp_before_truncation": False})


SETTINGS = {"n": 2, "max_tokens": 3, "stop_token_ids": [9], "logit_bias": {8: -100}}
GOOD = ([1, 2, 3], [-1.0, -2.0, -3.0])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (Reply([0, 0, 0], [GOOD, GOOD]), r"other prompt ids than the trainer's \(3 tokens against 2\)"),
        (Reply([0, 0], [GOOD]), "finished 1 of 2"),
        (Reply([0, 0], [GOOD, ([1], [-1.0])]), "finished 1 of 2"),  # aborted
        (Reply([0, 0], [GOOD, ([], [])]), "finished 1 of 2"),
        (Reply([0, 0], [GOOD, ([9], [float("nan")])]), "NaN or infinite"),
        (Reply([0, 0], [GOOD, ([9], [-9999.0])]), "NaN or infinite"),
        (Reply([0, 0], [GOOD, ([8, 9], [-1.0, -1.0])]), "reserved media token"),
    ],
)
def test_a_bad_reply_is_rejected(reply, message):
    _check_reply(bare_prompt(), Reply([0, 0], [GOOD, ([9], [-1.0])]), SETTINGS)
    with pytest.raises(MMRLError, match=message):
        _check_reply(bare_prompt(), reply, SETTINGS)


def test_completions_become_rollouts(tiny):
    policy = make_policy(tiny())
    end, (a, b) = int(policy.vocabulary.eos_ids[0]), policy.adapter.tokenizer.encode("ab")
    completions = [([a, b, a], [-1, -2, -3]), ([end], [-4]), ([b, b, end], [-5, -6, -7]), ([a, end], [-8, -9])]
    rollouts = rollouts_of(policy, [bare_prompt()] * 2, Sampling(2, 1.0, 3, 0), [Turn(*each) for each in completions])
    assert rollouts.group.tolist() == [0, 0, 1, 1]
    assert rollouts.texts == ["aba", "", "bb", "a"]
    assert rollouts.lengths.tolist() == [3, 1, 3, 2]
    assert rollouts.truncated.tolist() == [True, False, False, False]
    assert rollouts.sampler_logp.tolist() == [[-1, -2, -3], [-4, 0, 0], [-5, -6, -7], [-8, -9, 0]]


def test_a_rank_that_fails_still_gives_its_shards(tiny):
    with pytest.raises(ZeroDivisionError), sending(make_policy(tiny()), Ranks(), "bfloat16") as weights:
        _ = 1 / (next(weights)[1].dtype != torch.bfloat16)
    assert list(weights) == []
