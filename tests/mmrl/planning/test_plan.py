import json
import re
import shutil
from functools import cache
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import yaml
from torch.profiler import ProfilerActivity, profile
from transformers import AutoConfig

from mmrl.cli import main
from mmrl.cli.recipes import recipes
from mmrl.planning.recurrent import RepeatedScan
from mmrl.planning.repeats import Repeats
from tests.helpers import doc_commands, picture, write_jsonl
from tests.shapes import save_shape
from tests.tiny import ALL_FAMILIES, TEXT_MODELS

GIB = 2**30
FSDP = "--trainer.strategy fsdp --trainer.devices 8 --trainer.precision bf16-mixed"
SHORT = "--data.batch_size 2 --model.group_size 2 --model.max_new_tokens 40 --media_size 56x56"


@pytest.fixture(scope="module")
def shape(tiny, tmp_path_factory):
    """Gives a folder with a config and a processor, and no weights. Or for a family, its tiny model."""
    kinds = [*ALL_FAMILIES, *TEXT_MODELS]
    return cache(lambda size: tiny(size) if size in kinds else save_shape(size, tmp_path_factory.mktemp(size)))


@pytest.fixture
def plan(shape, capsys):
    """Gives the JSON of a plan, with the rest of what was printed as ``text``."""

    def run(words, size="small"):
        folder = shape(size) if isinstance(size, str) else size
        main(["plan", "--json", *words.split(), "--model.model_name", str(folder)])
        printed = capsys.readouterr()
        return {**json.loads(printed.out), "text": printed.err}

    return run


def test_a_micro_batch_of_3b_takes_few_operations(plan):
    whole = "--model.freeze_vision false --model.gradient_checkpointing true --model.micro_batch_tokens 16384"
    batch = "--data.batch_size 6 --model.group_size 5 --answer_tokens 400 --media_size 600x450 --text_tokens 114"
    found = plan(f"{FSDP} {whole} {batch} --model.sampler vllm", "3B")
    assert "6 prompts of 450 tokens" in found["text"]  # with their completions, 14,700
    update, weights = found["phases"]["update"], 3.75e9
    assert update["device_ops"] < 20_000
    # Each of 8 ranks holds its share of the weights and of Adam's two moments, in float32.
    assert found["phases"]["at_rest"]["peak_gib"] == pytest.approx(12 * weights / 8 / GIB, rel=0.01)
    # It sends 7/8 of: the weights in bf16, the blocks again for the backward pass, and the gradient in float32.
    assert update["sent_gb"] == pytest.approx(7 / 8 * (2 * weights + 2 * 2.77e9 + 4 * weights) / 1e9, rel=0.01)


GPU_RECIPES = [name for name in recipes() if "quickstart" not in name]


@pytest.mark.parametrize(
    "recipe", [pytest.param(x, marks=[pytest.mark.long] * (x != "geometry3k")) for x in GPU_RECIPES]
)
def test_every_gpu_recipe_takes_under_70_gib(recipe, plan, shape):
    text = recipes()[recipe].read_text()
    name = re.search(r"model_name: \S*?(Qwen3\S*?B|\d+B)", text)[1]
    size = yaml.safe_load(text)["data"]["init_args"].get("batch_size", 8)
    # Of several updates, one is enough: they are alike, and each takes long to plan.
    updates = re.search(r"minibatches: (\d+)", text)
    one_update = f"--data.batch_size {size // int(updates[1])} --model.minibatches 1" if updates else ""
    teacher = f"--model.teacher {shape('32B')}" if "distill" in recipe else ""
    found = plan(f"--config {recipe} {one_update} {teacher}", name)
    assert found["fits"]
    assert found["phases"]["at_rest"]["peak_gib"] < found["phases"]["update"]["peak_gib"] <= found["peak_gib"] < 70


def test_observations_and_a_critic_add_to_the_plan(plan):
    words = "--data.batch_size 1 --model.group_size 2 --model.max_new_tokens 16 --media_size 112x112 --text_tokens 40"
    plain, tools, critic = (
        plan(f"{more} {words}", "qwen2_5_vl")["phases"]["update"]["tflop"]
        for more in ("", "--model.tools [CropImage] --model.max_observation_tokens 400", "--model PPO")
    )
    assert min(tools, critic) > 1.5 * plain


