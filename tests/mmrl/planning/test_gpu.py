import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mmrl.planning.gpu import Device, simulated
from mmrl.policy.speedups.varlen import Sequences, varlen_attention
from mmrl.utils.devices import free_memory, upload
from tests.helpers import make_policy, picture, prepare, random_answers, sample
from tests.shapes import save_shape

GPU = torch.device("cpu")


def test_memory_is_held_until_its_last_view_goes_and_takes_none_of_the_hosts():
    with simulated(Device(2**44)) as ledger:
        terabytes = torch.zeros(2**20, 2**20, device=GPU)
        row = (terabytes + 1)[0]
        del terabytes
        assert (ledger.held, ledger.cost.peak, free_memory(GPU)) == (2**42, 2**43, 14 * 2**40 - 2**42)
        del row
        assert (ledger.held, ledger.cost.device_ops) == (0, 2)


@pytest.mark.parametrize(
    ("work", "operations", "waits"),
    [
        (lambda host, device: (host + 1).tolist(), 0, 0),
        (lambda host, device: upload(host, device.device) + device, 2, 0),
        (lambda host, device: host.to(device.device), 1, 1),
        (lambda host, device: torch.tensor([1], device=device.device), 1, 1),
        (lambda host, device: torch.arange(3, device=host.device), 0, 0),
        (lambda host, device: device.cpu().sum().item(), 1, 1),
        (lambda host, device: int(device.sum()), 1, 1),
        (lambda host, device: device[device > 1], 2, 1),
    ],
)
def test_what_counts_as_an_operation_and_as_a_wait(work, operations, waits):
    with simulated(Device(2**30)) as ledger:
        host, device = torch.arange(4), torch.arange(4, device=GPU)
        with ledger.apart() as cost:
            work(host, device)
    assert (cost.device_ops, cost.host_syncs) == (operations, waits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_counts_the_pairs_that_see_each_other(dtype):
    with simulated(Device(2**30)) as ledger:
        query, key = (torch.zeros(count, 2, 8, dtype=dtype, device=GPU, requires_grad=True) for count in (5, 7))
        varlen_attention(query, key, key, Sequences.end_to_end([3, 2], [3, 4], GPU), True, None).sum().backward()
    pairs = (1 + 2 + 3) + (3 + 4)
    assert ledger.cost.flops == 2 * (2 + 5) * 2 * 8 * pairs


def test_products_count_as_in_a_real_pass():
    def work():
        layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512, device=GPU) for _ in range(2)))
        layers(torch.zeros(300, 512, device=GPU)).sum().backward()

    with FlopCounterMode(display=False) as real:
        work()
    with simulated(Device(2**30)) as ledger:
        work()
    assert ledger.cost.flops == real.get_total_flops() > 0


def test_operations_do_not_grow_with_prompts_or_image_windows(tmp_path):
    policy = make_policy(save_shape("small", tmp_path, weights=True), dtype=torch.bfloat16, freeze_vision=False)
    counts = set()
    for prompts, side in [(2, 112), (12, 112), (2, 672)]:  # 1 window in each image, or 36
        samples = [sample("?", [picture(number, side, side)]) for number in range(prompts)]
        rollouts = random_answers(prepare(policy, samples), [[120 // prompts] * 4] * prompts)
        with simulated(Device(2**36)) as ledger:
            for weight in policy.parameters():
                ledger.hold(weight)
            for buffer in policy.buffers():
                ledger.hold(buffer)
            policy.score(rollouts.to(GPU), ["entropy"]).logp.sum().backward()
            policy.zero_grad()
        counts.add((ledger.cost.device_ops, ledger.cost.host_syncs))
    [(operations, _)] = counts
    assert operations > 500
