"""Branching through the shared prefix by a GPU's kernels, against the plain path. A fallback warns, and so fails."""

import warnings

import pytest
import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, Speedups
from mmrl.audit import audit
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler, Sampler
from mmrl.samplers.branches import Branch
from tests.helpers import Checksum, make_policy, make_trainer, mixed_samples, prepare, video_samples
from tests.mmrl.samplers.branching import many_branches, scoring_gap

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:The speed-up")]

SAMPLING = Sampling(1, 0.8, 300, seed=1)


def branched(model, dtype, speedups, sampler):
    """With an answer long enough that its keys come in several pieces."""
    policy, plain = (make_policy(model, dtype=dtype, speedups=speedups, share_prefix=s).cuda() for s in (True, False))
    for each in (policy, plain):
        each.vocabulary.eos_ids = torch.arange(0, each.model.config.get_text_config().vocab_size, 24).cuda()
    prompts, answer = prepare(policy, video_samples()), [49 + number % 23 for number in range(200)]
    branches = many_branches(prompts) + [Branch(prompts[2], answer[:cut], 4) for cut in (64, 65, 66, 130, 200)]
    found = sampler.branch(policy, branches, SAMPLING)
    assert 0 < (found.sampled.sum(dim=1) > 32).sum() <= 32  # so rows were dropped on the way
    return policy, branches, found, scoring_gap(plain, found)


@pytest.mark.parametrize("varlen", [True, False])
@pytest.mark.parametrize("most", [None, 24])
def test_float32_gives_the_plain_paths_log_probs_and_the_generic_forms_ids(family, varlen, most):
    speedups = Speedups(compile=False, varlen_attention=varlen)
    policy, branches, found, gap = branched(family, torch.float32, speedups, NativeSampler(max_answers=most))
    assert policy.path.varlen == varlen
    assert gap < 1e-3
    generic = Sampler.branch(NativeSampler(), policy, branches, SAMPLING)
    assert sum(map(str.__eq__, found.texts, generic.texts)) >= len(found) - 2  # rounding may tip a draw


def test_flash_attention_in_compiled_layers_and_graphs_needs_no_further_compilation(small):
    policy = make_policy(small, dtype=torch.bfloat16).cuda()
    NativeSampler()(policy, prepare(policy, video_samples()), Sampling(4, 1.0, 8, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert branched(small, torch.bfloat16, Speedups(), NativeSampler())[-1] < 0.08


def test_the_host_does_not_sync_for_each_token(small):
    policy = make_policy(small, dtype=torch.bfloat16, speedups=Speedups(compile=False)).cuda()
    (prompt, *_), waits = prepare(policy, video_samples()), []
    for tokens in (16, 16, 16 + 64):
        with warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                NativeSampler().branch(policy, [Branch(prompt, [50, 51, 52], 8, 0, tokens)], Sampling(1, 1.0, 99, 99))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(each.message) for each in seen))
    assert 0 < waits[2] - waits[1] <= 2 * 64 // 16


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_an_audit_scores_every_rule(small, tmp_path, precision):
    module = GRPO(small, rewards=[Checksum()], max_new_tokens=12, speedups=Speedups(compile=False))
    trainer = make_trainer(accelerator="gpu", devices=1, precision=precision)
    report = audit(module, ImageDataModule(mixed_samples()), completions=1, out=tmp_path, trainer=trainer)
    assert module.policy.path.varlen
    assert len(report.completions) == 4
    assert {"PEPOCredit", "MonteCarloCredit"} <= set(report.scores)
    assert (tmp_path / "audit.html").is_file()
