"""What is dropped in the forward pass comes back to the same bits, and does take less memory."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import silu
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from mmrl import LoRA, Speedups
from mmrl.policy.speedups.recompute import recomputable, recomputing
from tests.helpers import flat, make_policy, mixed_samples, prepare, random_answers


class Allocations(TorchDispatchMode):
    """Follows the memory that operations allocate."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and not operation.is_view:
            self.storages[StorageWeakRef(output.untyped_storage())] = output.untyped_storage().nbytes()
        return output

    def held(self):
        return sum(size for storage, size in self.storages.items() if not storage.expired())


@pytest.mark.parametrize(
    ("options", "mixed", "at_most"),
    [
        ({}, False, 0.55),
        ({}, True, 0.55),
        ({"lora": LoRA(rank=2)}, False, 0.75),
        ({"freeze_vision": False}, False, 0.75),
    ],
    ids=["float32", "mixed", "lora", "encoder"],
)
def test_the_gradient_is_the_same_from_less_memory(family, options, mixed, at_most):
    policy = make_policy(family, **options)
    rollouts = random_answers(prepare(policy, mixed_samples()), [[5, 1, 9], [3, 7], [1, 1], [4, 2, 6]])
    held, gradients = [], []
    for recompute in (True, False):
        policy.path.recompute = recompute
        with Allocations() as memory, torch.autocast("cpu", enabled=mixed, cache_enabled=False):
            states, _ = policy.states(rollouts)
        held.append(memory.held())
        states.sin().sum().backward()
        gradients.append(flat(weight.grad for weight in policy.parameters() if weight.grad is not None))
        policy.zero_grad()
    assert gradients[0].any()
    assert torch.equal(*gradients)
    assert held[0] < at_most * held[1]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_pass_that_is_dropped_frees_its_memory_at_once(tiny, checkpointing):
    policy = make_policy(tiny(), gradient_checkpointing=checkpointing)
    rollouts = random_answers(prepare(policy, mixed_samples()[1:2]), [[5, 9]])
    gc.disable()
    try:
        with Allocations() as memory:
            states, _ = policy.states(rollouts)
        assert memory.held()
        del states
        assert not memory.held()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: (x * x.cos())[1:, ::2].T,
        lambda x: (x.T * x.T.cos())[1:],
        lambda x: (x * x.cos()).mul_(x),
        lambda x: silu(x + 1, inplace=True),
        lambda x: silu(x).double(),
        lambda x: (x * x[0]).half().float(),
        lambda x: x * torch.arange(4.0),
        lambda x: x * 3,
        lambda x: recomputable(torch.clone, x).add_(1),
        lambda x: recomputable(lambda *each: torch.cat(each), x, x[:1])[2:],
    ],
)
def test_views_casts_and_changes_in_place_keep_their_gradient(middle):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (expected,) = torch.autograd.grad(middle(x).sin().sum(), x)
    with recomputing():
        loss = middle(x).sin().sum()
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


def test_a_copy_that_was_filled_in_place_is_dropped_too():
    x = torch.arange(12.0).view(3, 4).requires_grad_()
    with recomputing():
        padded = recomputable(lambda rows: pad_sequence([rows, rows[:1]]), x)
        storage, sines = StorageWeakRef(padded.untyped_storage()), padded.sin()
    del padded
    assert storage.expired()
    assert torch.equal(torch.autograd.grad(sines.sum(), x)[0], x.cos() * torch.tensor([[2], [1], [1]]))


def test_switched_off_it_keeps_the_activations_and_gives_the_same_gradient(tiny):
    held, gradients = [], []
    for on in (True, False):
        policy = make_policy(tiny(), speedups=Speedups(recompute_activations=on))
        with Allocations() as memory:
            states, _ = policy.states(random_answers(prepare(policy, mixed_samples()[1:2]), [[5, 9]]))
        held.append(memory.held())
        states.sin().sum().backward()
        gradients.append(flat(weight.grad for weight in policy.parameters() if weight.grad is not None))
    assert held[0] < 0.75 * held[1]
    assert gradients[0].any()
    assert torch.equal(*gradients)
