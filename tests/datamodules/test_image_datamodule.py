import multiprocessing
import warnings
from dataclasses import replace

import pytest
import torch
from mmrl.callbacks import CompletionsLog
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from mmrl.utils.errors import ConfigError, RecordError
from tests.helpers import fit, make_module, mixed_samples, picture, read_jsonl, sample


def test_loader_workers_give_the_same_step(tiny):
    before = set(multiprocessing.active_children())
    in_workers = fit(make_module(GRPO, tiny()), data=ImageDataModule(mixed_samples(), batch_size=4, shuffle=False))
    assert set(multiprocessing.active_children()) <= before
    assert torch.equal(in_workers.gradients[0], fit(make_module(GRPO, tiny())).gradients[0])


def test_the_system_prompt_and_template_reach_the_model_and_the_answer_does_not(tiny):
    samples = [sample("Why {{ 1 }}?", [picture(0)], answer="SECRET")]
    formatter = {"system_prompt": "Be brief.", "prompt_template": "{{ content }} Think."}
    recorder = fit(make_module(GRPO, tiny()), data=ImageDataModule(samples, batch_size=1, num_workers=0, **formatter))
    assert recorder.rollouts[0].prompts[0].text == (
        "<|im_start|>system: Be brief.<|end|><|im_start|>user: <|vision_start|><|image_pad|><|vision_end|>"
        "Why {{ 1 }}? Think.<|end|><|im_start|>assistant:"
    )


@pytest.mark.parametrize("template", ["Think.", "{{ content }} {{ answer }}", "{{ content", "absent.jinja"])
def test_a_template_that_loses_the_prompt_is_rejected(template):
    with pytest.raises(ConfigError, match="prompt_template"):
        ImageDataModule(prompt_template=template)


def test_bad_records_are_skipped_and_counted_only_on_request(tiny):
    def train(samples, **options):
        data = ImageDataModule(samples, batch_size=len(samples), shuffle=False, num_workers=1, **options)
        return fit(make_module(GRPO, tiny(), max_prompt_tokens=60), data=data)

    samples = [sample("long " * 20), sample("short"), sample("broken", [b"not an image"])]
    with pytest.raises(RecordError, match=r"^record 'long long.* has 119 tokens.*limit of 60"):
        train(samples)
    with pytest.warns(UserWarning, match="Skipped record"):
        recorder = train(samples, on_bad_record="skip")
    assert [prompt.sample.id for prompt in recorder.rollouts[0].prompts] == ["short"]
    assert recorder.metrics[0]["train/skipped_records"] == 2
    with pytest.warns(UserWarning, match="Skipped"), pytest.raises(RecordError, match="Every training record"):
        train(samples[:1], on_bad_record="skip")


def test_each_skipped_record_is_listed_once_for_its_split(tiny, tmp_path):
    samples = [sample("short"), sample("broken", [b"not an image"])]
    data = ImageDataModule(samples, samples, batch_size=2, num_workers=0, on_bad_record="skip")
    with pytest.warns(UserWarning, match="Skipped"):
        fit(make_module(GRPO, tiny()), 2, data, callbacks=[CompletionsLog()], default_root_dir=tmp_path)
    lines = read_jsonl(tmp_path / "skipped.jsonl")
    assert [(line["step"], line["split"]) for line in lines] == [(0, "val"), (1, "train")]
    assert all(line["message"].startswith("record 'broken': an embedded image cannot be read") for line in lines)


def test_a_template_may_be_a_file_and_may_depend_on_the_problem_type(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ content }}{% if problem_type == 'OCR' %} Copy it.{% endif %}\n")
    formatter = ImageDataModule(prompt_template=str(tmp_path / "t.jinja")).formatter
    assert formatter(sample("Read.")).question == "Read."
    assert formatter(replace(sample("Read."), columns={"problem_type": "OCR"})).question == "Read. Copy it."


def test_a_video_is_rejected_even_where_bad_records_are_skipped(tiny):
    data = ImageDataModule([replace(sample("?"), videos=["a.mp4"])], batch_size=1, on_bad_record="skip")
    with pytest.raises(ConfigError, match="Use --data VideoDataModule"):
        data.setup("fit")
    dataset = data._dataset(data.sources["train"], make_module(GRPO, tiny()).preparer)
    assert not dataset.collate([dataset[0]]).skip_bad


def test_one_pixel_and_thin_strips_train_or_are_rejected_by_id(family):
    sizes = [(1, 1), (3, 500), (500, 3), (28, 5000), (5000, 1)]
    samples = [sample(f"{width} x {height}", [picture(0, width, height)]) for width, height in sizes]
    data = ImageDataModule(samples, batch_size=len(samples), shuffle=False, num_workers=0, on_bad_record="skip")
    with warnings.catch_warnings(record=True, action="always") as caught:
        recorder = fit(make_module(GRPO, family), data=data)
    kept = {prompt.sample.id: prompt for prompt in recorder.rollouts[0].prompts}
    said = " ".join(str(each.message) for each in caught)
    assert "1 x 1" in kept
    assert all(each.id in kept or f"Skipped record '{each.id}'" in said for each in samples)
    assert recorder.gradients[0].isfinite().all()
