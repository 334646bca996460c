"""Starts real ranks, on this machine's loopback."""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch

from tests.helpers import ROOT

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
# A hang is a failure. This is far above what any run here takes.
PATIENCE = 600

# Imports take longer than most runs, so processes fork from a server that has done only those. CUDA cannot fork.
FORKS = not torch.cuda.is_available()
PROCESSES = multiprocessing.get_context("forkserver" if FORKS else "spawn")
multiprocessing.set_forkserver_preload(
    ["mmrl.cli.trainer", "mmrl.modules", "mmrl.callbacks", "peft", "pytest", "torch.distributed.run"]
    + [
        f"transformers.models.{kind}.modeling_{kind}"
        for kind in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe")
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _python(words, log, cwd, environment):
    """Do as ``python -m MODULE ...`` does, in a session of its own."""
    os.setsid()
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    _, *sys.argv = words
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def run_all(commands, log, cwd=ROOT, **environment):
    """Run ``["-m", MODULE, ...]`` commands side by side. Returns their exit statuses, and all that they printed."""
    Path(log).write_text("")
    shared = (Path(log).absolute(), Path(cwd).absolute(), os.environ | ENVIRONMENT | environment)
    started = [PROCESSES.Process(target=_python, args=(list(map(str, words)), *shared)) for words in commands]
    for process in started:
        process.start()
    try:
        for process in started:
            process.join(PATIENCE)
        statuses = [process.exitcode for process in started]
    finally:
        for process in started:
            process.terminate()  # torchrun passes this on to its ranks
            process.join(40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return statuses, Path(log).read_text()


def run_scenarios(names, nodes, devices, models, out, **environment):
    """One torchrun for each node. Returns each scenario's results, by rank."""
    meeting = f"--nnodes {nodes} --nproc-per-node {devices} --master-addr 127.0.0.1 --master-port {free_port()}".split()
    forked = ["--start-method", "fork", "--run-path", Path(__file__).with_name("scenarios.py")]
    script = [*(forked if FORKS else ["-m", "tests.mmrl.scaling.scenarios"]), models, out, *names]
    commands = [["-m", "torch.distributed.run", *meeting, "--node-rank", node, *script] for node in range(nodes)]
    statuses, printed = run_all(commands, out / "log.txt", **environment)
    assert statuses == [0] * nodes, printed[-6000:]
    return {name: [torch.load(out / f"{name}.{rank}.pt") for rank in range(nodes * devices)] for name in names}