def test_the_peak_is_that_of_a_real_run(tmp_path, plan, mmrl, monkeypatch):
    """The real run is measured by torch's allocator. Its activations take about as much as its weights and Adam."""
    model = save_shape("small", tmp_path / "model", weights=True)
    for number in range(2):
        picture(number, 448, 448).save(tmp_path / f"{number}.png")
    records = [{"problem": "<image>" + "a" * 70, "images": [f"{number}.png"], "answer": "1"} for number in range(2)]
    words = (
        "--model.kl_coef 0.01 --model.freeze_vision false --model.micro_batch_tokens 2048 --model.group_size 16 "
        "--model.min_new_tokens 8 --model.max_new_tokens 8 --data.batch_size 2 --data.num_workers 0 "
        f"--data.train {write_jsonl(tmp_path / 'data.jsonl', records)} --trainer.max_steps 2 "
        "--trainer.logger false --trainer.enable_checkpointing false"
    )
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the profiler would miss weights that other threads load
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        assert mmrl("fit", "--model.model_name", model, *words.split(), "--trainer.accelerator", "cpu")[0] == 0
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    measured = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    # The second is a GPU's path, but for the attention kernel that a CPU lacks.
    for path in ("--trainer.accelerator cpu", "--model.speedups.varlen_attention false"):
        planned = plan(f"{words} {path} --media_size 448x448 --text_tokens 94")
        assert planned["peak_gib"] == pytest.approx(measured / GIB, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        f"--model VPPO --model.kl_coef 0.1 --model.freeze_vision false {FSDP} --trainer.devices 2 "
        "--trainer.num_nodes 2",
        "--model PEPO --trainer.devices 2 --model.minibatches 4",
    ],
)
def test_work_that_is_multiplied_costs_what_it_would_if_it_ran(options, plan, monkeypatch):
    words = f"{options} {SHORT} --data.batch_size 4 --model.micro_batch_tokens 150 --model.max_new_tokens 4"
    multiplied = plan(words)["phases"]
    monkeypatch.setattr(Repeats, "once", lambda self, key, work, instead=None: work())
    run = plan(words)["phases"]
    assert list(run) == list(multiplied)
    for name, figures in run.items():
        assert multiplied[name] == pytest.approx(figures, rel=0.02), name


@pytest.mark.parametrize("checkpointing", [False, True])
def test_so_does_a_recurrent_layers_scan(checkpointing, plan, monkeypatch):
    words = f"{SHORT} --model.group_size 16 --model.kl_coef 0.1 --model.gradient_checkpointing {checkpointing}"
    multiplied = plan(f"{words} --model.sampler vllm", "qwen3_5")["phases"]
    monkeypatch.setattr(RepeatedScan, "__call__", lambda _, scan, *args, **options: scan(*args, **options))
    run = plan(f"{words} --model.sampler vllm", "qwen3_5")["phases"]
    for name in ("reference", "update"):
        assert multiplied[name] == pytest.approx(run[name], rel=0.05), name


def test_a_mixture_holds_all_its_experts_and_computes_with_the_chosen_ones(plan, tiny, tmp_path):
    def update(**sizes):
        config = AutoConfig.from_pretrained(shutil.copytree(tiny("qwen3_moe"), tmp_path, dirs_exist_ok=True))
        config.update({"moe_intermediate_size": 4096, **sizes})
        config.save_pretrained(tmp_path)
        phases = plan(f"{SHORT} --model.loss_terms [RouterLoss]", tmp_path)["phases"]
        return phases["at_rest"]["peak_gib"], phases["update"]["tflop"]

    memory, work = update()
    assert update(num_experts=8) == pytest.approx((2 * memory, work), rel=0.05)
    assert update(num_experts_per_tok=4) == pytest.approx((memory, 2 * work), rel=0.05)


@pytest.mark.parametrize(
    ("kind", "options", "assumed"),
    [
        ("gemma3", "--model VPPO", "132 tokens (4 for an image), each with 2 completions"),
        ("qwen3_5_moe", "--model.sampler NativeSampler --model.sampler.replay_routing true", "(4 for an image)"),
        ("llama", "", "2 prompts of 128 tokens, each"),
    ],
)
def test_padded_and_text_only_models_are_planned(kind, options, assumed, plan):
    found = plan(f"{options} {SHORT}", kind)
    assert assumed in found["text"]
    assert min(found["phases"][name]["tflop"] for name in ("sample", "update")) > 0


