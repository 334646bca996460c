"""What reaches TensorBoard and Weights & Biases, read back from the files that the real libraries write offline."""

import html
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.helpers import doc_examples, read_jsonl, read_metrics, write_jsonl

QUESTION = "Is <think> *a* | [b](c) &amp; `d`\nthe same?"
COLUMNS = ["step", "id", "question", "answer", "completion", "reward", "advantage"]
FOLDER = Path("runs/a/version_0")


@pytest.fixture
def fit(project, mmrl):
    """Trains with a logger, and gives the first step's lines of completions.jsonl."""
    write_jsonl(project / "data.jsonl", [{"id": f"r{n}", "problem": QUESTION, "answer": "1"} for n in range(2)])

    def run(logger, **arguments):
        given = json.dumps({"class_path": logger, "init_args": {"save_dir": "logs", **arguments}})
        options = "--data.batch_size 2 --model.learning_rate 0.003 --run_name a --seed_everything 7"
        status, printed = mmrl("fit", "--config", "run.yaml", *options.split(), "--trainer.logger", given)
        assert status == 0, printed
        return [
            line for line in read_jsonl(FOLDER / "completions.jsonl") if (line["split"], line["step"]) == ("train", 1)
        ]

    return run


@pytest.fixture
def wandb(project, monkeypatch):
    """Offline, with no error reports and no probing of the machine."""
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(project / "wandb_home"))
    wandb = pytest.importorskip("wandb")
    off = dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git"], True)
    wandb.setup(wandb.Settings(mode="offline", console="off", **off))
    yield wandb
    wandb.teardown()


def test_tensorboard(fit):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

    lines = fit("TensorBoardLogger")
    events = EventAccumulator("logs/lightning_logs/version_0", {"tensors": 0}).Reload()
    rewards = {row["step"]: row["train/reward"] for row in read_metrics(FOLDER) if "train/reward" in row}
    assert {each.step: each.value for each in events.Scalars("train/reward")} == pytest.approx(rewards)

    shown = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]).hparams
    numbers = ("learning_rate", "group_size", "seed_everything", "data/batch_size", "trainer/max_steps")
    assert [shown[name].number_value for name in numbers] == [0.003, 3, 7, 2, 2]
    assert [shown[name].string_value for name in ("method", "run_name")] == ["GRPO", "a"]

    assert [each.step for each in events.Tensors("val/completions/text_summary")] == [0, 1, 2]
    [table] = events.Tensors("train/completions/text_summary")
    page = markdown_to_safe_html(table.tensor_proto.string_val[0])  # as TensorBoard renders it
    cells = [html.unescape(cell.replace("<br>", "\n")) for cell in re.findall(r"<td>(.*?)</td>", page, re.DOTALL)]
    assert (table.step, re.findall(r"<th>(.*?)</th>", page)) == (1, COLUMNS)
    assert cells[2::7] == [QUESTION] * 6
    assert list(zip(cells[1::7], map(float, cells[5::7]), strict=True)) == [
        (each["id"], each["reward"]) for each in lines
    ]


def test_weights_and_biases(fit, wandb):
    lines = fit("WandbLogger", offline=True)
    config, media = dict(wandb.run.config), Path(wandb.run.dir, "media/table")
    wandb.finish()
    assert [config[name] for name in ("learning_rate", "group_size", "seed_everything", "method")] == [
        0.003,
        3,
        7,
        "GRPO",
    ]
    assert (config["data"]["batch_size"], config["rewards"]) == (2, ["my_rewards.py:odd"])

    assert len(list(media.glob("val/completions*.json"))) == 3
    [table] = (json.loads(path.read_text()) for path in media.glob("train/completions*.json"))
    assert table["columns"] == COLUMNS
    for row, line in zip(table["data"], lines, strict=True):
        assert row[:4] + row[5:] == [line[name] for name in COLUMNS if name != "completion"]
        assert row[4] == line["completion"] or not line["completion"].isprintable()


def test_any_other_logger_gets_the_hyperparameters(fit):
    fit("CSVLogger")
    logged = yaml.safe_load(Path("logs/lightning_logs/version_0/hparams.yaml").read_text())
    assert (logged["learning_rate"], logged["data"]["train"], logged["method"]) == (0.003, "data.jsonl", "GRPO")


def test_the_example_of_the_docs(project, mmrl):
    pytest.importorskip("tensorboard")
    Path("more.yaml").write_text(doc_examples("runs.md", "yaml")[0])
    status, printed = mmrl("fit", "--config", "run.yaml", "--config", "more.yaml", "--data.val", "null")
    assert status == 0, printed
    assert [row["step"] for row in read_metrics(project / "runs/version_0") if "lr-AdamW" in row] == [1, 2]
