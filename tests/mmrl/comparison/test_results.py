import json
import shutil

import numpy as np
import pytest
from scipy import stats

from mmrl.comparison.intervals import margin, paired_margin
from mmrl.comparison.results import compare
from mmrl.utils.errors import MMRLError
from tests.mmrl.comparison.folders import write_run


def names(results):
    return [group["name"] for group in results["groups"]]


def test_seeds_are_grouped_and_groups_named_by_what_differs(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / f"a{seed}", [1, 0], seed)
        write_run(tmp_path / f"b{seed}", [1, 0], seed, "PEPO", gate_alpha=0.05)
    assert names(compare([tmp_path])) == ["GRPO", "PEPO"]
    lora = {"class_path": "mmrl.LoRA", "init_args": {"rank": 2}}
    write_run(tmp_path / "c", [1, 0], 0, "PEPO", gate_alpha=0.1, lora=lora)
    write_run(tmp_path / "d", [1, 0], 0, top={"run_name": "mine"}, learning_rate=1.0)
    results = compare([tmp_path])
    assert names(results) == [
        "GRPO, learning_rate=1e-06",
        "PEPO, learning_rate=1e-06, gate_alpha=0.05",
        "PEPO, learning_rate=1e-06, gate_alpha=0.1, lora=LoRA",
        "mine",
    ]
    assert [[run["seed"] for run in group["runs"]] for group in results["groups"]] == [[0, 1], [0, 1], [0], [0]]
    assert results["notes"] == []
    assert compare([tmp_path], "mine")["baseline"] == compare([tmp_path], str(tmp_path / "d"))["baseline"] == "mine"
    with pytest.raises(MMRLError, match="Did you mean"):
        compare([tmp_path], "mines")


def test_scores_differences_and_curves_are_those_worked_by_hand(tmp_path):
    write_run(tmp_path / "a0", [1, 1, 0, 0], 0)
    write_run(tmp_path / "a1", [1, 0, 1, 0], 2)
    write_run(tmp_path / "b", [1, 0, 1, 1], 0, "PEPO")
    first, second = compare([tmp_path])["groups"]
    # The records' means are 1, 1/2, 1/2 and 0, and the seeds do not differ. t is 3.182 at 3 degrees of freedom.
    assert first["scores"]["val"]["mean"] == 0.5
    assert first["scores"]["val"]["margin"] == pytest.approx(3.182 * (1 / 6 / 4) ** 0.5, rel=1e-3)
    difference = second["scores"]["val"]["difference"]
    assert difference["mean"] == 0.25
    assert difference["margin"] == pytest.approx(3.182 * (5 / 12 / 4) ** 0.5, rel=1e-3)
    assert [(each["id"], each["baseline"]) for each in difference["better"]] == [("3", 0), ("2", 0.5)]
    assert [(each["id"], each["baseline_completion"]) for each in difference["worse"]] == [("1", "GRPO says")]
    curve = first["curves"]["train/reward"]
    assert (curve["step"], curve["mean"]) == ([1, 2, 3, 4], [2, 3, 4, 5])
    assert curve["std"] == pytest.approx([2**0.5] * 4)


def test_with_one_seed_each_the_difference_is_a_paired_t_test():
    rates, baseline = np.random.default_rng(0).random((2, 1, 30))
    interval = stats.ttest_rel(rates[0], baseline[0]).confidence_interval()
    assert paired_margin(rates, baseline) == pytest.approx((interval.high - interval.low) / 2)


@pytest.mark.parametrize("seed_spread", [0, 0.05])
def test_intervals_cover_the_truth_about_95_times_in_100(seed_spread):
    random, covered = np.random.default_rng(0), []
    for _ in range(1500):
        chance = 0.5 + random.uniform(-0.3, 0.3, 200) + random.normal(0, seed_spread, (5, 1))
        rates = (random.random(chance.shape) < chance).astype(float)
        covered.append(abs(rates.mean() - 0.5) <= margin(rates))
    assert 0.93 <= np.mean(covered) <= 0.985


