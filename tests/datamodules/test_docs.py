import inspect
import re
import shlex

import pytest
from mmrl.datamodules import ImageDataModule
from mmrl.datamodules.layouts.fields import FIELDS

from mmrl.cli.trainer import TrainerCLI
from tests.helpers import ROOT, doc_commands, doc_examples, picture

DATA, MIGRATING = ((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("data", "migrating"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Those that the two pages name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    picture(0, 640, 480).save("shelf.png")
    for name, text in {
        "train.jsonl": doc_examples("data.md", "json")[0] * 16,
        "val.jsonl": doc_examples("data.md", "json")[0],
        "own.csv": "query,figure,label\nWhat is it?,shelf.png,a shelf\n",
        "score.py": "def compute_score(reward_inputs):\n    return [{'overall': 1} for _ in reward_inputs]\n",
        "math.jinja": "{{ content | trim }} Think first.",
    }.items():
        (tmp_path / name).write_text(text)


def test_every_option_and_role_is_on_the_page():
    assert [name for name in [*inspect.signature(ImageDataModule).parameters, *FIELDS] if f"`{name}`" not in DATA] == []


@pytest.mark.parametrize("example", doc_examples("data.md", "yaml"), ids=["columns", "mixing", "template"])
def test_the_config_examples(example, mmrl, tmp_path, tiny):
    (tmp_path / "run.yaml").write_text(example)
    status, printed = mmrl("check", "--config", "run.yaml", "--model.model_name", tiny(), "--workers", 0)
    assert status == 0, printed
    assert "no answer" not in printed


@pytest.mark.parametrize("words", doc_commands("data.md") + doc_commands("migrating.md"), ids=" ".join)
def test_the_commands(words, mmrl, tiny):
    small = ["--model.model_name", tiny("smolvlm"), "--model.max_new_tokens", 2, "--model.group_size", 2]
    short = ["--trainer.max_steps", 1, "--trainer.accelerator", "cpu", "--data.num_workers", 0]
    status, printed = mmrl(*words, *(small + short) * (words[0] == "fit" or "--config" in words))
    assert status == 0, printed


def test_the_output_of_check(mmrl, tmp_path):
    record = doc_examples("data.md", "json")[0]
    lines = [record, record.replace("<image>", "<image><image>"), '{"problem": "Two and two?", "answer": 4}\n']
    (tmp_path / "train.jsonl").write_text("".join(lines))
    assert mmrl("check", "train.jsonl") == (1, doc_examples("data.md", "text")[0])


def test_the_python_example(capsys):
    exec(doc_examples("data.md", "python")[0], {})
    assert capsys.readouterr().out == "16 How many jars are on the shelf? 4 (640, 480)\n"


class Parsed(Exception):
    pass


def test_the_command_line_takes_every_option_that_other_trainers_options_map_to(tmp_path, monkeypatch):
    def stop(cli):
        raise Parsed(cli.config.fit)

    monkeypatch.setattr(TrainerCLI, "before_instantiate_classes", stop)
    (tmp_path / "last.ckpt").touch()
    words = shlex.split(" ".join(re.findall(r"`(--[^`]+)`", MIGRATING)))
    with pytest.raises(Parsed) as parsed:
        TrainerCLI("fit", words)
    (config,) = parsed.value.args
    assert (config.model.init_args.minibatches, config.data.init_args.fps) == (4, 2)
