import logging

import pytest
import torch

from mmrl import Speedups
from mmrl.policy import policy as policy_module
from mmrl.policy.paths.attention import PackedLayout
from mmrl.policy.paths.forest import Forest, Segment
from mmrl.policy.paths.kv_cache import LayerCache
from mmrl.policy.speedups.kernels import Kernels
from mmrl.samplers import NativeSampler
from mmrl.samplers.decode_check import decoding_gap
from tests.helpers import make_policy, mixed_samples, prepare, random_answers
from tests.mmrl.policy.equality import assert_paths_agree


def test_a_segment_sees_its_ancestors_at_any_depth():
    forest = Forest([Segment(2), Segment(1, 0), Segment(2, 1), Segment(0, 0), Segment(1, 0), Segment(1)])
    assert forest.key_places().tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 5, 6]
    blank, own = torch.zeros(7, 1, 7), torch.eye(7)[:, None]
    weights = PackedLayout(forest, blank.device, varlen=False).attend(None, blank, blank, own, 1.0)[:, 0]
    seen = [row.nonzero()[:, 0].tolist() for row in weights]
    assert seen == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 4], [0, 1, 5], [6]]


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


@torch.no_grad()
def test_the_check_of_decoding_sees_keys_in_the_wrong_place(tiny, monkeypatch):
    arguments = (make_policy(tiny()), NativeSampler()._choose, False, False)
    assert decoding_gap(*arguments) < 1e-5
    attend = LayerCache.attend

    def from_the_other_prompt(layer, *inputs):
        return attend(layer._replace(prompt_values=layer.prompt_values.flip(1)), *inputs)

    monkeypatch.setattr(LayerCache, "attend", from_the_other_prompt)
    assert decoding_gap(*arguments) > 0.01


def test_the_switches_are_options(project, mmrl):
    status, printed = mmrl("fit", "--config", "run.yaml", "--model.speedups.compile", "false", "--print_config")
    assert status == 0
    assert "varlen_attention: true\n      compile: false\n      cuda_graphs: true" in printed
