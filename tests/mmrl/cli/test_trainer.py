import re

import pytest
import torch
import yaml

from tests.helpers import read_jsonl, read_metrics, write_jsonl


def test_fit_fills_the_run_folder_and_prints_the_scores(project, mmrl):
    status, printed = mmrl("fit", "--config", "run.yaml", "--model", "PEPO", "--model.rewards+", "Format")
    folder = project / "runs/version_0"
    assert status == 0
    assert {path.name for path in folder.iterdir()} == {
        "config.yaml",
        "metrics.csv",
        "completions.jsonl",
        "report.html",
        "scores.json",
        "checkpoints",
    }
    assert torch.load(folder / "checkpoints/last.ckpt")["global_step"] == 2

    rows = read_metrics(folder)
    train, val = ([row for row in rows if name in row] for name in ("train/reward", "val/pass@1"))
    assert ([row["step"] for row in train], [row["step"] for row in val]) == ([1, 2], [0, 1, 2])
    names = "reward reward/odd reward/format loss entropy grad_norm sampler_gap kl length truncated tied_groups"
    times = "step sample reward signals update"
    assert {*(f"train/{n}" for n in names.split()), *(f"time/{n}" for n in times.split())} <= set(train[0])

    lines = read_jsonl(folder / "completions.jsonl")
    first = [line for line in lines if (line["split"], line["step"]) == ("train", 1)]
    assert sorted(line["id"] for line in first) == sorted(["one", "none", "two", "unmarked"] * 3)
    assert sum(line["reward"] for line in first) / 12 == pytest.approx(train[0]["train/reward"])

    assert re.search(r"2/2 .*reward=[\d.]+, entropy=[\d.]+", printed)
    assert f"{val[0]['val/pass@1']:.3f} before training -> {val[-1]['val/pass@1']:.3f} after 2 steps" in printed
    assert "Run folder: runs/version_0" in printed


def test_the_saved_config_repeats_the_run_in_a_new_folder(project, mmrl):
    mmrl("fit", "--config", "run.yaml", "--model.optimizer", "SGD", "--model.optimizer.momentum", "0.9")
    assert yaml.safe_load((project / "runs/version_0/config.yaml").read_text())["format_version"] == 1
    assert mmrl("fit", "--config", "runs/version_0/config.yaml")[0] == 0
    first, second = (read_jsonl(project / f"runs/version_{n}/completions.jsonl") for n in (0, 1))
    assert first == second
    assert (
        torch.load("runs/version_1/checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.9
    )


@pytest.mark.parametrize("options", [[], ["--data.val", "null", "--trainer.check_val_every_n_epoch", "null"]])
def test_a_run_that_ends_between_validations_keeps_its_last_update(project, mmrl, options):
    words = ["--data.batch_size", "1", "--trainer.max_steps", "3", "--trainer.val_check_interval", "2", *options]
    assert mmrl("fit", "--config", "run.yaml", *words)[0] == 0
    assert torch.load("runs/version_0/checkpoints/last.ckpt")["global_step"] == 3
    validated = [row["step"] for row in read_metrics(project / "runs/version_0") if "val/reward" in row]
    assert validated == ([] if options else [0, 2, 3])


def test_validate_test_and_predict_use_the_checkpoint(project, mmrl):
    mmrl("fit", "--config", "run.yaml", "--model.learning_rate", "0.05")
    trained = read_jsonl(project / "runs/version_0/completions.jsonl")
    before, after = ([a["completion"] for a in trained if (a["split"], a["step"]) == ("val", step)] for step in (0, 2))
    assert before != after
    again = ["--config", "runs/version_0/config.yaml", "--ckpt_path", "runs/version_0/checkpoints/last.ckpt"]
    for number, (command, prefix) in enumerate([("validate", "val"), ("test", "test")], 1):
        assert mmrl(command, *again, "--data.test", "data.jsonl")[0] == 0
        assert [a["completion"] for a in read_jsonl(project / f"runs/version_{number}/completions.jsonl")] == after
        assert f"{prefix}/pass@1" in read_metrics(project / f"runs/version_{number}")[0]
    assert mmrl("predict", *again)[0] == 0
    assert [line["completions"][0] for line in read_jsonl(project / "runs/version_3/predictions.jsonl")] == after
    assert mmrl("validate", "--config", "runs/version_1/config.yaml", "--ckpt_path", "null")[0] == 0
    assert [a["completion"] for a in read_jsonl(project / "runs/version_4/completions.jsonl")] == before


def test_another_logger_is_added_to_the_run_folder_and_does_not_replace_it(project, mmrl):
    assert (
        mmrl("fit", "--config", "run.yaml", "--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", "own")[0] == 0
    )
    assert read_metrics(project / "runs/version_0") == read_metrics(project / "own/lightning_logs/version_0")


def test_sft_fills_the_run_folder_too(project, mmrl):
    turns = [[{"role": "user", "content": f"{n} + 1?"}, {"role": "assistant", "content": f"{n + 1}"}] for n in range(4)]
    write_jsonl(project / "data.jsonl", [{"messages": each} for each in turns])
    config = yaml.safe_load((project / "run.yaml").read_text())
    del config["model"]["group_size"]
    (project / "run.yaml").write_text(yaml.safe_dump(config))
    status, printed = mmrl("fit", "--model", "SFT", "--config", "run.yaml", "--model.learning_rate", "1e-2")
    assert status == 0, printed
    folder = project / "runs/version_0"
    before, _, after = (row["val/loss"] for row in read_metrics(folder) if "val/loss" in row)
    assert after < before
    assert f"{before:.3f} before training -> {after:.3f} after 2 steps" in printed
    assert re.search(r"2/2 .*loss=[\d.]+", printed)
    assert {line["split"] for line in read_jsonl(folder / "completions.jsonl")} == {"val"}
    assert all((folder / name).is_file() for name in ("report.html", "scores.json", "checkpoints/last.ckpt"))
