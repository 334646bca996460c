"""Checkpoints and configs that release 0.1.0 wrote. What they hold is read here with torch alone."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForImageTextToText

from tests.helpers import ROOT, read_metrics
from tests.mmrl.scaling.launch import free_port, run_all

KINDS = ["plain", "lora", "sharded"]
ONE_RANK = ["--trainer.strategy", "auto", "--trainer.devices", "1", "--data.batch_size", "2"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


def stored(kind):
    """Each tensor of a checkpoint, as "weight/NAME" or "exp_avg/NAME" and the like."""
    path, shards = Path(kind, "last.ckpt"), {}
    checkpoint = torch.load(path / "meta.pt" if kind == "sharded" else path)
    if kind == "sharded":
        folder = path / checkpoint["shards"]
        listed = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        shards = {name: torch.empty(entry.size) for name, entry in listed.items()}
        dcp.load(shards, checkpoint_id=folder, no_dist=True)
    weights = checkpoint["state_dict"]
    found = {f"weight/{name}": shards.get(f"weight/{name}", values) for name, values in weights.items()}
    trained = [name for name in weights if (".lora_" in name if kind == "lora" else ".visual." not in name)]
    for (number, state), name in zip(checkpoint["optimizer_states"][0]["state"].items(), trained, strict=True):
        found |= {f"{key}/{name}": shards.get(f"optimizer/{number}/{key}", values) for key, values in state.items()}
        assert found[f"exp_avg/{name}"].any()
    return found


def resume(kind):
    run = ["--config", f"{kind}/config.yaml", "--ckpt_path", f"{kind}/last.ckpt", "--trainer.max_steps", "3"]
    return ["fit", *run, "--trainer.callbacks+=tests.release.arrival.Arrival"]


def assert_resumed(kind, ranks):
    for rank in range(ranks):
        step, arrived = torch.load(f"arrived.{rank}.pt")
        assert step == 2
        torch.testing.assert_close(arrived, stored(kind), rtol=0, atol=0)
    assert [row["step"] for row in read_metrics(Path("runs/version_0"))] == [3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_with_its_weights_optimiser_and_step(kind, mmrl):
    status, printed = mmrl(*resume(kind), *(ONE_RANK if kind == "sharded" else []))
    assert status == 0, printed
    assert_resumed(kind, ranks=1)


def test_the_sharded_run_resumes_on_two_ranks_as_its_config_says():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    statuses, printed = run_all([["-m", "mmrl", *resume("sharded")]], "log.txt", ".", PYTHONPATH=str(ROOT), **meeting)
    assert statuses == [0], printed
    assert_resumed("sharded", ranks=2)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_the_trained_weights(kind, mmrl):
    status, printed = mmrl("export", f"{kind}/last.ckpt", "out")
    assert status == 0, printed
    start, exported = (AutoModelForImageTextToText.from_pretrained(name).state_dict() for name in ("model", "out"))
    weights = {name.removeprefix("weight/policy.model."): values for name, values in stored(kind).items()}
    for name in [name for name in weights if name.endswith(".base_layer.weight") and name.startswith("model.")]:
        down, up = (weights[name.replace("base_layer", f"lora_{side}.default")] for side in "AB")
        weights[name] = weights[name] + 6 / 2 * up @ down  # alpha / rank
    expected = {name.replace(".base_layer", ""): values for name, values in weights.items()}
    torch.testing.assert_close(dict(exported), {name: expected[name] for name in start})
    assert max((exported[name] - start[name]).abs().max() for name in start) > 1e-3
