import json
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from mmrl.datamodules import Curriculum, ImageDataModule
from mmrl.datamodules.loader import PromptLoader

from mmrl import GRPO
from mmrl.utils.errors import MMRLError
from tests.helpers import fit, make_module, write_jsonl

LEVELS = [7, 2, 11, 0, 5, 9, 1, 10, 3, 8, 4, 6]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "train.jsonl", [record(level) for level in LEVELS])


def record(level):
    return {"id": f"0{level}", "problem": f"Say {level}", "answer": "1", "meta": {"Level": level, "half": level // 8}}


def data_with(source="train.jsonl", on_bad_record="stop", shuffle=True, **options):
    curriculum = Curriculum(**options) if options else None
    settings = {"on_bad_record": on_bad_record, "shuffle": shuffle, "batch_size": 2, "num_workers": 0}
    data = ImageDataModule(source, curriculum=curriculum, **settings)
    data.setup("fit")
    return data


class Levels(list):
    collate = list


def order(data, ranks=1, seed=0, epoch=0):
    """The levels of an epoch's records, in global batches of 4."""
    progress = SimpleNamespace(batch_progress=SimpleNamespace(current=SimpleNamespace(ready=0)))
    shared = {"world_size": ranks, "current_epoch": epoch, "lightning_module": SimpleNamespace(seed=seed)}
    by_rank = []
    for rank in range(ranks):
        trainer = SimpleNamespace(global_rank=rank, fit_loop=SimpleNamespace(epoch_loop=progress), **shared)
        by_rank.append(list(PromptLoader(Levels(LEVELS), trainer, 4 // ranks, True, data.shuffle, 0, data._stages)))
    return [level for step in zip(*by_rank, strict=True) for batch in step for level in batch]


def test_no_record_of_a_stage_comes_before_one_of_an_earlier_stage_on_any_number_of_ranks():
    data = data_with(by="meta.level")
    first, second = order(data), order(data, epoch=1)
    assert order(data, ranks=2) == order(data, ranks=4) == first
    assert sorted(first[:6]) == sorted(second[:6]) == list(range(6))
    assert sorted(first) == list(range(12))
    assert first[:6] != second[:6]
    assert first[6:] != second[6:]
    assert order(data_with(by="meta.level", stages=1)) == order(data_with())


def test_the_options():
    assert order(data_with(by="meta.level", stages=12, descending=True)) == list(range(11, -1, -1))
    assert order(data_with(by="meta.level", stages=3, shuffle=False)) == [2, 0, 1, 3, 7, 5, 4, 6, 11, 9, 10, 8]
    twice = order(data_with(by="meta.level", repeats=2))
    assert [sorted(twice[at : at + 6]) for at in (0, 6, 12, 18)] == [list(range(6))] * 2 + [list(range(6, 12))] * 2
    assert twice[:6] != twice[6:12]


def test_the_seed_breaks_ties_and_the_epoch_does_not():
    data = data_with(by="meta.half")
    firsts = [frozenset(order(data, seed=seed)[:6]) for seed in range(8)]
    assert len(set(firsts)) > 4
    assert frozenset().union(*firsts) == set(range(8))
    assert set(order(data, epoch=3)[:6]) == firsts[0]


def test_a_spreadsheet_of_scores_reads_as_the_clean_file(tmp_path):
    write_jsonl(tmp_path / "clean.jsonl", [{"id": f"0{level}", "my_score": -level / 2} for level in range(12)])
    rows = "".join(f"0{level};{-level / 2}\r\n".replace(".", ",") for level in range(12))
    (tmp_path / "saved.csv").write_text(f"ID;My Score\r\n{rows}\r\n", "utf-16", newline="")
    clean, saved = (order(data_with(file=file, by="my_score")) for file in ("clean.jsonl", "saved.csv"))
    assert saved == clean
    assert min(clean[:6]) == 6


def scores(path, levels=LEVELS, **changes):
    """The last row has the changes."""
    rows = [{"id": f"0{level}", "semantic_entropy": level} for level in levels]
    return str(write_jsonl(path / "scores.jsonl", [*rows[:-1], rows[-1] | changes]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"semantic_entropy": None}, r"train.jsonl:12 \(id '06'\): it has no semantic_entropy in .*scores.jsonl"),
        ({"semantic_entropy": "hard"}, r"scores.jsonl:12 \(id '06'\): its semantic_entropy is 'hard'"),
        ({"id": "07"}, "scores.jsonl:12: the id '07' is at .*scores.jsonl:1 "),
        ({"id": None}, "scores.jsonl:12: it has no id"),
        ({"record_checksum": "r0"}, "scores.jsonl:12 .* is the score of another record than train.jsonl:12"),
        ({"format_version": 2}, "Upgrade mmrl"),
    ],
)
def test_a_bad_score_is_named(tmp_path, changes, message):
    with pytest.raises(MMRLError, match=message):
        data_with(file=scores(tmp_path, **changes))


def test_options_that_cannot_work(tmp_path):
    (tmp_path / "names.csv").write_text("name,level\n07,1\n")
    for options, message in [
        ({"file": scores(tmp_path), "by": "semantic_entropi"}, "Did you mean semantic_entropy?"),
        ({"by": "level"}, "the training data has no values in a column 'level'"),
        ({"file": "absent.jsonl"}, "There is no file absent.jsonl"),
        ({"file": "names.csv"}, "names.csv has no column `id`"),
        ({"stages": 13}, "there are 12 training records"),
        ({"repeats": 0}, "curriculum.repeats must be at least 1"),
        ({"file": "scores.jsonl", "source": ["train.jsonl"] * 2}, "such as '07', is that of a training record.*'1/00'"),
    ]:
        with pytest.raises(MMRLError, match=message):
            data_with(**options)


def test_records_and_scores_without_a_partner_are_counted(tmp_path):
    file = scores(tmp_path, [*range(2, 12), 20, 21, 22])
    with pytest.warns(UserWarning, match="score|record") as caught:
        data = data_with(file=file, on_bad_record="skip", stages=6)
    spare, unscored = (str(each.message) for each in caught)
    assert spare == f"3 score(s) belong to no training record, such as {file}:11 (id '020')."
    assert unscored.startswith("train.jsonl:4 (id '00'): it has no semantic_entropy")
    assert "1 more record(s)" in unscored
    assert sorted(order(data)[-2:]) == [0, 1]


def test_check_reports_the_curriculum_and_a_bad_record_once(mmrl, tmp_path):
    words = ["check", "--data.train", "train.jsonl", "--data.curriculum.file", "scores.jsonl", "--workers", 0]
    scores(tmp_path, LEVELS[1:])
    status, printed = mmrl(*words)
    assert (status, "train.jsonl:1 (id '07'): it has no semantic_entropy" in printed) == (1, True)
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(record(level)) + "\n" for level in LEVELS[1:]) + "{\n")
    assert "1 problem(s)" in mmrl(*words)[1]


class SaveHalf(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2:
            trainer.save_checkpoint("half.ckpt")


def test_a_run_resumes_within_a_stage_unless_the_curriculum_has_changed(tiny):
    def run(data, ckpt_path=None):
        module = make_module(GRPO, tiny("llama"), max_new_tokens=2)
        module.seed += bool(ckpt_path)  # the checkpoint's must rule
        seen = fit(module, 4, data, ckpt_path, [SaveHalf()])
        return [[int(each.sample.id) for each in step.prompts] for step in seen.rollouts], seen.gradients

    whole, gradients = run(data_with(by="meta.half"))
    rest, resumed = run(data_with(by="meta.half"), "half.ckpt")
    assert max(map(max, whole[:3])) < 8
    assert rest == whole[2:]
    assert torch.equal(resumed[-1], gradients[-1])
    with pytest.raises(MMRLError, match="the curriculum was 2 stages"):
        run(data_with(by="meta.level"), "half.ckpt")


def test_a_checkpoint_of_an_earlier_release_resumes_without_a_curriculum_only():
    def loader(data):
        dataset = data._dataset(data.samples["train"], None)
        return PromptLoader(dataset, SimpleNamespace(world_size=1), 2, True, True, 0, data._stages)

    state = loader(data_with()).state_dict()
    del state["the curriculum"]
    loader(data_with()).load_state_dict(state)
    with pytest.raises(MMRLError, match="the curriculum was None"):
        loader(data_with(by="meta.level")).load_state_dict(state)
