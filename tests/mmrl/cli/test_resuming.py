"""Named runs, several seeds, and which run ``--ckpt_path last`` goes on with."""

import fcntl
import os
import re
from pathlib import Path

import pytest
import yaml

from mmrl.cli.recipes import recipes
from tests.helpers import read_jsonl, read_metrics, write_jsonl

FIT = "fit --config run.yaml --data.val null --trainer.max_steps 1 --model.max_new_tokens 2 --ckpt_path last"


def steps(folder):
    return [row["step"] for row in read_metrics(Path(folder))]


def test_each_seed_of_a_named_run_has_its_own_folder_and_goes_on_there(project, mmrl):
    def fit(options):
        status, printed = mmrl(*FIT.split(), "--run_name", "1e-3", *options.split())
        assert status == 0, printed
        return printed

    root = Path("runs/1e-3")
    fit("--seed_everything 0")
    fit("--seed_everything 1")
    assert read_jsonl(root / "version_0/completions.jsonl") != read_jsonl(root / "version_1/completions.jsonl")
    fit("--seed_everything 1")  # finished already
    older = (root / "version_0/checkpoints/last.ckpt").read_bytes()
    assert "superseded" not in fit("--seed_everything 0 --trainer.max_steps 2")
    (root / "version_0/checkpoints/last.ckpt").write_bytes(older)
    fit("--seed_everything 0 --trainer.max_steps 2")
    (aside,) = root.glob("version_0/superseded/*")
    assert (steps(aside), {line["step"] for line in read_jsonl(aside / "completions.jsonl")}) == ([1, 2], {2})
    assert {folder.name: steps(folder) for folder in root.iterdir()} == {"version_0": [1, 2], "version_1": [1]}
    config = yaml.safe_load((root / "version_0/config.yaml").read_text())
    assert (config["run_name"], config["trainer"]["max_steps"]) == ("1e-3", 2)

    status, printed = mmrl("validate", *FIT.split()[1:], "--run_name", "1e-3", "--model.group_size", "2")
    assert (status, "differs in model.group_size" in printed) == (1, True), printed
    assert mmrl("validate", *FIT.split()[1:], "--run_name", "1e-3", "--data.val", "data.jsonl")[0] == 0
    assert "version_0/checkpoints/last.ckpt" in (root / "version_2/scores.json").read_text()


def test_a_run_does_not_go_on_while_it_is_running_or_after_one_answer_in_320_is_edited(project, mmrl):
    records = [{"problem": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(320)]
    write_jsonl(project / "data.jsonl", records)
    assert mmrl(*FIT.split())[0] == 0
    longer, config = [*FIT.split(), "--trainer.max_steps", "2"], Path("runs/version_0/config.yaml").read_text()

    held = os.open("runs/version_0", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    status, printed = mmrl(*longer)
    os.close(held)
    assert (status, "is still going" in printed) == (1, True), printed

    records[162]["answer"] = "164"
    write_jsonl(project / "data.jsonl", records)
    status, printed = mmrl(*longer)
    assert (status, "its data have changed: the checksum of every record" in printed) == (1, True), printed
    assert (steps("runs/version_0"), Path("runs/version_0/config.yaml").read_text()) == ([1], config)


@pytest.mark.parametrize(
    ("options", "message"),
    [("--run_name ../up", "leads out of runs"), ("--trainer.logger false", "Give the checkpoint's path")],
)
def test_options_under_which_no_run_folder_can_be_found(project, mmrl, options, message):
    status, printed = mmrl(*FIT.split(), *options.split())
    assert (status, message in printed) == (1, True), printed


def test_the_slurm_script_asks_for_the_last_checkpoint():
    assert re.search(r"^srun .* --ckpt_path last ", recipes()["two-nodes"].with_suffix(".sbatch").read_text(), re.M)
