import os
import pickle
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from mmrl.rewards import MathAnswer
from mmrl.rewards.runtime import cores, pool
from mmrl.utils.errors import RewardError

VARIABLES = ["LOCAL_WORLD_SIZE", "WORLD_SIZE", "SLURM_CPUS_PER_TASK", "SLURM_NTASKS_PER_NODE"]


@pytest.fixture
def three_workers(monkeypatch):
    class Served:  # local, so that a worker need not import this file
        def meet(self, folder):
            """Returns only once three processes have been in this method."""
            Path(folder, str(os.getpid())).touch()
            while len(os.listdir(folder)) < 3:
                time.sleep(0.01)
            return os.getpid()

        def half(self, number):
            if number % 2:
                raise RewardError(f"{number} is odd")
            return number // 2

    monkeypatch.setattr(pool, "cores_per_rank", lambda: 3)
    with closing(pool.WorkerPool(Served, "served")) as workers:
        yield workers


def test_workers_run_at_once_outlive_an_error_and_end_when_closed(three_workers, tmp_path):
    processes = set(three_workers.map("meet", [(tmp_path,)] * 200, timeout=60))
    assert [type(each) for each in processes] == [int] * 3
    with pytest.raises(RewardError, match="7 is odd"):
        three_workers.map("half", [(2,), (7,), *[(4,)] * 200], timeout=60)
    assert three_workers.map("half", [(2 * number,) for number in range(200)], timeout=60) == list(range(200))
    assert all(map(psutil.pid_exists, processes))
    three_workers.close()
    assert not any(map(psutil.pid_exists, processes))


def test_a_reward_with_a_pool_can_be_copied():
    assert pickle.loads(pickle.dumps(MathAnswer(timeout=3))).timeout == 3


@pytest.mark.parametrize(
    ("allowed", "quota", "variables", "expected"),
    [
        (96, "max 100000", {}, 96),
        (96, "max 100000", {"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16"}, 24),  # torchrun
        (96, "max 100000", {"WORLD_SIZE": "16"}, 12),  # Lightning's launcher, on two nodes
        (96, "1600000 100000", {"WORLD_SIZE": "8"}, 2),  # a container
        (10, "max 100000", {"SLURM_CPUS_PER_TASK": "10", "SLURM_NTASKS_PER_NODE": "8"}, 10),  # a task for each rank
        (96, "max 100000", {"SLURM_NTASKS_PER_NODE": "8"}, 12),
        (96, "max 100000", {"SLURM_CPUS_PER_TASK": "64", "LOCAL_WORLD_SIZE": "8"}, 8),  # torchrun in one task
        (2, "50000 100000", {"WORLD_SIZE": "8"}, 1),
    ],
)
def test_the_ranks_on_a_node_share_its_cores(monkeypatch, tmp_path, allowed, quota, variables, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(quota)
    for name in VARIABLES:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cores.cores_per_rank() == expected
