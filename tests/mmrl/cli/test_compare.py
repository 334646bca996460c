import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, read_metrics
from tests.mmrl.comparison.folders import write_run
from tests.mmrl.pages.reading import MARKUP, read_page


def compared(mmrl, *words):
    status, printed = mmrl("compare", *words, "--json")
    assert status == 0, printed
    return json.loads(printed)


def test_real_runs_are_compared_with_their_later_tests(project, mmrl):
    sets = ["--data.val", "{b: data.jsonl, a: {path: data.jsonl, group_by: answer}}", "--data.test", "data.jsonl"]
    sets += ["--model.val_samples", 2, "--model.val_temperature", 1]
    for seed in (0, 1):
        assert mmrl("fit", "--config", "run.yaml", *sets, "--seed_everything", seed, "--run_name", "mine")[0] == 0
    given = [("--model.model_name", "runs/mine/version_0/checkpoints/last.ckpt"), ("--ckpt_path", "last")]
    for seed, checkpoint in enumerate(given):
        assert mmrl("test", "--config", f"runs/mine/version_{seed}/config.yaml", *checkpoint)[0] == 0
    assert mmrl("validate", "--config", "run.yaml", *sets, "--run_name", "untrained")[0] == 0

    results = compared(mmrl, "runs", "--baseline", "untrained")
    assert (results["benchmarks"], results["notes"]) == (["val/b", "val/a", "test"], [])
    untrained, mine = results["groups"]
    assert [run["continued_in"] for run in mine["runs"]] == [["runs/mine/version_2"], ["runs/mine/version_3"]]
    logged = [read_metrics(project / f"runs/mine/version_{seed}")[-1]["val/a/pass@1"] for seed in (0, 1)]
    score = mine["scores"]["val/a"]
    assert (score["values"], score["records"]) == (logged, 4)
    assert score["difference"]["mean"] == pytest.approx(score["mean"] - untrained["scores"]["val/a"]["mean"])
    assert not (project / "comparison.html").exists()


def test_a_run_of_the_last_release_joins_a_new_seed_of_its_config(tmp_path, monkeypatch, mmrl):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/stored", tmp_path / "stored"))
    assert mmrl("fit", "--config", "scored/config.yaml", "--seed_everything", 1)[0] == 0
    results = compared(mmrl, "scored", "runs")
    assert [group["options"] for group in results["groups"]] == [{}]  # else ADDED_DEFAULTS lacks a new option
    score = results["groups"][0]["scores"]["val"]
    assert (score["values"][0], score["records"]) == (read_metrics(Path("scored"))[-1]["val/pass@1"], 6)
    assert results["notes"] == []
    score = compared(mmrl, "scored", "--metric", "reward")["groups"][0]["scores"]["val"]
    assert (score["mean"], score["records"]) == (read_metrics(Path("scored"))[-1]["val/reward"], 6)


def test_users_text_stays_text_in_every_form(tmp_path, monkeypatch, mmrl):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "runs/a", [0, 1], top={"run_name": "a|b_c *50%* \\x\x1b"}, text=MARKUP)
    write_run(tmp_path / "runs/b", [1, 1], 0, "PEPO", top={"run_name": MARKUP}, text=MARKUP)
    status, printed = mmrl("compare", "runs", *(f"--out=out/c.{end}" for end in ("html", "md", "tex", "json")))
    assert status == 0, printed
    page = read_page(tmp_path / "out/c.html")
    (record,) = page.find(".disagreements")[0].find(".record")
    assert record.text.count(MARKUP) == 6
    assert MARKUP in page.find(".scores")[0].text
    assert "+50.0" in page.find(".scores")[0].text
    markdown, latex = ((tmp_path / f"out/c.{end}").read_text() for end in ("md", "tex"))
    assert markdown in printed
    assert r"| a\|b_c \*50%\* \\x\\x1b" in markdown
    assert "<script" not in markdown.replace(r"\<", "")
    assert r"a\textbar{}b\_c {*}50\%{*} \textbackslash{}x\textbackslash{}x1b" in latex
    assert json.loads((tmp_path / "out/c.json").read_text())["groups"][1]["name"] == MARKUP


@pytest.mark.parametrize(
    ("words", "message"),
    [(["absent"], "absent is not a folder"), (["."], "no run folder in ."), ([".", "--out", "a.pdf"], "must end in")],
)
def test_mistakes_are_named(words, message, tmp_path, monkeypatch, mmrl):
    monkeypatch.chdir(tmp_path)
    status, printed = mmrl("compare", *words)
    assert status == 1
    assert message in printed


def test_it_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, mmrl.cli.compare; sys.exit('torch' in sys.modules)"], check=True)