def test_an_unfinished_run_is_named_and_does_not_move_the_mean(tmp_path):
    write_run(tmp_path / "done", [1, 1], 0)
    killed = write_run(tmp_path / "killed", [0, 0], 1, last=2)
    for name, half in (("metrics.csv", "3,0."), ("completions.jsonl", '{"step": 3, "split": "val", "id')):
        (killed / name).write_text((killed / name).read_text() + half)
    alone = write_run(tmp_path / "other", [0, 1], 0, "PEPO")
    (alone / "report.html").write_text('<span class="status stopped">')
    results = compare([tmp_path])
    assert [group["scores"]["val"]["mean"] for group in results["groups"]] == [1, 0.5]
    assert results["notes"] == [
        f"{killed} is unfinished, at step 2 of 4. It is left out.",
        f"{alone} is unfinished, at step 4 of 4. Its latest scores are shown.",
    ]


def test_a_run_scored_on_other_records_is_named_and_never_paired(tmp_path):
    for seed in (0, 1):
        write_run(tmp_path / f"a{seed}", [1, 0], seed)
    write_run(tmp_path / "a2", [1, 1], 2, ids=[0, 7])
    reworded = write_run(tmp_path / "b", [1, 1], 0, "PEPO") / "completions.jsonl"
    reworded.write_text(reworded.read_text().replace('"Q"', '"Another question"'))
    results = compare([tmp_path])
    first, second = (group["scores"]["val"] for group in results["groups"])
    assert first["values"] == [0.5, 0.5]
    assert second["other_records"]
    assert "difference" not in second
    assert [note.split(" was scored on other records")[0] for note in results["notes"]] == [
        str(tmp_path / name) for name in ("a2", "b")
    ]


def test_a_resumed_run_is_one_run_and_a_repeated_seed_counts_once(tmp_path):
    write_run(tmp_path / "version_0", [0, 0], last=2)
    later = write_run(tmp_path / "version_1", [1, 1], top={"ckpt_path": "version_0/checkpoints/last.ckpt"})
    (later / "metrics.csv").write_text("step,train/reward,val/pass@1\n3,30,\n4,40,\n4,,1\n")
    results = compare([tmp_path])
    (group,) = results["groups"]
    assert (group["curves"]["train/reward"]["mean"], results["notes"]) == ([1, 2, 30, 40], [])
    write_run(tmp_path / "version_2", [0, 1])
    results = compare([tmp_path])
    assert results["groups"][0]["scores"]["val"]["values"] == [0.5]
    assert "has the options and seed of" in results["notes"][0]


def test_a_folder_that_cannot_be_read_is_named(tmp_path):
    good = write_run(tmp_path / "good", [1, 0])
    for name, text in {"config.yaml": "model: [", "metrics.csv": "step,train/reward\n1,x\n"}.items():
        (shutil.copytree(good, tmp_path / name[0]) / name).write_text(text)
    write_run(tmp_path / "new", [1], top={"format_version": 99})
    (write_run(tmp_path / "pruned", [1, 1], 1) / "completions.jsonl").unlink()
    results = compare([tmp_path])
    wanted = ["c/config.yaml cannot be read", "m/metrics.csv cannot be read", "version 99", "lacks the completions"]
    assert all(part in note for part, note in zip(wanted, results["notes"], strict=True))
    assert results["groups"][0]["scores"]["val"]["values"] == [0.5, 1]
    json.dumps(results, allow_nan=False)


def test_an_option_that_an_earlier_release_lacks_counts_as_its_default(tmp_path):
    for seed, options in enumerate([{}, {"prefill": True}, {"prefill": False}]):
        reward = {"class_path": "mmrl.rewards.FunctionReward", "init_args": options}
        write_run(tmp_path / str(seed), [1, 0], seed, rewards=[reward])
    assert [len(group["runs"]) for group in compare([tmp_path])["groups"]] == [2, 1]
