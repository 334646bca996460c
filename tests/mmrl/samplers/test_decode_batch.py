"""The decoding step as a GPU runs it, as far as a CPU can show."""

from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from mmrl.policy.policy import SIMILARITY
from mmrl.policy.speedups.compiling import any_size, compiled_forward
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler, native
from mmrl.samplers import decode_batch as decode_batch
from mmrl.samplers.decode_batch import DecodeBatch
from tests.helpers import make_policy, mixed_samples, prepare

SAMPLING = Sampling(group_size=10, temperature=0.8, max_new_tokens=70, seed=1)


def ending_early(model_name):
    policy = make_policy(model_name)
    policy.vocabulary.eos_ids = torch.arange(0, 256, 20)
    return policy


@pytest.mark.parametrize("similarity", [False, True])
@torch.no_grad()
def test_a_step_is_one_graph_that_is_not_compiled_again_as_completions_finish(tiny, similarity, monkeypatch):
    policy = ending_early(tiny("smolvlm" if similarity else "qwen2_5_vl"))
    arguments = (policy, prepare(policy, mixed_samples()), SAMPLING, NativeSampler()._choose, similarity)
    expected = DecodeBatch(*arguments).run()
    monkeypatch.setattr(decode_batch, "is_accelerator", lambda device: True)
    torch.compiler.reset()
    traced, counter, rows = DecodeBatch(*arguments), CompileCounter(), []
    step = torch.compile(traced.step, backend=counter, fullgraph=True, dynamic=True)
    monkeypatch.setattr(traced, "_stepper", lambda: rows.append(len(traced.rows)) or step)
    with any_size():
        found = traced.run()
    assert counter.frame_count == 1
    assert rows[0] == 40
    assert rows[-1] == 8
    assert len(rows) > 2
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_the_plain_path_too_can_carry_finished_rows(tiny, monkeypatch):
    policy = make_policy(tiny(), share_prefix=False)
    policy.vocabulary.eos_ids = torch.arange(0, 256, 20)
    arguments = (policy, prepare(policy, mixed_samples()[:1]), replace(SAMPLING, max_new_tokens=40), [SIMILARITY])
    expected = NativeSampler()(*arguments)
    monkeypatch.setattr(decode_batch, "is_accelerator", lambda device: True)
    found = NativeSampler()(*arguments)
    assert found.texts == expected.texts
    torch.testing.assert_close(found.signals, expected.signals, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("prompts_that_fit", "sizes"), [(0, [1, 1, 1, 1]), (3, [2, 2]), (4, [4])])
def test_decode_batches_are_sized_from_free_memory(tiny, prompts_that_fit, sizes, monkeypatch):
    policy = make_policy(tiny())
    prompts, seen, decoder = prepare(policy, mixed_samples()), [], policy.decoder
    monkeypatch.setattr(policy, "decoder", lambda *args: seen.append(decoder(*args)) or seen[-1])
    sampling = Sampling(2, 1.0, 3)
    NativeSampler()(policy, prompts, sampling)
    whole = seen.pop()
    size = (
        sum(each.nbytes for layer in whole.cache.layers for each in layer)
        + whole.logits.numel() * decode_batch.BYTES_PER_LOGIT
    )
    monkeypatch.setattr(native, "free_memory", lambda device: int((prompts_that_fit + 0.1) * size / 4 / 0.7))
    NativeSampler()(policy, prompts, sampling)
    assert [len(each.cache.lengths) for each in seen] == sizes


def test_sampling_is_the_inverse_of_the_cumulative_distribution_across_blocks():
    stream = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(1300, generator=stream).where(torch.rand(1300, generator=stream) < 0.5, -1e9)
    logits[512:1024] = logits[-5:] = logits[:5] = -1e9
    logp, draws = (
        logits.log_softmax(dim=0),
        torch.cat([torch.rand(500, generator=stream), torch.tensor([0, 1 - 2**-24])]),
    )
    ends = logp.exp().double().cumsum(0)
    found = NativeSampler()._choose(logp.expand(len(draws), -1), draws)
    assert found[:-1].equal(torch.searchsorted(ends, draws[:-1] * ends[-1], right=True))
    assert (logp[found] > -100).all()


@torch.no_grad()
def test_a_batch_of_one_row_is_not_compiled(tiny):
    policy = make_policy(tiny())
    prompts, choose = prepare(policy, mixed_samples()[1:2]), NativeSampler()._choose
    one, two = (DecodeBatch(policy, prompts, Sampling(rows, 1.0, 3, 3), choose, compiled=True) for rows in (1, 2))
    assert two.decoder.run_layer is compiled_forward()
    assert one.decoder.run_layer is not compiled_forward()
    assert one.run()["mask"].all()
