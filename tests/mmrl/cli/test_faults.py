"""Runs that are signalled, killed or short of disk, as real processes, and then go on with ``--ckpt_path last``."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from mmrl.scaling.checkpoints import read_checkpoint
from tests.datamodules.clips import write_clip
from tests.helpers import read_jsonl, read_metrics, write_jsonl
from tests.mmrl.scaling.launch import ENVIRONMENT, PATIENCE, PROCESSES, _python, free_port

FAULTS = """
import os, resource, signal, threading, time
from pathlib import Path
import psutil
from lightning.pytorch import Callback

class Fault(Callback):
    '''FAULT is "WHAT WHEN STEP RANK".'''

    def on_train_batch_start(self, trainer, *_):
        self.strike(trainer, "training")

    def on_validation_batch_start(self, trainer, *_):
        self.strike(trainer, "validation")

    def strike(self, trainer, when):
        what, *moment = os.environ.get("FAULT", "none").split()
        if moment != [when, str(trainer.global_step), str(trainer.global_rank)]:
            return
        children = psutil.Process().children(recursive=True)
        Path("children.txt").write_text("".join(f"{each.pid} {each.name()}\\n" for each in children))
        if what == "term-all":  # as SLURM does
            for each in children:
                each.terminate()
        if what.startswith("term"):
            os.kill(os.getpid(), signal.SIGTERM)
        elif what == "interrupt":
            raise KeyboardInterrupt
        elif what == "kill-in-reward":
            Path("stall").touch()
        elif what == "kill-loader":
            next(each for each in children if each.name() == "pt_data_worker").kill()
            time.sleep(60)
        elif what == "fill-disk":
            size = Path(trainer.log_dir, "completions.jsonl").stat().st_size + 100
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
"""
STALLING = """
import os, signal, time

def odd(completion_ids):
    if os.path.exists("stall"):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    return [sum(ids) % 2 for ids in completion_ids]
