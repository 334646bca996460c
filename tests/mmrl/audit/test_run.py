"""Budgets, resuming, the files, and the command."""

import json
import warnings

import pytest
import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, SFT, Teacher
from mmrl.audit import audit
from mmrl.cli import main
from mmrl.credit import EGSPOCredit, MonteCarloCredit, PositionCredit, TEMPOCredit
from mmrl.distillation import OPDCredit
from mmrl.rewards import Format, Reward
from mmrl.utils.errors import ConfigError
from tests.helpers import doc_commands, doc_examples, picture, sample, write_jsonl
from tests.mmrl.audit.toy import toy_data, toy_module

SMALL = {"records": 4, "completions": 2, "branches": 4, "progress": False}


@pytest.fixture(scope="module")
def module(tiny):
    return toy_module(tiny("llama"))


def run(module, out, data=None, **options):
    return audit(module, data or toy_data(6), **{"credit": [PositionCredit()], "out": out, **SMALL, **options})


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_a_budget_or_an_interrupt_stops_it_and_resuming_is_exact(module, tmp_path, monkeypatch):
    calls, branch, stop_at = [], module.sampler.branch, [0]

    def counted(*arguments):
        calls.append(None)
        if len(calls) == stop_at[0]:
            raise KeyboardInterrupt
        return branch(*arguments)

    monkeypatch.setattr(module.sampler, "branch", counted)
    whole, out = run(module, tmp_path / "whole"), tmp_path / "parts"
    needed, budget = len(calls), whole.sampled_tokens // 4
    part = run(module, out, budget=budget)
    assert (part.stopped, whole.stopped) == ("budget", None)
    assert budget <= part.sampled_tokens < whole.sampled_tokens / 2
    stop_at[0] = len(calls) + 3  # within the second completion after those
    with pytest.raises(KeyboardInterrupt):
        run(module, out)
    left = json.loads((out / "audit.json").read_text())
    assert (left["stopped"], len(left["completions"])) == ("interrupted", len(part.completions) + 1)
    run(module, out)
    assert files(out) == files(tmp_path / "whole")
    assert run(module, out, budget=budget).as_json() == part.as_json()
    assert list(run(module, out, credit=[TEMPOCredit()]).scores) == ["TEMPOCredit"]
    assert len(calls) == 2 * needed + 1  # nothing was sampled twice but the call that was interrupted


def test_a_folder_of_other_settings_weights_data_or_files_is_refused(module, tiny, tmp_path):
    run(module, tmp_path, records=1)
    before, changed = files(tmp_path), toy_module(tiny("llama"))
    with torch.no_grad():
        changed.policy.model.get_decoder().norm.weight.add_(0.01)
    for message, other, options in [
        ("branches was 4, and is now 6", module, {"branches": 6}),
        ("temperature was 0.3", toy_module(tiny("llama"), temperature=1.0), {}),
        ("weights was", changed, {}),
        ("another prompt or answer for", module, {"data": ImageDataModule([sample("Other?")] * 6)}),
    ]:
        with pytest.raises(ConfigError, match=message):
            run(other, tmp_path, **options)
    assert files(tmp_path) == before
    with pytest.raises(ConfigError, match="is no audit's folder"):
        run(module, tmp_path / "records")
    (tmp_path / "records" / "0.json").write_text("{")
    with pytest.raises(ConfigError, match=r"0\.json is not as an audit wrote it"):
        run(module, tmp_path)
    (tmp_path / "settings.json").write_text('{"format_version": 99}')
    with pytest.raises(ConfigError, match="Upgrade mmrl"):
        run(module, tmp_path)


class Never(Reward):
    def score(self, completion):
        return 0.0


def test_tied_groups_are_not_branched_and_the_report_says_so(tiny, tmp_path):
    report = run(toy_module(tiny("llama"), rewards=[Never()]), tmp_path)
    assert (report.tied, report.sampled_tokens, report.scores) == (4, 4 * 4 * 5, {})
    assert "Every group tied" in report.as_text()
    assert "Every group tied" in (tmp_path / "audit.html").read_text()


