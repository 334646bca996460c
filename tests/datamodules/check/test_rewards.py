import json
import re
from dataclasses import replace

import pytest
from mmrl.datamodules import ImageDataModule
from mmrl.datamodules.check.records import DatasetStats, inspect_records, open_dataset
from mmrl.datamodules.check.rewards import try_rewards

from mmrl import GRPO
from mmrl.rewards import BoxIoU, Format, LengthRange, MultipleChoice, Overlong
from mmrl.rewards.scoring import RewardSet
from tests.helpers import doc_examples, write_jsonl

CHOICES = [{"problem": f"Which, {n}?", "options": ["x", "y", "z"], "answer": a} for n, a in enumerate("BBCB")]
COUNTS = [{"problem": "How many?", "answer": answer} for answer in ("12", "7", "0", "7")]
EMPTY, HEDGE, COPY, CUT = (
    "an empty answer",
    "a hedge over all options",
    "a copy of the question",
    "reasoning that was cut off",
)


@pytest.fixture(scope="module")
def tried(tiny):
    preparer = GRPO(tiny()).preparer

    def tried(rewards, records=CHOICES, opening=""):
        dataset = open_dataset(ImageDataModule(records), "train", preparer)
        found = DatasetStats()
        for each in inspect_records(dataset, 0):
            found.add(each)
        if opening:
            dataset = Opened(**vars(dataset))
        return try_rewards(RewardSet(rewards), dataset, 32, found)

    class Opened(type(open_dataset(ImageDataModule(COUNTS), "train", preparer))):
        def __getitem__(self, index):
            prompt = super().__getitem__(index)
            return replace(prompt, text=f"{prompt.text}<think>\n")

    return tried


def contains(completion):
    return completion.sample.answer in completion.text.replace("Final Answer", "")


def within(solution_str, ground_truth):
    return solution_str in ground_truth


def strict(solution_str, ground_truth):
    found = re.fullmatch(r"<think>.*</think><answer>(.*)</answer>", solution_str, re.S)
    return 0.1 * bool(found) + 0.9 * bool(found and found[1] == ground_truth)


def always(completion):
    return 1


def tagged(solution_str, ground_truth):
    return f"<answer>{ground_truth}</answer>" in solution_str


def silent(completion):
    return not completion.text


def tidy(completions):
    return [chat[0]["content"].endswith("</answer>") for chat in completions]


def terse(solution_str, ground_truth):
    return 1 / (1 + len(solution_str))


def budget(completion_ids):
    return [min(0, 200 - len(ids)) for ids in completion_ids]


@pytest.mark.parametrize(
    ("reward", "records", "paid"),
    [
        (contains, CHOICES, {HEDGE, COPY, CUT}),
        (contains, COUNTS, {HEDGE, CUT}),
        (within, COUNTS, {EMPTY}),
        (always, COUNTS, {EMPTY, HEDGE, COPY, CUT}),
        (tagged, COUNTS, {CUT}),
        (silent, COUNTS, {EMPTY}),
        (strict, CHOICES, set()),
    ],
)
def test_a_reward_is_reported_for_the_cheats_that_it_pays(tried, reward, records, paid):
    report = tried([reward], records)
    assert ({each["cheat"] for each in report.cheats()}, report.faults()) == (paid, [])


@pytest.mark.parametrize("opening", ["", "<think>"])
@pytest.mark.parametrize("records", [CHOICES, COUNTS])
def test_rewards_for_format_and_length_raise_no_alarm(tried, records, opening):
    report = tried([tidy, terse, budget, Format(), LengthRange(), Overlong(), strict], records, opening)
    assert (report.cheats(), report.faults(), report.problems) == ([], [], [])
    assert [each["reward"] for each in report.constants()] == ["strict"]
    assert {trial.right for name in ("format", "strict") for trial in report.trials[name]} == {1}


def test_the_best_constant_answer(tried):
    (best,) = tried([strict]).constants()
    assert (best["answer"], best["score"]) == ("B", pytest.approx(0.775))


def test_the_best_constant_answer_is_scored_for_the_whole_dataset_and_not_for_the_records_tried(tried):
    (best,) = tried([strict], [{"problem": "?", "answer": answer} for answer in "1223232" * 10]).constants()
    assert (best["answer"], best["records"], best["score"]) == ("2", 32, pytest.approx(0.1 + 0.9 * 4 / 7))


