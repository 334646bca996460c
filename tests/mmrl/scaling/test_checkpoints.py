"""Runs that are killed, requeued or changed, through the real command."""

import os
import signal
from pathlib import Path

import pytest
import torch

from mmrl.scaling.checkpoints import read_checkpoint
from tests.helpers import read_jsonl, read_metrics, write_jsonl
from tests.mmrl.pages.reading import read_page
from tests.mmrl.scaling.launch import free_port, run_all

USER_CODE = """
import os, random, signal
import numpy, torch
from lightning.pytorch import Callback

from mmrl.rewards import Reward

class Noisy(Reward):
    def score(self, completion):
        return sum(completion.ids) % 2 + random.random() + numpy.random.rand() + float(torch.rand(()))

class Mishap(Callback):
    '''At the start of the step given in the environment, has rank 0 do what is given there.'''

    def on_validation_batch_end(self, trainer, *_):
        if os.environ.get("INTERRUPT_VALIDATION") == str(trainer.global_step):
            raise KeyboardInterrupt

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        what, _, step = os.environ.get("MISHAP", "none:-1").partition(":")
        if trainer.global_step + 1 != int(step) or trainer.global_rank:
            return
        if what == "while saving":
            def save(content, file, *args, real=torch.save, **kwargs):
                if not str(getattr(file, "name", "")).endswith(".partial"):
                    return real(content, file, *args, **kwargs)
                file.write(b"half a checkpoint")
                file.flush()
                os.killpg(0, signal.SIGKILL)
            torch.save = save
        else:
            os.kill(os.getpid(), getattr(signal, what))
"""


@pytest.fixture
def words(project):
    """Six updates of PEPO over two epochs, shuffled, with a schedule, and a checkpoint at every second one."""
    (project / "mine.py").write_text(USER_CODE)
    records = read_jsonl(project / "data.jsonl")
    write_jsonl(project / "eight.jsonl", [{**each, "id": f"{each['id']}{n}"} for n in (1, 2) for each in records])
    model = "--model PEPO --model.rewards [mine.Noisy] --model.learning_rate 1e-3 --model.lr_decay cosine"
    callbacks = (
        "--trainer.callbacks+ mine.Mishap --trainer.callbacks+ LastCheckpoint --trainer.callbacks.every_n_steps 2"
    )
    data = "--data.train eight.jsonl --data.batch_size 2 --trainer.max_steps 6 --trainer.enable_progress_bar false"
    return ["fit", "--config", "run.yaml", *f"{model} {callbacks} {data}".split()]


def assert_same_end(resumed, unbroken, first_step):
    found, expected = (read_checkpoint(Path(folder, "checkpoints/last.ckpt")) for folder in (resumed, unbroken))
    assert found["global_step"] == expected["global_step"] > first_step
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], atol=0, rtol=0)
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (found, expected)), atol=0, rtol=0)
    assert found["callbacks"]["RunSummary"] == expected["callbacks"]["RunSummary"]
    rows = [
        [{k: v for k, v in row.items() if "time/" not in k} for row in read_metrics(Path(f))]
        for f in (resumed, unbroken)
    ]
    later = [[row for row in each if row["step"] >= first_step] for each in rows]
    assert later[0] == later[1]
    assert min(row["step"] for row in rows[0] if "train/loss" in row) == first_step


@pytest.mark.parametrize(
    ("step", "options"), [(3, ""), (5, ""), (3, "--trainer.val_check_interval 2"), (3, "--model.passes 2")]
)
def test_an_interrupted_run_resumes_exactly(words, mmrl, monkeypatch, step, options):
    words += options.split()
    assert mmrl(*words)[0] == 0
    with monkeypatch.context() as patch:
        patch.setenv("MISHAP", f"SIGINT:{step}")
        assert mmrl(*words)[0] == 1
    assert mmrl(*words, "--ckpt_path", "runs/version_1/checkpoints/last.ckpt")[0] == 0
    assert_same_end("runs/version_2", "runs/version_0", step + ("passes" in options))