def test_records_without_a_verdict_are_not_called_tied(tiny):
    silent = type("Silent", (Reward,), {"score": lambda *_: None})()
    text = run(toy_module(tiny("llama"), rewards=[silent]), None).as_text()
    assert "No reward judged 4 of the records" in text
    assert "Every group tied" not in text


def test_rules_that_sample_or_measure_claim_the_same_of_a_stored_group(module, tmp_path):
    options = {"credit": [MonteCarloCredit(1, 2), EGSPOCredit()], "records": 2, "completions": 1}
    first, again = (run(module, tmp_path, **options).as_json() for _ in range(2))
    assert first["completions"]
    assert first == again


def test_a_rule_may_read_the_configs_teacher(module, tiny):
    taught = toy_module(tiny("llama"), teacher=Teacher(hint="It is {{ answer }}."))
    first = run(taught, None, credit=[OPDCredit()], records=2).completions[0]
    assert first.claimed["OPDCredit"].std() > 0
    with pytest.raises(ConfigError, match="OPDCredit needs a teacher"):
        run(module, None, credit=[OPDCredit()])


def test_what_cannot_be_audited_is_refused_before_any_weights_load():
    for message, module in [
        ("Set --model GRPO", SFT("unused")),
        ("cannot branch episodes", GRPO("unused", tools=["CropImage"])),
        ("no reward judges that", GRPO("unused", rewards=[Format()])),
    ]:
        with pytest.raises(ConfigError, match=message):
            run(module, None)


MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def marked(project):
    records = [{"problem": f"<image>{MARKUP} {n}", "images": ["0.png"], "answer": MARKUP} for n in range(4)]
    picture(0, 28, 28).save(project / "0.png")
    write_jsonl(project / "data.jsonl", records)
    return project


FEW = ["--records", "2", "--completions", "1", "--branches", "2"]


def test_the_commands_of_the_docs(marked, capsys):
    (marked / "my_credit.py").write_text(doc_examples("audit.md", "python")[0])
    every, chosen = ([word.replace("quickstart", "run.yaml") for word in words] for words in doc_commands("audit.md"))
    with warnings.catch_warnings(action="ignore"):
        main([*every, *FEW])
    printed = capsys.readouterr()
    assert all(name in printed.out for name in ("Noise ceiling", "Random credit", "PEPOCredit", "MonteCarloCredit"))
    assert "2/2" in printed.err  # the progress bar
    (page,) = marked.rglob("audit.html")
    assert MARKUP not in page.read_text()
    assert "&lt;script&gt;alert(1)" in page.read_text()
    assert "GiGPOCredit needs episodes" in page.read_text()
    main([*chosen, *FEW])
    found = json.loads(capsys.readouterr().out)
    assert found == json.loads(page.with_suffix(".json").read_text())
    assert (found["format_version"], set(found["scores"])) == (1, {"PEPOCredit", "VPPOCredit", "Surprisal"})
    for each in found["completions"]:
        assert len(each["tokens"]) == len(each["true_credit"]) == len(each["claimed"]["Surprisal"])
        assert sum(each["true_credit"]) == pytest.approx(each["values"][-1] - each["values"][0])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--branches 3", "--branches must be even"),
        ("--budget 0", "--budget must be at least 1"),
        ("--out run.yaml", "is a file"),
        ("--credit PEPOCredt", "Did you mean PEPOCredit?"),
        ("--credit CoRTCredit", "CoRTCredit needs records with a 'rubric' column"),
        ("--recrods 3", "Did you mean --records?"),
        ("--ckpt_path last", "as --model.model_name"),
    ],
)
def test_bad_options(project, mmrl, words, message):
    status, printed = mmrl("audit", "--config", "run.yaml", *words.split())
    assert status == 1
    assert message in printed
    assert not (project / "runs").exists()
