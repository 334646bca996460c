import json
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from mmrl.datamodules import ImageDataModule, VideoDataModule

from mmrl import GRPO, MMRLError
from tests.helpers import (
    make_module,
    make_trainer,
    mixed_samples,
    picture,
    read_jsonl,
    read_metrics,
    sample,
    write_jsonl,
)
from tests.mmrl.scaling.launch import run_all

SETS = """{shapes: shapes.jsonl, few: {path: few.jsonl, group_by: meta.skills, prompt_template: '{{ content }} Why?',
    rewards: [my_rewards.py:odd, {class_path: LengthRange, init_args: {max_tokens: 2}}]}}"""
OPTIONS = ["--config", "run.yaml", "--data.val", SETS, "--data.group_by", "topic", "--data.media_checks", "[hidden]"]
OPTIONS += ["--model.val_samples", "3", "--model.val_temperature", "1"]


@pytest.fixture
def benchmarks(project):
    topics = ["count", "count", "<b>size</b>", None, "count", "<b>size</b>", "count"]
    shapes = [
        {"problem": f"Shape {n}?", "images": [f"{n % 3}.png"] * (n != 1), "answer": "1", "topic": topic}
        for n, topic in enumerate(topics)
    ]
    write_jsonl(project / "shapes.jsonl", shapes)
    write_jsonl(project / "few.jsonl", [{"problem": "One?", "image": "0.png", "meta": {"skills": ["a", "b"]}}])
    return project


def count_by_hand(lines):
    verdicts = defaultdict(lambda: defaultdict(list))
    for line in lines:
        suffix = line["split"].removeprefix("val")
        for prefix in ("val", f"val/{line['set']}", *(f"val/{line['set']}/{name}" for name in line["categories"])):
            verdicts[f"{prefix}/pass@1{suffix}"][line["set"], line["id"]].append(line["rewards"]["odd"])
    counted = {name: fmean(map(fmean, records.values())) for name, records in verdicts.items()}
    real = {name: records for name, records in verdicts.items() if name.endswith("@1")}
    return counted | {name[:-1] + "3": fmean(map(max, records.values())) for name, records in real.items()}


def test_scores_equal_a_count_by_hand_on_one_rank_and_on_two(benchmarks, mmrl):
    status, printed = mmrl("validate", *OPTIONS)
    assert status == 0, printed
    two = ["-m", "mmrl", "validate", *OPTIONS, "--trainer.strategy", "ddp", "--trainer.devices", "2"]
    statuses, log = run_all([two], benchmarks / "log.txt", benchmarks)
    assert statuses == [0], log
    tables = []
    for folder in (benchmarks / "runs/version_0", benchmarks / "runs/version_1"):
        lines, [logged] = read_jsonl(folder / "completions.jsonl"), read_metrics(folder)
        assert [sum(line["split"] == split for line in lines) for split in ("val", "val_hidden")] == [24, 21]
        counted = count_by_hand(lines)
        assert {"val/shapes/none/pass@1", "val/few/b/pass@3", "val/shapes/count/pass@1_hidden"} <= counted.keys()
        assert 0 < counted["val/pass@1"] < 1
        assert {name: float(logged[name]) for name in counted} == pytest.approx(counted)
        assert {line["question"] for line in lines if "length_range" in line["rewards"]} == {"One? Why?"}
        tables.append(json.loads((folder / "scores.json").read_text())["scores"])
    assert tables[0] == tables[1]
    assert tables[0][0]["metrics"]["pass@1"] == pytest.approx(counted["val/shapes/pass@1"])
    [row] = [line.split() for line in printed.splitlines() if line.startswith("shapes ")]
    assert row[:4] == ["shapes", "7", f"{counted['val/shapes/pass@1']:.3f}", "±"]
    assert "DataLoader 1  " not in printed


