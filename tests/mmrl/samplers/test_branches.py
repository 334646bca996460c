import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from mmrl.policy.loading import load_adapter, load_sharded_policy
from mmrl.policy.policy import PolicyOptions
from mmrl.policy.speedups.kernels import Speedups
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler, Sampler, branch_batch, native
from mmrl.samplers.branches import Branch
from mmrl.samplers.decode_batch import BYTES_PER_LOGIT
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.sharding import Sharding
from mmrl.utils.errors import ConfigError
from tests import second_device
from tests.helpers import make_policy, prepare
from tests.mmrl import talker
from tests.mmrl.samplers.branching import ANSWER, OTHER, assert_same, many_branches, on_the_cpu, scoring_gap
from tests.mmrl.scaling.launch import ENVIRONMENT, PATIENCE, PROCESSES
from tests.test_second_device import EFFICIENT, SECOND, attention_calls, start

SAMPLING = Sampling(temperature=0.8, max_new_tokens=14, min_new_tokens=4, seed=3)
ENDS = list(range(30, 256, 6))


def ending(policy):
    """So that lengths vary. No given id is among these."""
    policy.vocabulary.eos_ids = torch.tensor(ENDS, device=policy.device)
    return policy


@pytest.fixture(scope="module")
def policy(tiny):
    return ending(make_policy(tiny()))


@pytest.fixture(scope="module")
def branches(policy):
    return many_branches(prepare(policy, talker.samples()))


@pytest.fixture(scope="module")
def expected(policy, branches):
    return on_the_cpu(Sampler.branch(NativeSampler(), policy, branches, SAMPLING))


@pytest.mark.parametrize(("most", "budget"), [(None, None), (1, None), (7, 1)])
def test_the_shared_prefix_gives_the_generic_forms_ids_in_any_batches(tiny, branches, expected, most, budget):
    policy = ending(make_policy(tiny(), micro_batch_tokens=budget))
    assert_same(on_the_cpu(NativeSampler(max_answers=most).branch(policy, branches, SAMPLING)), expected)
    assert 0.1 < expected["truncated"].float().mean() < 0.9


@pytest.mark.parametrize("kind", ["qwen3_vl", "smolvlm", "llama"])
def test_other_families_report_the_log_probs_of_their_own_forward(tiny, kind):
    packed, plain = (ending(make_policy(tiny(kind), share_prefix=share)) for share in (True, False))
    samples = talker.samples()[1:2] * 2 if kind == "llama" else talker.samples()
    found = NativeSampler().branch(packed, many_branches(prepare(packed, samples)), SAMPLING)
    assert scoring_gap(plain, found) < 1e-4


@pytest.mark.parametrize(("kind", "path"), [("qwen3_5", "padded"), ("qwen2_5_vl", "plain"), ("llava", "plain")])
def test_so_does_the_generic_form_on_the_other_paths(tiny, kind, path):
    policy = ending(make_policy(tiny(kind), share_prefix=None if path == "padded" else False))
    text, image = prepare(policy, talker.samples()[1:])
    own = [Branch(image, ANSWER[:3], 2, max_tokens=3), Branch(text, [], max_tokens=2), Branch(text, OTHER, 2, 0, 2)]
    found = NativeSampler().branch(policy, own, SAMPLING)
    assert policy.path_name == path
    assert found.completion_ids[:2, :3].tolist() == [ANSWER[:3]] * 2
    assert scoring_gap(policy, found) < 1e-4


@pytest.mark.parametrize("branch", [NativeSampler.branch, Sampler.branch])
def test_starts_and_limits(policy, branches, branch):
    prompt, whole = branches[0].prompt, ANSWER + OTHER
    own = [Branch(prompt, [40, ENDS[0]]), Branch(prompt, whole), Branch(prompt, whole[:-1], max_tokens=5)]
    own += [Branch(prompt, [40], max_tokens=2), Branch(prompt, [], 3)]
    found = branch(NativeSampler(), policy, own, SAMPLING)
    assert found.sampled.sum(dim=1)[:4].tolist() == [0, 0, 1, 2]
    assert found.lengths[:4].tolist() == [2, 14, 14, 3]
    assert found.truncated[[0, 1, 3]].tolist() == [False, True, True]
    assert found.rescored.tolist() == [True] * 4 + [False] * 3
    plain = NativeSampler()(policy, [prompt], replace(SAMPLING, group_size=3))
    assert found.completion_ids[4:, : plain.completion_ids.shape[1]].tolist() == plain.completion_ids.tolist()
    assert [len(branch(NativeSampler(), policy, each, SAMPLING)) for each in ([], own[:2])] == [0, 2]
    with pytest.raises(ConfigError, match="count must be at least 1"):
        Branch(prompt, [], 0)


