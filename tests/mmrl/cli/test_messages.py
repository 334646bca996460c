import re
import warnings

import pytest
import torch

from mmrl.policy.policy import Policy
from tests.helpers import write_jsonl
from tests.mmrl.scaling.launch import run_all


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model.model_name ./no/such/model", r"Cannot load the model './no/such/model'.*--model.model_name"),
        ("--model.model_name .", r"the folder has no config.json"),
        ("--data.train missing.jsonl", r"missing.jsonl:1 \(id 'x'\): the image 'gone.png' does not exist.*media_root"),
        ("--data.train cut.jsonl --data.batch_size 1", r"cut.jsonl:1: the image .*run.yaml' cannot be read"),
        ("--data.train absent.jsonl", r"absent.jsonl does not exist"),
        ("--data.train null", r"Set --data.train"),
        ("--data.batch_size 5", r"4 training records, too few.*--data.batch_size"),
        ("--model.max_prompt_tokens 44", r"data.jsonl:3 \(id 'two'\).*limit of 44. Raise --model.max_prompt_tokens"),
        ("--model.rewards [my_rewards.py:broken]", r"'broken' raised ZeroDivisionError.*my_rewards.py:4.*data.jsonl:3"),
        ("--model.rewards [my_rewards.py:not_a_number]", r"returned nan .*data.jsonl:3.*Return a finite number"),
        ("--model.rewards [MathAnswr]", r"Did you mean MathAnswer\?"),
        ("--model.grup_size 4", r"no option model.grup_size. Did you mean model.group_size\?"),
        ("--data.bach_size=4", r"no option data.bach_size. Did you mean data.batch_size\?"),
        ("--trainer.max_step 4", r"no option trainer.max_step. Did you mean trainer.max_steps\?"),
        ("--learning_rate 1", r"no option learning_rate. Did you mean model.learning_rate\?"),
        ("--config typo.yaml", r"no option model.temprature. Did you mean model.temperature\?"),
        ("--config nested.yaml", r"no option .*wieght. Did you mean .*weight\?"),
        ("--model.group_size many", r"group_size.*int.*many"),
        ("--model.group_size 1", r"group_size must be at least 2"),
        ("--model.sampler NativeSampler --model.sampler.top_p 2", r"top_p must be above 0"),
        ("--model PEPPO", r"no class PEPPO. Did you mean PEPO\?"),
        ("--config quickstrat", r"Did you mean quickstart\?"),
        ("--ckpt_path gone.ckpt", r"gone.ckpt does not exist"),
        ("--ckpt_path run.yaml", r"Cannot read the checkpoint"),
        ("--format_version 99", r"format version 99.*Upgrade mmrl"),
        ("--trainer.gradient_clip_val 1", r"Use --model.max_grad_norm"),
        ("--trainer.accumulate_grad_batches 2", r"Use a larger --data.batch_size"),
        ("--trainer.accelerator quantum", r"quantum.*--trainer"),
    ],
)
def test_a_users_mistake_gets_one_short_message(project, mmrl, words, message):
    write_jsonl(project / "missing.jsonl", [{"id": "x", "problem": "?", "images": ["gone.png"]}])
    write_jsonl(project / "cut.jsonl", [{"problem": "?", "images": ["run.yaml"]}])
    (project / "typo.yaml").write_text("model: {init_args: {temprature: 1}}")
    (project / "nested.yaml").write_text("model: {rewards: [{class_path: Format, init_args: {wieght: 1}}]}")
    status, printed = mmrl("fit", "--config", "run.yaml", *words.split())
    error = printed.partition("mmrl: error: ")[2].strip()
    assert status == 1
    assert re.search(message, error), error
    assert len(error) < 500
    assert "\n" not in error


def test_an_error_in_a_loader_worker_ends_the_real_command_without_a_traceback(project):
    words = ["fit", "--config", "run.yaml", "--data.num_workers", "2", "--model.max_prompt_tokens", "44"]
    statuses, printed = run_all([["-m", "mmrl", *words]], "log.txt", project)
    assert statuses == [1]
    assert "Traceback" not in printed
    assert "mmrl: error: data.jsonl:3 (id 'two')" in printed


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (Policy, "score", torch.OutOfMemoryError("CUDA out of memory."), "out of memory.*gradient_checkpointing true"),
        (torch, "save", OSError(28, "No space left"), "Cannot write the checkpoint .*last.ckpt.*No space left"),
    ],
)
def test_a_full_device_or_disk_gets_a_short_message(project, mmrl, monkeypatch, owner, name, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, name, fail)
    status, printed = mmrl("fit", "--config", "run.yaml", "--data.val", "null", "--trainer.max_steps", "1")
    assert status == 1
    assert re.search(f"mmrl: error: .*{message}", printed)


def test_lightnings_advice_to_sum_metrics_again_is_hidden(mmrl):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        mmrl("fit")
        for text in ("It is recommended to use `self.log('step', ..., sync_dist=True)` when logging", "Another"):
            warnings.warn(text, stacklevel=1)
    assert [str(each.message) for each in shown if each.filename == __file__] == ["Another"]


def test_without_a_model_name(mmrl):
    assert "--model.model_name is not set" in mmrl("fit")[1]


def test_an_unknown_command(mmrl):
    assert mmrl("fitt") == (
        1,
        "\nmmrl: error: 'fitt' is not a command. Did you mean fit? Run `mmrl --help` for the list.\n",
    )