"""
REWARD = "[{class_path: FunctionReward, init_args: {function: 'stalling.py:odd', timeout: 600}}]"
FOLDER = Path("runs/version_0")
UNBROKEN = []  # the contents of that run, which is made once


@pytest.fixture
def words(project):
    """Five updates, at two in an epoch."""
    (project / "faults.py").write_text(FAULTS)
    (project / "stalling.py").write_text(STALLING)
    options = "--data.batch_size 2 --trainer.max_steps 5 --trainer.enable_progress_bar false --model.learning_rate 1e-3"
    return ["fit", "--config", "run.yaml", *options.split(), "--trainer.callbacks+=faults.Fault", "--ckpt_path", "last"]


@pytest.fixture
def helpers(project):
    """Options under which a run has a loader worker, a video decoder and a reward worker."""
    write_clip("clip.mp4", count=8, rate=4)
    write_jsonl(project / "clips.jsonl", [{"problem": f"<video>{n}?", "videos": ["clip.mp4"]} for n in range(16)])
    data = "--data VideoDataModule --data.train clips.jsonl --data.val null --data.num_workers 1"
    return [*data.split(), "--model.rewards", REWARD]


def start(words, fault=""):
    """The status, what was printed, and the children that had not ended by themselves some seconds later."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environment = os.environ | ENVIRONMENT | meeting | {"FAULT": fault or "none"}
    log = Path("log.txt").absolute()
    log.write_text("")
    process = PROCESSES.Process(target=_python, args=(["-m", "mmrl", *words], log, Path.cwd(), environment))
    process.start()
    try:
        process.join(PATIENCE)
        deadline = time.monotonic() + 30
        while (left := survivors()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return process.exitcode, log.read_text(), left
    finally:
        for each in survivors():
            each.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def children():
    listed = Path("children.txt").read_text() if Path("children.txt").exists() else ""
    return dict(line.split(maxsplit=1) for line in listed.splitlines())


def survivors():
    left = []
    for pid in children():
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if process.status() != psutil.STATUS_ZOMBIE and process.cwd() == os.getcwd():
                left.append(process)
    return left


def saved_step():
    return read_checkpoint(FOLDER / "checkpoints/last.ckpt")["global_step"]


def contents(folder):
    rows = [{name: value for name, value in row.items() if "time/" not in name} for row in read_metrics(folder)]
    return (
        rows,
        read_jsonl(folder / "completions.jsonl"),
        read_checkpoint(folder / "checkpoints/last.ckpt")["state_dict"],
    )


def assert_as_if_unbroken(mmrl, words):
    assert mmrl(*words)[0] == 0
    assert [path.name for path in Path("runs").iterdir()] == ["version_0"]
    if not UNBROKEN:
        assert mmrl(*words, "--run_name", "unbroken")[0] == 0
        UNBROKEN.extend(contents(Path("runs/unbroken/version_0")))
    *logs, weights = contents(FOLDER)
    assert logs == UNBROKEN[:2]
    torch.testing.assert_close(weights, UNBROKEN[2], atol=0, rtol=0)


@pytest.mark.parametrize(("fault", "step"), [("training 2", 3), ("training 1", 2), ("validation 2", 2)])
def test_after_sigterm_the_same_command_ends_as_an_unbroken_run_does(words, mmrl, monkeypatch, fault, step):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", f"term {fault} 0")
        status, printed = mmrl(*words)
    assert (status, saved_step()) == (143, step)
    assert f"Stopped by SIGTERM at step {step}. Saved runs/version_0/checkpoints/last.ckpt" in printed
    assert_as_if_unbroken(mmrl, words)


def test_sigterm_saves_beside_lightnings_own_checkpoints_too(words, mmrl, monkeypatch):
    words += ["--trainer.callbacks+=ModelCheckpoint", "--data.val", "null"]
    monkeypatch.setenv("FAULT", "term training 2 0")
    assert (mmrl(*words)[0], saved_step()) == (143, 3)
    assert mmrl(*words)[0] == 0
    assert [row["step"] for row in read_metrics(FOLDER)] == [1, 2, 3, 4, 5]


def test_what_was_logged_after_the_checkpoint_is_not_logged_twice(words, mmrl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "interrupt validation 4 0")
        assert (mmrl(*words)[0], saved_step()) == (1, 2)
    for name, half in (("metrics.csv", "0.5,"), ("completions.jsonl", '{"step": 4, "spl')):
        with (FOLDER / name).open("a") as file:
            file.write(half)
    assert_as_if_unbroken(mmrl, words)


@pytest.mark.parametrize(
    ("fault", "options", "status", "message"),
    [
        ("validation 0", "", 143, "nothing to save"),
        ("training 0", "--trainer.enable_checkpointing false", 143, "checkpoints are off"),
        ("training 0", "--trainer.max_steps 1", 0, "after 1 step"),
    ],
)
def test_sigterm_with_nothing_to_save_or_nothing_left_to_do(words, mmrl, monkeypatch, fault, options, status, message):
    monkeypatch.setenv("FAULT", f"term {fault} 0")
    found, printed = mmrl(*words, *options.split())
    assert (found, message in printed, (FOLDER / "checkpoints").exists()) == (status, True, status == 0)


def test_sigterm_to_every_process_of_the_job(words, helpers):
    status, printed, left = start([*words, *helpers], "term-all training 1 0")
    assert (status, saved_step(), left) == (143, 2, []), printed
    assert len(children()) >= 3
    assert [row["step"] for row in read_metrics(FOLDER)] == [1, 2]


def test_sigterm_to_one_of_two_ranks(words):
    ranks = ["--trainer.strategy", "fsdp", "--trainer.devices", "2", "--data.batch_size", "1", "--data.val", "null"]
    status, printed, _ = start([*words, *ranks], "term training 2 1")
    assert (status, saved_step()) == (143, 3), printed
    assert (printed.count("Stopped by SIGTERM"), "Traceback" in printed) == (1, False)


def test_sigkill_leaves_no_loader_worker_decoder_or_busy_reward_worker(words, helpers):
    status, printed, left = start([*words, *helpers], "kill-in-reward training 1 0")
    assert (status, left) == (-signal.SIGKILL, []), printed
    assert len(children()) >= 3


def test_a_killed_loader_worker_gets_one_message(words):
    status, printed, left = start([*words, "--data.num_workers", "2", "--data.val", "null"], "kill-loader training 1 0")
    assert (status, left, "Traceback" in printed) == (1, [], False), printed
    assert printed.count("mmrl: error: A data loader worker died") == 1


def test_a_full_disk_gets_one_message_and_the_run_can_go_on(words, mmrl):
    status, printed, _ = start(words, "fill-disk training 2 0")
    assert (status, printed.count("mmrl: "), "Traceback" in printed) == (1, 1, False), printed
    assert "Make room on that disk" in printed
    assert not [path for path in FOLDER.rglob("*") if path.name.startswith(".") or path.suffix == ".partial"]
    assert_as_if_unbroken(mmrl, words)
