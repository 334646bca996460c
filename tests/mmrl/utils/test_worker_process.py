import os
import signal
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from mmrl.utils.errors import ConfigError, MMRLError
from mmrl.utils.worker_process import CallAborted, WorkerProcess


@pytest.fixture(scope="module")
def worker():
    class Served:  # local, so that the subprocess need not import this file
        def evaluate(self, code):
            return eval(code, {"os": os, "subprocess": subprocess, "sys": sys})

        def echo(self, value):
            return value

        def reject(self):
            raise ConfigError("not so")

    with closing(WorkerProcess(Served, MMRLError("did not start"), {"MARK": "set"})) as worker:
        yield worker


def evaluate(worker, code, timeout=60):
    return worker.call("evaluate", code, timeout=timeout)


def ends(pid):
    """Whether it exits soon. In a container, nothing may reap an orphan."""
    for _ in range(3000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_one_process_without_torch_serves_every_call_and_outlives_an_error(worker):
    pid, mark, has_torch = evaluate(worker, "os.getpid(), os.environ['MARK'], 'torch' in sys.modules", timeout=1e18)
    assert (mark, has_torch) == ("set", False)
    with pytest.raises(ConfigError, match="not so"):
        worker.call("reject", timeout=60)
    with pytest.raises(CallAborted):
        evaluate(worker, "bytearray(2**60)")
    assert evaluate(worker, "os.getpid()") == pid != os.getpid()


def test_a_large_array_comes_back_whole_and_writable(worker):
    frames = np.random.default_rng(0).integers(0, 256, (4, 512, 512, 3), dtype=np.uint8)
    found = worker.call("echo", frames, timeout=60)
    assert np.array_equal(found, frames)
    assert found.flags.writeable


def test_a_timeout_kills_the_process_and_what_it_started(worker):
    pids = evaluate(worker, "os.getpid(), subprocess.Popen(['sleep', '100']).pid")
    with pytest.raises(CallAborted) as aborted:
        evaluate(worker, "9**9**9", timeout=0.05)
    assert aborted.value.exit_status is None
    assert all(map(ends, pids))


def test_a_crash_gives_its_exit_status(worker):
    with pytest.raises(CallAborted) as aborted:
        evaluate(worker, "os._exit(7)")
    assert aborted.value.exit_status == 7


def test_a_process_that_stops_reading_times_out_too(worker):
    os.kill(evaluate(worker, "os.getpid()"), signal.SIGSTOP)
    with pytest.raises(CallAborted):
        worker.call("echo", bytes(2**23), timeout=60, send_timeout=0.05)
    assert worker.process.returncode == -signal.SIGKILL


def test_a_fork_gets_its_own_process_which_ends_with_it(worker, tmp_path):
    ours = evaluate(worker, "os.getpid()")
    if not (fork := os.fork()):
        try:
            (tmp_path / "pid").write_text(str(evaluate(worker, "os.getpid()")))
        finally:
            os._exit(0)  # as a DataLoader worker does, with no finalizers
    os.waitpid(fork, 0)
    theirs = int((tmp_path / "pid").read_text())
    assert theirs != ours == evaluate(worker, "os.getpid()")
    assert ends(theirs)


def test_a_busy_process_ends_by_itself_once_its_parent_is_killed():
    script = """
import os, mmrl.utils.worker_process as module

class Served:
    def __init__(self):
        module._GRACE_SECONDS = 0

    def spin(self):
        print(os.getpid())
        os.kill(os.getppid(), 9)
        9**9**9

module.WorkerProcess(Served, None).call("spin", timeout=0.3)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
    assert parent.returncode == -signal.SIGKILL
    assert ends(pid)
