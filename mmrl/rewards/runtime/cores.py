"""How many CPU cores one rank may keep busy."""

import os
from contextlib import suppress
from pathlib import Path

# Lightning's own launcher tells only how many ranks there are in all.
_RANKS_PER_NODE = 8
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores_per_rank() -> int:
    """The cores that this process may use, divided among the ranks that were started with the same ones."""
    node = os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else node
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" where there is none
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, quota // period)
    # Slurm need not bind a task to its cores.
    cores = min(cores, _number("SLURM_CPUS_PER_TASK") or node // (_number("SLURM_NTASKS_PER_NODE") or 1))
    ranks = _number("LOCAL_WORLD_SIZE") or min(_number("WORLD_SIZE") or 1, _RANKS_PER_NODE)
    return max(1, cores // ranks)


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