def fed_tokens(policy, sampler, branches):
    """How many tokens each pass of the first layer took."""
    fed = []
    with policy.model.get_decoder().layers[0].register_forward_hook(lambda _, __, out: fed.append(out.shape[:2])):
        found = sampler.branch(policy, branches, SAMPLING)
    return [rows * tokens for rows, tokens in fed], found


def test_the_prompt_and_each_answer_run_once_though_the_rows_come_in_batches(policy, branches):
    prompt = branches[0].prompt
    own = [Branch(prompt, ids[:cut], 2) for ids in (ANSWER, OTHER) for cut in range(1, len(ids) + 1)]
    fed, found = fed_tokens(policy, NativeSampler(max_answers=6), own)
    assert fed[0] == len(prompt) + len(ANSWER) - 1 + len(OTHER) - 1
    assert max(fed[1:]) <= 6
    assert sum(fed[1:]) == found.sampled.sum()


def test_a_batch_keeps_within_the_free_memory(policy, branches, expected, monkeypatch):
    held, free = [], 400_000

    class Measured(branch_batch.BranchBatch):
        def run(self):
            caches = [each for layer in (*self.decoder.own, *self.decoder.shared.layers) for each in layer]
            caches += [each for layer in self.decoder.by_source for levels in layer for each in levels]
            held.append(sum(each.nbytes for each in caches) + len(self.tokens) * self.width * BYTES_PER_LOGIT)
            return super().run()

    monkeypatch.setattr(branch_batch, "BranchBatch", Measured)
    monkeypatch.setattr(native, "free_memory", lambda device: free)
    assert_same(on_the_cpu(NativeSampler().branch(policy, branches, SAMPLING)), expected)
    assert sum(held) > free > max(held) > free / 5


def test_a_subclass_that_changes_the_sampling_is_obeyed(policy, branches):
    hot = talker.HotSampler().branch(policy, branches[:1], SAMPLING)
    assert_same(
        on_the_cpu(hot), on_the_cpu(NativeSampler().branch(policy, branches[:1], replace(SAMPLING, temperature=1)))
    )


def on_the_device(model, varlen):
    """The branches, the attention calls, and how much more often the host waits for 33 tokens than for one."""
    policy = ending(make_policy(model, speedups=Speedups(varlen_attention=varlen)).to(SECOND))
    own = many_branches(prepare(policy, talker.samples()))
    found, waits = on_the_cpu(NativeSampler().branch(policy, own, SAMPLING)), []
    for tokens in (1, 33) if varlen else (1, 3):
        with second_device.counting() as counts:
            NativeSampler().branch(policy, [replace(own[0], max_tokens=tokens)], Sampling(1, 1.0, 40, 40))
        waits.append(counts.waits.total())
    return found, attention_calls(counts), waits[1] - waits[0]


def test_a_gpus_path_gives_the_same_and_syncs_once_in_16_tokens(tiny, expected):
    with ProcessPoolExecutor(1, PROCESSES, start) as process:
        for varlen in (True, False):
            found, calls, waits = process.submit(on_the_device, tiny(), varlen).result()
            assert_same(found, expected)
            assert waits <= 2 * 2 * varlen
            assert not varlen or calls == {EFFICIENT: 3 * (1 + 2 * 48)}


def on_a_rank(model, folder, rank):
    """The ranks have unequal work: all the branches in small batches, and one branch."""
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    ranks, sharding = Ranks(rank, 2), Sharding(init_device_mesh("cpu", (2,)), torch.device("cpu"), None, False)
    policy = load_sharded_policy(model, load_adapter(model), PolicyOptions(), torch.float32, sharding, ranks, False)
    own = many_branches(prepare(ending(policy), talker.samples()))[: 1 if rank else None]
    sampler = NativeSampler(max_answers=24, gather_weights=False)
    with sampler.serving(policy, ranks):
        assert not policy.layers_gathered
        found = on_the_cpu(sampler.branch(policy, own, SAMPLING))
    dist.destroy_process_group()
    return {name: values.tolist() for name, values in found.items()}


def test_sharded_ranks_branch_in_lock_step(tiny, tmp_path, expected):
    with ProcessPoolExecutor(2, PROCESSES) as ranks:
        first, second = ranks.map(on_a_rank, [tiny()] * 2, [tmp_path] * 2, range(2), timeout=PATIENCE)
    assert_same({name: torch.tensor(values) for name, values in first.items()}, expected)
    assert second["completion_ids"] == expected["completion_ids"][:2, : len(second["completion_ids"][0])].tolist()
