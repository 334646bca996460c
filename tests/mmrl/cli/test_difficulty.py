import math

import pytest
from mmrl.datamodules import ImageDataModule

from tests.helpers import read_jsonl, write_jsonl

CHOICE = {"problem": "Which herb?", "options": ["salt", "basil", "mint"], "answer": "A"}
RECORDS = {
    "half": ({"problem": "Half of 1?", "answer": "0.5"}, ["1/2", "\\boxed{0.5}", "The answer is 0.25.", "1/4"]),
    "herb": (CHOICE, ["B", "basil", "The answer is B.", "**B**"]),
    "mute": ({"problem": "Two and two?", "answer": "4"}, ["4", "<think>4", "<think>4", ""]),
    "open": ({"problem": "A colour?"}, ["Red", "red.", "red", "blue"]),
}


def test_answers_are_clustered_as_the_graders_read_them(mmrl, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    records = [{"id": name, **record} for name, (record, _) in RECORDS.items()]
    write_jsonl(tmp_path / "train.jsonl", [*records, {"id": "late", "problem": "?"}])
    (tmp_path / "run.yaml").write_text(
        f"model: {{model_name: {tiny('llama')}, rewards: [NumberAnswer, MultipleChoice], max_new_tokens: 1,\n"
        "  reply_prefix: 'So: '}\n"
        "data: {predict: train.jsonl, batch_size: 4, num_workers: 0, prompt_template: '{{ content }} Think.'}\n"
        "trainer: {accelerator: cpu, limit_predict_batches: 1}\n"
    )
    assert mmrl("predict", "--config", "run.yaml")[0] == 0
    assert "with --model.val_samples 8" in mmrl("difficulty", "runs/version_0", "scores.jsonl")[1]
    path = tmp_path / "runs/version_0/predictions.jsonl"
    lines = [{**line, "completions": RECORDS[line["id"]][1], "truncated": [False] * 4} for line in read_jsonl(path)]
    write_jsonl(path, lines)

    with pytest.warns(UserWarning, match=r"1 record\(s\) have no score"):
        status, printed = mmrl("difficulty", "runs/version_0", "scores.jsonl")
    assert status == 0, printed
    assert "Wrote 4 records to scores.jsonl" in printed
    found = read_jsonl(tmp_path / "scores.jsonl")
    assert [(each["id"], each["pass_rate"], each["unanswered"], each["format_version"]) for each in found] == [
        ("half", 0.5, 0, 1),
        ("herb", 0, 0, 1),
        ("mute", 0.25, 3, 1),
        ("open", None, 0, 1),
    ]
    uneven = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert [each["semantic_entropy"] for each in found] == pytest.approx([math.log(2), 0, math.log(4), uneven])
    data = ImageDataModule(records, curriculum={"file": "scores.jsonl"})
    data.setup("fit")
    assert data._stages._levels.tolist() == [2, 0, 3, 1]

    assert "nothing was overwritten" in mmrl("difficulty", "runs/version_0", "scores.jsonl")[1]
    assert "There is no option --samples" in mmrl("difficulty", "runs/version_0", "other.jsonl", "--samples")[1]
    assert mmrl("keep", "runs/version_0", "kept.jsonl")[0] == 0
    assert read_jsonl(tmp_path / "kept.jsonl")[0]["response"] == ["So: 1/2", "So: \\boxed{0.5}"]
    write_jsonl(tmp_path / "train.jsonl", records[:1] * 2)
    write_jsonl(path, lines[:1] * 2)
    assert "train.jsonl:2 (id 'half'): an earlier record has the same id" in mmrl("difficulty", path, "other.jsonl")[1]
    assert not (tmp_path / "other.jsonl").exists()
