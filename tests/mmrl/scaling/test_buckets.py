"""What sending the weights costs. test_ranks.py checks their values, with real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from mmrl.policy.lora import merged_weights
from mmrl.scaling import buckets
from tests.helpers import make_policy


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=7, world_size=8)
    yield init_device_mesh("cpu", (8,))
    dist.destroy_process_group()


def test_weights_are_cast_before_they_are_gathered_and_one_bucket_is_gathered_at_a_time(tiny, mesh, monkeypatch):
    model = make_policy(tiny()).model
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    total = 2 * model.num_parameters()
    monkeypatch.setattr(buckets, "BUCKET_BYTES", total // 4)
    weights = merged_weights(fully_shard(model, mesh=mesh), torch.bfloat16)
    gathered, full_tensor = [], DTensor.full_tensor
    monkeypatch.setattr(DTensor, "full_tensor", lambda shards: gathered.append(full_tensor(shards)) or gathered[-1])
    first = next(weights)
    assert len(gathered) == 1
    assert {name: values.shape for name, values in [first, *weights]} == shapes
    assert len(gathered) <= 6 < len(shapes) / 10
    assert {each.dtype for each in gathered} == {torch.bfloat16}
    assert max(each.nbytes for each in gathered) < 1.05 * total / 4  # rows are rounded up to the ranks
    assert sum(each.nbytes for each in gathered) == pytest.approx(total, rel=0.05)
