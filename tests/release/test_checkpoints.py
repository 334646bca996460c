"""Checkpoints and configs that release 0.1.0 wrote. What they hold is read here with torch alone."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from mmrl import GRPO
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


def start_ranks(*words):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    statuses, printed = run_all([["-m", "mmrl", *words]], "log.txt", ".", PYTHONPATH=str(ROOT), **meeting)
    assert statuses == [0], printed


def test_the_sharded_run_resumes_on_two_ranks_as_its_config_says():
    start_ranks(*resume("sharded"))
    assert_resumed("sharded", ranks=2)


def trained_weights(kind):
    weights = {name.removeprefix("weight/policy.model."): values for name, values in stored(kind).items()}
    for name in [name for name in weights if name.endswith(".base_layer.weight") and name.startswith("model.")]:
        down, up = (weights[name.replace("base_layer", f"lora_{side}.default")] for side in "AB")
        weights[name] = weights[name] + 6 / 2 * up @ down  # alpha / rank
    return {name.replace(".base_layer", ""): values for name, values in weights.items()}


def assert_same_weights(found, expected):
    found = dict(found)
    assert len(found) > 10
    torch.testing.assert_close(found, {name: expected[name] for name in found})


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_in_python_and_as_the_start_of_a_new_run(kind):
    with pytest.warns(UserWarning, match="format version 1"):
        opened = GRPO.load_from_checkpoint(f"{kind}/last.ckpt")
    started = GRPO(f"{kind}/last.ckpt")
    started.configure_model()
    for module in (opened, started):
        assert_same_weights(module.policy.named_weights(), trained_weights(kind))


def test_its_adapters_export_alone(mmrl):
    assert mmrl("export", "lora/last.ckpt", "out", "--adapter")[0] == 0
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained("model"), "out")
    assert_same_weights(model.merge_and_unload().state_dict(), trained_weights("lora"))


def test_new_adapters_on_a_stored_run_go_from_one_rank_to_two_and_back(mmrl):
    options = ["fit", "--config", "lora/config.yaml", "--model.model_name", "lora/last.ckpt", "--trainer.max_steps"]
    first, second = (f"runs/version_{number}/checkpoints/last.ckpt" for number in (0, 1))
    assert mmrl(*options, 1)[0] == 0
    two_ranks = ["--trainer.strategy", "fsdp", "--trainer.devices", "2", "--data.batch_size", "1"]
    start_ranks(*options, 2, "--ckpt_path", first, *two_ranks, "--trainer.callbacks+=tests.release.arrival.Arrival")
    adapters = torch.load(first)["state_dict"]
    assert all(".lora_" in name for name in [*adapters, *torch.load(f"{second}/meta.pt")["state_dict"]])
    arrived = torch.load("arrived.1.pt")[1]
    assert_same_weights({f"weight/{name}": values for name, values in adapters.items()}, arrived)
    base = {
        name.removeprefix("weight/policy.model.").replace(".base_layer", ""): values
        for name, values in arrived.items()
        if ".lora_" not in name
    }
    assert_same_weights(base, trained_weights("lora"))
    assert mmrl("export", second, "out")[0] == 0
    opened = GRPO.load_from_checkpoint(second, trust_checkpoint=True)
    assert_same_weights(opened.policy.named_weights(), AutoModelForImageTextToText.from_pretrained("out").state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_the_trained_weights(kind, mmrl):
    status, printed = mmrl("export", f"{kind}/last.ckpt", "out")
    assert status == 0, printed
    start, exported = (AutoModelForImageTextToText.from_pretrained(name).state_dict() for name in ("model", "out"))
    assert_same_weights(exported, trained_weights(kind))
    assert max((exported[name] - start[name]).abs().max() for name in start) > 1e-3
