import logging

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmrl import GRPO, Speedups
from mmrl.policy import policy as policy_module
from mmrl.policy.speedups.kernels import Kernels
from tests.helpers import fit, make_module, make_policy, mixed_samples, prepare, random_answers
from tests.mmrl.policy.equality import assert_paths_agree


def test_a_kernel_that_fails_is_named_once_and_left(tiny, monkeypatch, caplog):
    monkeypatch.setattr(policy_module, "is_accelerator", lambda device: True)  # and a CPU has no such kernel
    shared, plain = make_policy(tiny()), make_policy(tiny(), share_prefix=False)
    rollouts = random_answers(prepare(shared, mixed_samples()), [[5, 1], [3], [1], [4, 2]])
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with pytest.warns(UserWarning, match="varlen_attention failed.*--model.speedups.varlen_attention false") as seen:
        shared.measure(rollouts), assert_paths_agree(shared, plain, rollouts)
    assert len(seen) == 1
    assert caplog.messages.count("Attention: packed rows, by SDPA for each segment.") == 1


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_kernel_that_differs_is_left(error):
    with pytest.warns(UserWarning, match=f"compile differs from the plain path by {error}"):
        assert not Kernels(Speedups()).allow("compile", torch.float32, lambda: error, 0.1)


def test_one_that_agrees_is_checked_once_and_one_that_is_off_never():
    kernels, checks = Kernels(Speedups(compile=False)), []
    for name in ("compile", "cuda_graphs", "cuda_graphs"):
        allowed = kernels.allow(name, torch.float32, lambda: checks.append(1) or 0.05, 0.1)
        assert allowed == (name == "cuda_graphs")
    assert len(checks) == 1


def test_the_switches_are_options(project, mmrl):
    status, printed = mmrl("fit", "--config", "run.yaml", "--model.speedups.compile", "false", "--print_config")
    assert status == 0
    assert "varlen_attention: true\n      compile: false\n      cuda_graphs: true" in printed


def test_cudnn_attention_is_off_during_a_run_unless_that_is_switched_off(tiny):
    def gradient(on):
        seen, module = [], make_module(GRPO, tiny(), max_new_tokens=2, speedups=Speedups(no_cudnn_attention=on))
        watch = LambdaCallback(on_train_batch_start=lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
        (found,) = fit(module, callbacks=[watch]).gradients
        assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ([not on], True)
        assert found.any()
        return found

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # whatever ran before
        assert torch.equal(gradient(True), gradient(False))
