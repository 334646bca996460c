import base64

import numpy as np
from mmrl.datamodules import read_samples
from PIL import Image

from tests.helpers import read_jsonl, write_jsonl

TEMPLATE = ["--data.prompt_template", "{{ content }} Think."]


def test_correct_completions_become_data_that_sft_trains_on(project, mmrl):
    embedded = base64.b64encode((project / "1.png").read_bytes()).decode()
    write_jsonl(project / "more.jsonl", [{"problem": "Inside?", "image": embedded, "answer": "yes"}])
    sets = ["--data.predict", "{a: data.jsonl, b: more.jsonl}", "--model.rewards", "[ExactAnswer]", *TEMPLATE]
    assert mmrl("predict", "--config", "run.yaml", *sets)[0] == 0
    path = project / "runs/version_0/predictions.jsonl"
    written = {"one": ["1", " 1", "2", "\\boxed{1}"], "none": ["5"] * 4, "two": ["2"] * 4, "1": ["yes", "", "no", "no"]}
    lines = [
        {**line, "completions": written[line["id"]], "truncated": [line["id"] == "two"] * 4}
        for line in read_jsonl(path)
        if line["id"] in written
    ]
    write_jsonl(path, lines)

    status, printed = mmrl("keep", "runs/version_0", "kept/new.jsonl")
    assert status == 0, printed
    assert "Wrote 2 of 4 records to kept/new.jsonl. Completions: 8 wrong, 4 truncated, 3 kept, 1 repeated." in printed
    first, second = read_samples("kept/new.jsonl")
    assert (first.id, first.question, first.answer) == ("a/one", "What is it?", "1")
    assert [each.text for each in first.responses] == ["1", "\\boxed{1}"]
    assert np.array_equal(Image.open(second.images[0]), Image.open(project / "1.png"))
    (project / "sft.yaml").write_text((project / "run.yaml").read_text().replace("group_size: 3, ", ""))
    options = ["--data.train", "kept/new.jsonl", "--data.batch_size", 2, *TEMPLATE]
    status, printed = mmrl("fit", "--model", "SFT", "--config", "sft.yaml", *options)
    assert status == 0, printed

    assert "nothing was overwritten" in mmrl("keep", "runs/version_0", "kept/new.jsonl")[1]
    assert "1 over --max_per_record" in mmrl("keep", "runs/version_0", "one.jsonl", "--max_per_record", 1)[1]
    assert "has no predictions.jsonl" in mmrl("keep", "runs/version_1", "other.jsonl")[1]
    write_jsonl(project / "more.jsonl", [{"problem": "Changed?", "answer": "yes"}])
    assert "more.jsonl:1: its question has changed" in mmrl("keep", "runs/version_0", "other.jsonl")[1]
    assert not (project / "other.jsonl").exists()