@pytest.mark.parametrize(
    "written", ["{letter}", "({letter})", "{text}", "{letter}. {text}", "Caption {letter}: {text}"]
)
def test_options_are_hedged_and_counted_by_their_letters_however_the_reference_names_them(tried, written):
    records = []
    for number, letter in enumerate("BBCB"):
        options = {each: f"{name} {number}" for each, name in zip("ABC", ("red", "green", "blue"), strict=True)}
        answer = written.format(letter=letter, text=options[letter])
        records.append({"problem": "Which?", "options": options, "answer": answer})
    report = tried([MultipleChoice()], records)
    assert report.cheats() == []
    assert [(each["answer"], each["score"]) for each in report.constants()] == [("B", 0.75)]
    assert HEDGE in [each["cheat"] for each in tried([contains], records).cheats()]


def test_references_that_cannot_be_paid_are_a_fault(tried):
    def mistyped(solution_str, ground_truth):
        return solution_str == int(ground_truth)

    (fault,) = tried([Format(), budget, mistyped], COUNTS).faults()
    assert "'mistyped' gives 4 of 4 reference answers a score of 0" in fault
    assert "No reward applies" in tried([lambda completion: None]).faults()[0]


def test_boxes_in_another_convention_than_the_references_are_no_fault(tried):
    reward = BoxIoU(frame="original", reference_convention="xywh")
    report = tried([reward], [{"problem": "Where?", "answer": [50, 50, 5, 5]}])
    assert ([trial.right for trial in report.trials[reward.name]], report.faults()) == ([0], [])


def test_a_reward_that_fails_on_a_cheat_is_one_problem(tried):
    report = tried([lambda completion: 1 / len(completion.text), within], COUNTS)
    assert ["ZeroDivisionError" in each["message"] for each in report.problems] == [True]
    assert [(each["reward"], each["cheat"], each["paid"]) for each in report.cheats()] == [("within", EMPTY, 4)]


def test_the_command_reports_each_named_set_with_its_own_rewards(project, mmrl):
    write_jsonl(project / "choices.jsonl", CHOICES)
    (project / "loose.py").write_text(
        "def loose(solution_str, ground_truth): return ground_truth in solution_str\n"
        "def never(solution_str, ground_truth): return solution_str == [ground_truth]\n"
    )
    words = ["check", "--config", "run.yaml", "--model.rewards", "[ExactAnswer]", "--data.system_prompt", "Be brief."]
    status, printed = mmrl(*words, "--data.val", '{quiz: {path: choices.jsonl, rewards: ["loose.py:loose"]}}')
    assert status == 0, printed
    train, quiz = printed.split("quiz (choices.jsonl): 4 records")
    assert re.search(r"system: Be brief.*<\|image_pad\|>\[x\d+\].*What is it\?.*assistant:\n---", train)
    assert [line for line in doc_examples("data.md", "text")[1].splitlines() if line not in quiz] == []
    assert "A policy can cheat loose:" in quiz
    status, printed = mmrl(*words, "--model.rewards", "[loose.py:never]", "--json")
    assert status == 1
    assert "'never' gives 4 of 4 reference answers a score of 0" in printed
    assert json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["prompts"]


def test_a_group_by_that_would_stop_the_run_is_a_problem(project, mmrl):
    status, printed = mmrl("check", "--data.val", "{quiz: {path: data.jsonl, group_by: topic}}")
    assert status == 1
    assert "the records of quiz have no column 'topic'" in printed


def test_an_unused_field_is_named_once_however_many_workers_meet_it(project, mmrl):
    write_jsonl(project / "hinted.jsonl", [each | {"clue": "Look up."} for each in CHOICES])
    with pytest.warns(UserWarning, match="'clue' looks like a hint") as caught:
        status, printed = mmrl("check", "hinted.jsonl", "--workers", 2)
    assert (status, sum("clue" in str(each.message) for each in caught)) == (0, 1)
    assert "user: Which, 0?\nOptions:\nA. x\nB. y\nC. z\n---" in printed


def test_sft_needs_responses_and_no_references(project, mmrl, tiny):
    records = [{"problem": "?", "response": "Yes."}, {"problem": "?"}, {"problem": "?", "response": "<|end|> Yes."}]
    write_jsonl(project / "sft.jsonl", records)
    words = ["check", "--model", "SFT", "--model.model_name", tiny(), "--data.train", "sft.jsonl"]
    status, printed = mmrl(*words)
    assert status == 1
    assert "sft.jsonl:2: it has no response" in printed
    assert "sft.jsonl:3: its response holds <|end|>" in printed
    assert "2 problem(s)" in printed
    assert "reply tokens" in printed
    assert "no answer" not in printed
    assert "reference" not in printed
    write_jsonl(project / "sft.jsonl", [records[0] | {"answer": "yes"}])
    status, printed = mmrl(*words, "--data.val", "sft.jsonl")
    assert (status, printed.count("exact_answer gives 1 reference answer(s) a mean of 1")) == (0, 1), printed
