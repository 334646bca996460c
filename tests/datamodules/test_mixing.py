from collections import Counter

import pytest
from mmrl.datamodules import ImageDataModule

from mmrl.utils.errors import ConfigError, RecordError
from tests.helpers import write_jsonl


@pytest.fixture
def mix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in {"a": 12, "b": 4, "c": 1}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"problem": f"{name}{n}", "label": n} for n in range(count)])

    def samples(train, **options):
        data = ImageDataModule(train, **options)
        data.setup("fit")
        return list(data.samples["train"])

    return samples


def test_without_weights_each_record_comes_once_with_an_id_of_its_own(mix):
    samples = mix(["a.jsonl", "b.jsonl", "c.jsonl"])
    assert len(samples) == len({each.question for each in samples}) == len({each.id for each in samples}) == 17


def test_weights_are_shares_of_an_epoch_that_holds_every_record(mix):
    samples = mix(
        [{"path": f"{name}.jsonl", "weight": weight} for name, weight in {"a": 0.6, "b": 0.3, "c": 0.1}.items()]
    )
    questions = [each.question for each in samples]
    assert Counter(questions) == {f"a{n}": 1 for n in range(12)} | {"b0": 2, "b1": 1, "b2": 2, "b3": 1, "c0": 2}
    assert Counter(question[0] for question in questions[:10]) == {"a": 6, "b": 3, "c": 1}


def test_a_dataset_may_have_settings_of_its_own(mix):
    own = {"path": "c.jsonl", "columns": {"answer": "label"}, "prompt_template": "{{ content }}!", "system_prompt": "S"}
    found = {each.question: (each.answer, len(each.messages)) for each in mix(["b.jsonl", own])}
    assert (found["c0!"], found["b0"]) == (("0", 2), (None, 1))


@pytest.mark.parametrize(
    ("train", "val", "message"),
    [
        ([], None, "empty list"),
        ([{"path": "a.jsonl", "wieght": 1}], None, "Did you mean weight"),
        ([{"weight": 1}], None, "has no path"),
        ([5], None, "must be text"),
        ([{"path": "a.jsonl", "weight": 0}], None, "must be a number above 0"),
        ([{"path": "a.jsonl", "weight": 2}, "b.jsonl"], None, "Give each one, or none"),
        ([{"path": "a.jsonl", "weight": 1e-9}, {"path": "b.jsonl", "weight": 1}], None, "Bring them closer"),
        ("a.jsonl", [{"path": "a.jsonl", "weight": 1}], "counts once"),
    ],
)
def test_a_mixture_that_cannot_work_is_rejected(mix, train, val, message):
    with pytest.raises(ConfigError, match=message):
        mix(train, val=val)


def test_a_dataset_with_no_good_record_is_rejected_even_when_bad_ones_are_skipped(mix):
    with pytest.raises(RecordError, match=r"Every record that was tried is bad.*a\.jsonl:1: the image 'a0'"):
        mix("a.jsonl", columns={"prompt": "problem", "images": "problem"}, on_bad_record="skip")


def test_a_mixture_on_the_command_line(project, mmrl):
    train = "[{path: data.jsonl, weight: 1}, {path: data.jsonl, weight: 2}]"
    status, printed = mmrl("fit", "--config", "run.yaml", "--data.train", train, "--trainer.max_steps", 1)
    assert status == 0, printed
    assert '"2/' in next(project.glob("runs/*/completions.jsonl")).read_text()
