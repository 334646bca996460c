"""Which folders are one run, and which runs are one experiment."""

import json
import shutil
from pathlib import Path

import pytest

from mmrl.comparison.results import compare
from tests.mmrl.comparison.folders import write_run, write_test

LAST = "checkpoints/last.ckpt"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(results, benchmark):
    return [group["scores"].get(benchmark, {}).get("values") for group in results["groups"]]


def test_a_keyword_argument_that_is_false_differs_from_one_that_is_not_given():
    write_run(Path("runs/a"), [1, 1], 0, chat_template_kwargs=None)
    write_run(Path("runs/b"), [0, 0], 1, chat_template_kwargs={"enable_thinking": False})
    assert [group["name"] for group in compare([Path("runs")])["groups"]] == ["GRPO", "enable_thinking=false"]


def test_long_names_keep_only_enough_options_to_tell_them_apart():
    many = {f"option_{number}": 1 for number in range(12)}
    write_run(Path("runs/a"), [1], **many)
    write_run(Path("runs/b"), [1], 0, "PEPO", **dict.fromkeys(many, 2))
    write_run(Path("runs/c"), [1], 0, "PEPO", **dict.fromkeys(many, 2) | {"option_7": 3})
    groups = compare([Path("runs")])["groups"]
    assert [each["name"] for each in groups] == ["GRPO, option_7=1, …", "PEPO, option_7=2, …", "PEPO, option_7=3, …"]
    assert set(groups[0]["options"]) == {"model", *(f"model.{name}" for name in many)}


@pytest.mark.parametrize("elsewhere", ["sft/version_0", "3b/pepo/version_0"])
def test_a_run_is_not_given_the_scores_of_another_whose_path_ends_alike(elsewhere):
    write_run(Path("7b/pepo/version_0"), [1, 1])
    write_test(Path("7b/pepo/version_1"), [0, 0], f"{elsewhere}/{LAST}")
    assert values(compare([Path("7b")]), "test") == [None, [0]]


@pytest.mark.parametrize("checkpoint", ["runs/version_0/{}", "runs/version_0/{}/", "../p/runs/version_0/{}"])
def test_scores_stay_with_their_run_in_copies_of_two_projects(checkpoint):
    for verdict, (name, method) in enumerate({"one": "GRPO", "two": "PEPO"}.items()):
        write_run(Path("runs/version_0"), [1, 1], 0, method)
        write_test(Path("runs/version_1"), [verdict] * 2, checkpoint.format(LAST))
        shutil.move("runs", name)
    assert values(compare([Path()]), "test") == [[0], [1]]


def test_runs_that_went_on_in_their_own_folders_do_not_swallow_each_other():
    for root in ("a", "b"):
        folder = write_run(Path(root, "pepo/version_0"), [1, 0], top={"ckpt_path": "last"})
        saved = {"checkpoint": f"{folder}/{LAST}", "scores": [{"category": "🙂"}]}
        (folder / "scores.json").write_text(json.dumps(saved))
    results = compare([Path()])
    assert values(results, "val") == [[0.5]]
    assert ["has the options and seed of" in note for note in results["notes"]] == [True]


def test_a_requeued_run_is_joined_and_a_resumed_one_that_cannot_be_is_named():
    write_run(Path("runs/version_0"), [0, 0], last=3)
    write_run(Path("runs/version_1"), [0, 1], steps=9, last=6, top={"ckpt_path": f"runs/version_0/{LAST}"})
    requeued = write_run(Path("runs/version_2"), [1, 1], steps=5)
    (requeued / "scores.json").write_text(json.dumps({"checkpoint": f"runs/version_1/{LAST}"}))
    write_test(Path("runs/version_3"), [1, 0], f"{requeued}/{LAST}")
    results = compare([Path("runs")])
    assert (values(results, "val"), values(results, "test"), results["notes"]) == ([[1]], [[0.5]], [])
    write_run(Path("runs/version_4"), [1, 1], top={"ckpt_path": f"runs/version_0/{LAST}"}, learning_rate=1.0)
    (note,) = compare([Path("runs")])["notes"]
    assert note.startswith(f"runs/version_4 resumed runs/version_0/{LAST}")


def test_tests_of_two_methods_are_not_taken_for_seeds_when_their_runs_are_not_given():
    for number, method in enumerate(["GRPO", "GRPO", "PEPO"]):
        run = write_run(Path(f"runs/version_{number}"), [1, 1], number, method)
        write_test(Path(f"tests/version_{number}"), [number // 2] * 2, run / LAST)
    results = compare([Path("tests")])
    assert (values(results, "test"), results["notes"]) == ([[0, 0], [1]], [])
    assert [group["name"] for group in results["groups"]] == ["model=GRPO", "model=PEPO"]
    shutil.rmtree("runs")
    results = compare([Path("tests")])
    assert values(results, "test") == [[0, 0, 1]]
    assert "count as seeds of one experiment" in results["notes"][0]


def test_a_later_score_stands_everywhere_and_its_other_settings_are_named():
    for name, method in {"a": "GRPO", "b": "PEPO"}.items():
        run = write_run(Path("runs", name), [1, 1], 0, method)
        write_test(Path("tests", name), [0, 0], run / LAST, method=method, max_new_tokens=8)
    assert compare([Path()])["notes"] == []
    write_test(Path("tests/c"), [1, 1], f"runs/b/{LAST}", max_new_tokens=64)
    results = compare([Path()])
    assert values(results, "test") == [[0], [1]]
    assert results["groups"][1]["metrics"]["test/pass@1"]["values"] == [1]
    assert results["notes"][1] == "tests/c scored test with max_new_tokens=64, and tests/a with max_new_tokens=8."


def test_a_validation_that_was_repeated_at_one_step_has_the_same_records():
    _, _, again = (write_run(Path(f"runs/{seed}"), [1, 0], seed) for seed in range(3))
    for name, count in {"metrics.csv": 1, "completions.jsonl": 2}.items():
        lines = (again / name).read_text().splitlines(keepends=True)
        (again / name).write_text("".join(lines + lines[-count:]))
    results = compare([Path("runs")])
    assert (values(results, "val"), results["notes"]) == ([[0.5] * 3], [])


def test_a_score_from_before_the_end_of_training_is_named():
    (write_run(Path("run"), [0, 0]) / "metrics.csv").write_text("step,train/reward,val/pass@1\n0,,0\n4,1,\n")
    assert compare([Path("run")])["notes"] == ["run last scored val at step 0, and trained on to step 4."]


@pytest.mark.parametrize("config", ["{model: {}}", "{model: {class_path: a}, trainer: a}"])
def test_a_config_of_another_shape_is_named(config):
    write_run(Path("runs/a"), [1, 0])
    (write_run(Path("runs/b"), [1, 0]) / "config.yaml").write_text(config)
    assert compare([Path("runs")])["notes"] == ["runs/b/config.yaml is not the config of a run. It is left out."]


def test_links_that_lead_back_are_followed_once():
    write_run(Path("runs/a"), [1, 0])
    Path("runs/0").symlink_to(".")
    assert compare([Path("runs")])["groups"][0]["runs"][0]["folder"] == "runs/a"