@pytest.mark.parametrize(
    "options",
    [
        "--model Distill --model.teacher MODEL",
        f"--model VisionOPD {FSDP}",
        "--model GRPO --model.credit RLCSDCredit",
        "--model Distill --model.method AOPD --model.teacher.model_name MODEL --model.teacher.url http://127.0.0.1:1",
        "--model Distill --model.teacher.num_frames 4 --data VideoDataModule --data.num_frames 2",
        "--model TGDPO --model.teacher MODEL --model.group_size null",
    ],
)
def test_a_teacher_is_planned(options, plan, shape):
    phases = plan(f"{SHORT} {options.replace('MODEL', shape('small'))}")["phases"]
    assert phases["update"]["tflop"] > 0
    assert (phases["teacher"]["tflop"] > 0) == ("url" not in options)


def test_a_strategy_is_planned_as_plain_groups_beside_its_teacher(plan, shape):
    plain = plan(SHORT)
    guided = plan(f"{SHORT} --model.source MENTOR --model.source.teacher {shape('small')} --model.source.source LATR")
    assert guided["phases"]["update"]["tflop"] == plain["phases"]["update"]["tflop"]
    assert guided["phases"]["at_rest"]["peak_gib"] > plain["phases"]["at_rest"]["peak_gib"]


def test_sft_samples_nothing(plan):
    found = plan("--model SFT --media_size 56x56 --answer_tokens 600")
    assert "each with a response of 600" in found["text"]
    assert list(found["phases"]) == ["at_rest", "update", "optimizer"]


def test_native_sampling_syncs_once_in_16_tokens(plan):
    short, long = (plan(f"{SHORT} --model.max_new_tokens 330 --answer_tokens {n}")["phases"] for n in (160, 320))
    assert long["sample"]["host_syncs"] - short["sample"]["host_syncs"] == 160 / 16
    assert long["sample"]["tflop"] > 1.5 * short["sample"]["tflop"]


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ("--gpu_gib 0.06", "--trainer.strategy fsdp"),
        ("--gpu_gib 0.2 --model.max_new_tokens 2000 --model.sampler vllm", "--model.gradient_checkpointing true"),
        ("--gpu_gib 0.3 --model.sampler vllm --model.sampler.gpu_memory_utilization 0.9", "gpu_memory_utilization 0.7"),
    ],
)
def test_a_run_that_does_not_fit_names_what_to_change(options, setting, plan):
    found = plan(f"{SHORT} {options}")
    assert not found["fits"]
    assert setting in found["text"].partition("It does not fit")[2]


def test_the_pages_command_prints_every_phase_and_writes_no_file(shape, mmrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [*doc_commands("plan.md")[0], "--model.model_name", shape("small"), *SHORT.split()]
    status, printed = mmrl(*words, "--data.batch_size", 4, "--ckpt_path", "absent.ckpt")
    phases = ["phase", "at_rest", "sample", "reference", "old_policy", "update", "optimizer", "validate"]
    assert status == 0
    assert [line.split()[0] for line in printed.split("\n\n")[1].splitlines()] == phases
    assert "vLLM: its memory is taken to be its share of the GPU, 48.0 GiB" in printed
    assert not list(Path().iterdir())
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--media_size 600", "--media_size must be like 600x450"),
        ("--answer_tokens 513", "above --model.max_new_tokens"),
        ("--model.max_prompt_tokens 100", "Lower --text_tokens"),
        ("--model.group_sise 4", "Did you mean model.group_size?"),
        ("--model.sampler vllm --model.sampler.tensor_parallel_size 2", "must divide the number of ranks"),
    ],
)
def test_bad_options_are_named(options, message, shape, mmrl):
    status, printed = mmrl("plan", "--model.model_name", shape("small"), *options.split())
    assert status == 1
    assert message in printed


def test_a_run_that_starts_from_a_lora_checkpoint_is_planned(project, mmrl):
    options = ["--config", "run.yaml", "--model.lora.rank", 2, "--data.val", "null", "--model.rewards", "[ExactAnswer]"]
    assert mmrl("fit", *options, "--trainer.max_steps", 1)[0] == 0
    assert "It fits" in mmrl("plan", *options, "--model.model_name", "runs/version_0/checkpoints/last.ckpt")[1]