def test_checkpoints_and_early_stopping_monitor_a_category(tiny, tmp_path):
    samples = [replace(each, columns={"kind": "all"}) for each in mixed_samples()]
    data = ImageDataModule(samples, {"a": samples, "b": samples[:1]}, batch_size=4, group_by="kind", num_workers=0)
    best, stop = ModelCheckpoint(tmp_path, monitor="val/b/all/reward"), EarlyStopping("val/a/pass@1", 2, patience=1)
    trainer = make_trainer(max_steps=5, callbacks=[best, stop], enable_checkpointing=True)
    trainer.fit(make_module(GRPO, tiny()), data)
    assert trainer.global_step == 2
    assert best.best_model_score is not None
    assert best.best_model_path


def test_media_checks_alter_the_media_and_nothing_else(tiny):
    seen = defaultdict(list)

    class Watch(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, *_):
            seen[batch.of.media] += batch.prompts
            assert (outputs["rollouts"] is None) == (batch.of.media is not None)

    frames = [[picture(seed + n, 56, 56) for n in range(4)] for seed in (0, 4)]
    records = [sample("Same?", videos=[{"video": each, "frame_rate": 1}]) for each in frames]
    records += [sample("Image", [picture(0)]), sample("Text")]
    data = VideoDataModule(val=records, media_checks=["hidden", "shuffled"], num_workers=0)
    make_trainer(callbacks=[Watch()]).validate(make_module(GRPO, tiny()), data, verbose=False)
    assert [len(seen[media]) for media in (None, "hidden", "shuffled")] == [4, 3, 2]
    for real, hidden in zip(seen[None], seen["hidden"], strict=False):
        assert torch.equal(real.ids, hidden.ids)
        assert not hidden.media[0].pixels.any()
    for real, shuffled in zip(seen[None], seen["shuffled"], strict=False):
        before, after = real.media[0], shuffled.media[0]
        assert (before.times, sorted(before.digests)) == (after.times, sorted(after.digests))
        assert before.digests != after.digests


def test_a_set_has_its_own_frames_and_ends_its_workers(tiny):
    records = [sample("What?", videos=[[picture(n, 28, 28) for n in range(8)]])]
    data = VideoDataModule(val={"a": records, "b": {"path": records, "num_frames": 2}}, fps=1, frame_rate=2)
    frames = []

    class Watch(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            frames.append(len(outputs["rollouts"].prompts[0].media[0].times))

        def on_validation_end(self, trainer, module):
            assert trainer.val_dataloaders[0]._loader._iterator is None

    make_trainer(callbacks=[Watch()]).validate(make_module(GRPO, tiny()), data, verbose=False)
    assert frames == [4, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": {"a/b": "few.jsonl"}}, "cannot name a set"),
        ({"val": {"a": {"path": "few.jsonl", "reward": "x"}}}, "'a' of val.*Did you mean rewards"),
        ({"val": {"a": {"path": "few.jsonl", "num_frames": 2}}}, "has the key 'num_frames'"),
        ({"val": {"a": {"rewards": ["Format"]}}}, "has no path"),
        ({"val": {"a": {"path": "few.jsonl", "rewards": [{"class_path": "Nope"}]}}}, "cannot be built"),
        ({"val": {}}, "names no set"),
        ({"val": "shapes.jsonl", "group_by": "topik"}, "no column 'topik'. Did you mean topic"),
        ({"val": {"a": "shapes.jsonl", "b": {"path": "few.jsonl", "group_by": "skills"}}}, "of b have.*meta.skills"),
        ({"val": "few.jsonl", "media_checks": ["shuffled"]}, "Use --data VideoDataModule"),
    ],
)
def test_mistakes_are_named(benchmarks, options, message):
    with pytest.raises(MMRLError, match=message):
        ImageDataModule(**options).setup("validate")


def test_a_set_without_the_common_column_is_named_and_scored_whole(benchmarks):
    with pytest.warns(UserWarning, match="records of b have no column 'topic'"):
        ImageDataModule(val={"a": "shapes.jsonl", "b": "few.jsonl"}, group_by="topic").setup("validate")
