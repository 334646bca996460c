"""The README, and the pages that have no tests beside their code."""

import json
import re
import shlex
import tomllib
from pathlib import Path
from string import Template

import pytest

from mmrl.cli.trainer import TrainerCLI
from mmrl.samplers import VLLMSampler
from tests.datamodules.clips import write_clip
from tests.helpers import ROOT, SMOLVLM2, doc_commands, doc_examples, picture, read_metrics

README = "../README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = "--model.max_new_tokens 2 --data.num_workers 0 --trainer.max_steps 1 --trainer.accelerator cpu".split()  # noqa: SIM905


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")


def test_the_readmes_own_run(project, mmrl, tiny):
    Path("shapes").mkdir()
    picture(0).save("shapes/1.png")
    Path("train.jsonl").write_text(doc_examples(README, "json")[0] * 8)
    check, fit = doc_commands(README)
    assert mmrl(*check)[0] == 0
    assert mmrl(*fit, "--model.model_name", tiny(), *SHORT)[0] == 0
    assert Path("runs/version_0/report.html").is_file()


def test_the_training_page(project, mmrl, tiny):
    Path("more.yaml").write_text(doc_examples("training.md", "yaml")[0] + doc_examples("scaling.md", "yaml")[1])
    assert mmrl("fit", "--config", "run.yaml", "--config", "more.yaml")[0] == 0
    for words in doc_commands("training.md"):
        assert mmrl(*words)[0] in (0, None), words
    assert Path("my-model/config.json").is_file()
    exec(doc_examples("training.md", "python")[0].replace(SMOLVLM2, tiny("smolvlm")), {})


def test_the_tutorial(project, mmrl, tiny):
    Path("tutorial.yaml").write_text(doc_examples("tutorial.md", "yaml")[0])
    warm_start, validate, compare = doc_commands("tutorial.md")[:3]
    short = [*SHORT, "--data.val_batch_size", 4, "--trainer.limit_val_batches", 1, "--model.processor_kwargs", "null"]
    assert mmrl(*warm_start, "--model.model_name", tiny("smolvlm"), *short)[0] == 0
    loop = doc_examples("tutorial.md", "bash")[1].replace("\\\n", "")
    values = {"START": re.match("START=(.*)", loop)[1], "METHOD": "PEPO", "SEED": 0}
    assert mmrl(*Template(re.search("mmrl (.*)", loop)[1]).substitute(values).split(), *short)[0] == 0
    assert "drop_hidden" in mmrl(*validate)[1]
    status, printed = mmrl(*compare)
    assert status == 0, printed
    assert re.search(r"\| warm-start .*\n\| PEPO .*\| +[+-]\d", printed)


def test_the_sft_page(project, mmrl, tiny):
    Path("chats.jsonl").write_text(doc_examples("sft.md", "json")[0] * 8)
    Path("train.jsonl").write_text(Path("data.jsonl").read_text() * 2)
    sft, rl, predict, keep = doc_commands("sft.md")
    for words in ([*sft, "--model.model_name", tiny(), *SHORT], [*rl, *SHORT], predict):
        assert mmrl(*words)[0] == 0, words
    assert " truncated" in mmrl(*keep)[1]


def test_the_evaluation_page(project, mmrl):
    Path("more.yaml").write_text(doc_examples("evaluation.md", "yaml")[0])
    record = json.dumps({"problem": "Which?", "images": ["0.png"], "answer": "1", "subject": "Physics"})
    for name in ("mathvista.json", "mmmu.jsonl", "ocr.jsonl"):
        Path(name).write_text(record)
    status, printed = mmrl("fit", "--config", "run.yaml", "--config", "more.yaml", *SHORT)
    assert status == 0, printed
    named = set(re.findall(r"`(val/(?!Physics)[\w/@]+)`", (ROOT / "docs/evaluation.md").read_text("utf-8")))
    assert len(named) == 3
    assert named <= read_metrics(project / "runs/version_0")[-1].keys()


def test_the_video_page(project, mmrl, tiny, capsys):
    Path("clips").mkdir()
    for name in "78":
        write_clip(f"clips/{name}.mp4", count=32, rate=1)
    for seed, name in enumerate("abc"):
        picture(seed).save(f"{name}.png")
    Path("clips.jsonl").write_text(doc_examples("video.md", "json")[0])
    Path("video.yaml").write_text(doc_examples("video.md", "yaml")[0])
    assert mmrl("fit", "--config", "video.yaml", "--model.model_name", tiny(), "--data.batch_size", 3, *SHORT)[0] == 0
    assert "train/key_tokens" in read_metrics(project / "runs/version_0")[0]
    exec(doc_examples("video.md", "python")[0], {})
    assert capsys.readouterr().out == "(4, 64, 96, 3) [0.0, 10.0, 21.0, 31.0]\n"


def test_the_scaling_page(project):
    Path("more.yaml").write_text(doc_examples("scaling.md", "yaml")[0])
    [[_, *words]] = doc_commands("scaling.md")
    trainer = TrainerCLI(None, [*words, "--config", "more.yaml"]).trainer
    assert (trainer.num_devices, trainer.strategy.shard_size) == (8, 16)


def test_the_torchrun_command_agrees_with_its_recipe(project):
    launcher, _, words = doc_examples("scaling.md", "bash")[1].partition(" -m mmrl fit ")
    trainer = TrainerCLI(None, [*words.split(), "--trainer.accelerator", "cpu"]).trainer
    assert f"--nnodes {trainer.num_nodes} --nproc-per-node {trainer.num_devices} " in launcher


def test_the_command_of_the_credit_page(project, mmrl, tiny):
    [words] = doc_commands("credit.md")
    data = ["--data.train", "data.jsonl", "--data.val", "null", "--data.test", "null"]
    assert mmrl(*words, "--model.model_name", tiny("smolvlm"), *data, *SHORT)[0] == 0


def test_the_commands_that_make_the_credit_image(project, mmrl, tiny):
    exec(shlex.split(doc_examples("seeing-credit.md", "bash")[0])[2], {})
    [words] = doc_commands("seeing-credit.md")
    assert mmrl(*words, "--model", tiny("smolvlm"), "--json", "credit.json")[0] == 0
    found = json.loads(Path("credit.json").read_text())
    assert set(re.findall(r'"(\w+)":', doc_examples("seeing-credit.md", "text")[0])) == {
        *found,
        *found["signals"],
        *found["credit"],
    }


def test_the_commands_of_the_vllm_page(project):
    [[_, *words]] = doc_commands("vllm.md")
    assert isinstance(TrainerCLI(None, [*words, "--trainer.accelerator", "cpu"]).model.sampler, VLLMSampler)
    extra = re.search(r"pip install '\.\[(\w+)\]'", doc_examples("vllm.md", "bash")[0])[1]
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
