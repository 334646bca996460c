"""The paths that only a GPU can run, against the plain path. A fallback warns, and so fails these."""

import warnings
from dataclasses import replace

import pytest
import torch

from mmrl import GRPO, PEPO, LoRA, Speedups
from mmrl.policy.policy import SIMILARITY
from mmrl.records.rollouts import Sampling
from mmrl.samplers import EMInfSampler, NativeSampler
from tests.helpers import fit, flat, make_module, make_policy, prepare, random_answers, relative_error, video_samples

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The speed-up")]

LENGTHS = [[5, 1, 90], [3, 7], [1, 1], [4, 200, 6]]
EAGER, NONE = Speedups(compile=False), Speedups(False, False, False)


def scored(policy, rollouts):
    logp = policy.score(rollouts).logp
    (logp * torch.randn(logp.shape, generator=torch.Generator().manual_seed(1)).cuda()).sum().backward()
    return logp.detach(), flat(weight.grad for weight in policy.parameters() if weight.grad is not None)


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_packed_row_gives_the_plain_paths_gradient(family, checkpointing, varlen):
    options = {"gradient_checkpointing": checkpointing, "speedups": Speedups(varlen_attention=varlen)}
    packed = make_policy(family, freeze_vision=False, **options).cuda()
    plain = make_policy(family, freeze_vision=False, share_prefix=False).cuda()
    rollouts = random_answers(prepare(packed, video_samples()), LENGTHS).to("cuda")
    (logp, gradient), (expected_logp, expected) = scored(packed, rollouts), scored(plain, rollouts)
    assert packed.path.varlen == varlen
    torch.testing.assert_close(logp, expected_logp, atol=1e-4, rtol=0)
    assert relative_error(gradient, expected) < 1e-4


def test_flash_attention_is_as_near_to_float32_as_the_plain_path_in_bf16(small):
    packed, plain, exact = (
        make_policy(small, dtype=dtype, freeze_vision=False, share_prefix=share).cuda()
        for dtype, share in ((torch.bfloat16, True), (torch.bfloat16, False), (torch.float32, False))
    )
    rollouts = random_answers(prepare(packed, video_samples()), LENGTHS).to("cuda")
    results = [scored(policy, rollouts) for policy in (packed, plain, exact)]
    assert packed.path.varlen
    for found, rounded, expected in zip(*results, strict=True):
        assert relative_error(found, expected) < 1.5 * relative_error(rounded, expected)


def assert_sampling_is_right(model_name, dtype, speedups, tolerance, sampler=None):
    policy = make_policy(model_name, dtype=dtype, speedups=speedups).cuda()
    policy.vocabulary.eos_ids = torch.arange(0, policy.model.config.get_text_config().vocab_size, 24).cuda()
    prompts = prepare(policy, video_samples())
    rollouts = (sampler or NativeSampler())(policy, prompts, Sampling(10, 0.8, 150, seed=1), [SIMILARITY])
    assert (rollouts.lengths > 48).sum() in range(1, 17)  # so rows were dropped on the way
    plain = make_policy(model_name, dtype=dtype, share_prefix=False).cuda().measure(rollouts, ["entropy", SIMILARITY])
    for name, expected in {"logp": plain.logp, **plain.signals}.items():
        torch.testing.assert_close(rollouts.signals[name], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("speedups", [EAGER, NONE, replace(EAGER, varlen_attention=False)], ids=str)
def test_sampling_reports_the_plain_paths_values(family, speedups):
    assert_sampling_is_right(family, torch.float32, speedups, 1e-3)


@pytest.mark.parametrize("sampler", [NativeSampler(top_p=0.95), EMInfSampler(threshold=99)], ids=["top_p", "em_inf"])
def test_other_ways_to_choose_run_too(tiny, sampler):
    assert_sampling_is_right(tiny(), torch.float32, EAGER, 1e-3, sampler)


def test_a_compiled_layer_serves_every_size(small):
    assert_sampling_is_right(small, torch.bfloat16, Speedups(), 0.08)
    policy = make_policy(small, dtype=torch.bfloat16).cuda()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (
            NativeSampler()(policy, prepare(policy, video_samples()[:1]), Sampling(3, 1.0, 20, 20)).lengths.min() == 20
        )


def test_the_host_syncs_once_in_16_tokens(small):
    policy = make_policy(small, dtype=torch.bfloat16, speedups=EAGER).cuda()
    policy.vocabulary.eos_ids = policy.vocabulary.banned_ids[:1]
    prompts, waits = prepare(policy, video_samples()), []
    for length in (8, 8, 8 + 64):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                NativeSampler()(policy, prompts, Sampling(4, 1.0, length))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing" in str(each.message) for each in seen))
    assert waits[2] - waits[1] == 4


@pytest.mark.parametrize(
    ("method", "precision", "options"),
    [
        (GRPO, "bf16-mixed", {"kl_coef": 0.1, "gradient_checkpointing": True}),
        (PEPO, "bf16-true", {"lora": LoRA(rank=4), "speedups": EAGER}),
    ],
)
def test_the_sampler_follows_the_weights_through_a_run(small, method, precision, options):
    module = make_module(method, small, max_new_tokens=20, **options)
    seen = fit(module, 3, accelerator="cuda", devices=1, precision=precision)
    assert all(gradient.any() for gradient in seen.gradients)
    assert max(metrics["train/sampler_gap"] for metrics in seen.metrics) < 0.05


def test_a_step_that_waits_for_the_gpu_is_never_captured(small):
    class Waiting(NativeSampler):
        def _choose(self, logp, draws):
            return super()._choose(logp, draws).cpu().cuda()

    policy = make_policy(small, dtype=torch.bfloat16, speedups=EAGER).cuda()
    with pytest.warns(UserWarning, match="cuda_graphs failed"):
        assert Waiting()(policy, prepare(policy, video_samples()), Sampling(2, 1.0, 8, 8)).lengths.min() == 8
    torch.cuda.empty_cache()