def test_a_run_interrupted_in_validation_resumes_exactly(words, mmrl, monkeypatch):
    assert mmrl(*words)[0] == 0
    with monkeypatch.context() as patch:
        patch.setenv("INTERRUPT_VALIDATION", "4")
        assert mmrl(*words)[0] == 1
    assert mmrl(*words, "--ckpt_path", "runs/version_1/checkpoints/last.ckpt")[0] == 0
    assert_same_end("runs/version_2", "runs/version_0", 5)


def test_a_run_killed_while_saving_keeps_the_checkpoint_before(words, mmrl, project):
    mmrl(*words)
    statuses, _ = run_all([["-m", "mmrl", *words]], "log.txt", project, MISHAP="while saving:3")
    assert statuses == [-signal.SIGKILL]
    assert Path("runs/version_1/checkpoints/last.ckpt.partial").read_bytes() == b"half a checkpoint"
    assert mmrl(*words, "--ckpt_path", "runs/version_1/checkpoints/last.ckpt")[0] == 0
    assert_same_end("runs/version_2", "runs/version_0", 3)


@pytest.mark.long
def test_fsdp_under_lightnings_own_launcher_is_killed_while_saving_and_resumes_in_the_middle_of_an_epoch(
    words, project
):
    words += ["--trainer.strategy", "fsdp", "--trainer.devices", "2", "--data.batch_size", "1"]

    def start(*more, **environment):
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        return run_all([["-m", "mmrl", *words, *more]], "log.txt", project, **environment)

    statuses, printed = start()
    assert statuses == [0], printed
    assert start(MISHAP="while saving:3")[0] == [-signal.SIGKILL]
    assert len(list(Path("runs/version_1/checkpoints/last.ckpt").glob("shards-*"))) == 2
    assert start("--ckpt_path", "runs/version_1/checkpoints/last.ckpt")[0] == [0]
    assert_same_end("runs/version_2", "runs/version_0", 3)
    assert len(list(Path("runs/version_0/checkpoints/last.ckpt").glob("shards-*"))) == 1
    assert len(read_jsonl(Path("runs/version_0/completions.jsonl"))) == 6 * 2 * 3 + 3 * 4
    unbroken, resumed = (read_page(Path(f"runs/version_{number}/report.html")) for number in (0, 2))
    assert len(unbroken.find(".training")[0].find(".panel")) == 6
    assert resumed.find(".training") == unbroken.find(".training")


def test_slurms_signal_saves_and_requeues_and_the_job_then_resumes(words, mmrl, project, monkeypatch):
    mmrl(*words)
    (project / "scontrol").write_text('#!/bin/sh\necho "$@" > asked.txt\n')
    (project / "scontrol").chmod(0o755)
    job = {
        "SLURM_JOB_ID": "77",
        "SLURM_JOB_NAME": "train",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    }
    for name, value in {**job, "PATH": f"{project}:{os.environ['PATH']}", "MISHAP": "SIGUSR1:3"}.items():
        monkeypatch.setenv(name, value)
    status, printed = mmrl(*words)
    assert (status, Path("asked.txt").read_text()) == (0, "requeue 77\n")
    assert "Saved step 3" in printed
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert mmrl(*words)[0] == 0
    assert_same_end("runs/version_2", "runs/version_0", 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.batch_size 4", "the prompts in a batch, over all ranks was 2 and is 4"),
        ("--data.train data.jsonl", "the number of records was 8 and is 4"),
        ("--data.train other.jsonl", "the checksum of the records was"),
    ],
)
def test_resuming_on_other_data_is_rejected(words, mmrl, project, options, message):
    write_jsonl(project / "other.jsonl", read_jsonl(project / "eight.jsonl")[::-1])
    mmrl(*words, "--trainer.max_steps", "1")
    status, printed = mmrl(*words, *options.split(), "--ckpt_path", "runs/version_0/checkpoints/last.ckpt")
    assert status == 1
    assert message in printed
