"""A save that finds no room. A limit on the size of files stands in for the disk."""

import shutil
from pathlib import Path

import pytest

from mmrl.scaling.checkpoints import read_checkpoint
from tests.helpers import ROOT
from tests.mmrl.scaling.launch import free_port, run_all

FILL = """
import os, resource, signal
from lightning.pytorch import Callback

class Fill(Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        rank, size = map(int, os.environ["FULL"].split())
        if trainer.global_step == 2 and trainer.global_rank == rank:
            checkpoint["padding"] = "x" * size
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
"""


@pytest.mark.parametrize(
    ("strategy", "rank_and_size"),
    [("ddp", "0 50000"), ("fsdp", "1 50000"), ("fsdp", "0 1000000")],
    ids=["a file", "a shard", "the index"],
)
def test_one_message_and_the_last_checkpoint_stands_alone(strategy, rank_and_size, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))
    Path("fill.py").write_text(FILL)
    options = f"""--config sharded/config.yaml --trainer.strategy {strategy} --trainer.enable_progress_bar false
    --model.rewards [ExactAnswer] --trainer.callbacks+ fill.Fill
    --trainer.callbacks+ LastCheckpoint --trainer.callbacks.every_n_steps 1"""
    meeting = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} --start-method fork --run-path"
    command = ["-m", "torch.distributed.run", *meeting.split(), ROOT / "mmrl/__main__.py", "fit", *options.split()]
    statuses, printed = run_all([command], "log.txt", ".", FULL=rank_and_size)
    assert statuses == [1], printed
    assert "mmrl: error: Cannot write the checkpoint" in printed
    assert "]: Traceback" not in printed
    folder = Path("runs/version_0/checkpoints")
    assert read_checkpoint(folder / "last.ckpt")["global_step"] == 1
    left = sorted(path.name.partition("-")[0] for path in [*folder.glob("*"), *folder.glob("*/*")])
    assert left == (["last.ckpt"] if strategy == "ddp" else ["last.ckpt", "meta.pt", "shards"])
