from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mmrl import Speedups
from mmrl.policy.speedups import decode_linear as module
from mmrl.policy.speedups.decode_linear import patched_linears
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler
from tests.helpers import make_policy, mixed_samples, prepare

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    """Counts operators, and casts of matrices."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        self.counts[name] += 1
        self.counts["casts"] += name == "_to_copy" and isinstance(args[0], nn.Parameter) and args[0].ndim == 2
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("in_slices", [0, 12])
@pytest.mark.parametrize(("width", "bias"), [(32, True), (48, False), (20, True)])
@torch.no_grad()
def test_every_way_to_multiply_gives_the_layers_output(width, bias, in_slices, monkeypatch):
    monkeypatch.setattr(module, "_IN_SLICES", in_slices)
    torch.manual_seed(0)
    layer = nn.Linear(24, width, bias)
    for rows in (0, 1, 2, 12, 13, 48, 49):
        inputs = torch.randn(rows, 1, 24)
        with patched_linears(layer, CPU):
            found = layer(inputs)
        assert "forward" not in vars(layer)
        torch.testing.assert_close(found, layer(inputs))


@pytest.mark.skipif(not module._HAS_MKL, reason="needs MKL")
@pytest.mark.parametrize(("trained", "bias"), [(True, True), (True, False), (False, True)])
@torch.no_grad()
def test_a_trained_weight_is_packed_once_for_each_lasting_number_of_rows(trained, bias):
    torch.manual_seed(0)
    layer = nn.Linear(24, 20, bias).requires_grad_(trained)
    inputs = [torch.randn(rows, 1, 24) for rows in [8] * 12 + [7] * 3 + [5] * 12 + [1] * 12]
    for _ in range(2):
        with patched_linears(layer, CPU), Operations() as seen:
            found = [layer(each) for each in inputs]
        assert seen.counts["_mkl_reorder_linear_weight"] == 2 * trained
        torch.testing.assert_close(found, [layer(each) for each in inputs])
        layer.weight.neg_()  # as an update would


def counts_by_length(policy):
    prompts = prepare(policy, mixed_samples()[1:2])
    for length in (3, 8):
        with Operations() as seen:
            NativeSampler()(policy, prompts, Sampling(2, 1.0, length, length))
        yield seen.counts


def test_mixed_precision_casts_a_trained_weight_once_and_keeps_no_stale_copy(tiny):
    policy = make_policy(tiny())
    head = policy.model.get_output_embeddings()
    with torch.autocast("cpu", cache_enabled=False):  # as Lightning sets it
        short, long = counts_by_length(policy)
        assert short["casts"] == long["casts"] > 0
        with torch.no_grad(), patched_linears(policy.model, CPU):
            head.weight.zero_()
            assert not head(torch.ones(1, head.in_features)).any()


@pytest.mark.parametrize("mixed", [False, True])
def test_switched_off_it_patches_no_layer_and_samples_the_same(tiny, mixed):
    def sample(on):
        policy, patched = make_policy(tiny(), speedups=Speedups(decode_linear=on)), set()
        head = policy.model.get_output_embeddings()
        weight = head.weight
        head.register_forward_pre_hook(lambda *_: patched.add("forward" in vars(head) or head.weight is not weight))
        with torch.autocast("cpu", enabled=mixed):
            rollouts = NativeSampler()(policy, prepare(policy, mixed_samples()[1:2]), Sampling(3, 1.0, 12, 12))
        assert patched == {on}
        return rollouts.completion_ids, rollouts.sampler_logp

    torch.testing.assert_close(sample(True), sample(False), atol=1e-5, rtol=0)
