import json
import re
import sys
from functools import cache

import pytest
from mmrl.datamodules.sheets import DigitRow, RedDigit

from mmrl import GRPO, PEPO, SFT
from mmrl.cli.recipes import recipes
from mmrl.cli.trainer import TrainerCLI
from mmrl.samplers import NativeSampler, VLLMSampler
from tests.helpers import read_jsonl, read_metrics, write_jsonl
from tests.mmrl.teachers.models import save_teacher

RL_RECIPES = [name for name in recipes() if not name.startswith(("quickstart", "video-r1"))]
TOP_P = {"video-ktr": 0.95, "vppo": 0.99, "pgpo": 0.99}


@cache
def build(name, *words):
    """Shared between tests, so they only read it."""
    return TrainerCLI(None, ["--config", name, "--trainer.accelerator", "cpu", *words])


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_builds_its_module_data_and_trainer(name):
    cli = build(name)
    assert isinstance(cli.model, SFT if name.endswith("sft") else GRPO)
    assert cli.datamodule.sources["test" if name.endswith("benchmarks") else "train"]
    assert cli.trainer.default_root_dir.endswith(name)
    assert cli.datamodule.qwen_vl_utils == ("Qwen" in cli.model.model_name)


@pytest.mark.parametrize("cls", [GRPO, PEPO])
def test_a_short_class_name_changes_the_method_and_keeps_the_recipes_options(cls):
    model = build("quickstart", "--model", cls.__name__).model
    assert (type(model), model.learning_rate, model.loss.terms) == (cls, 1e-5, [])


def test_a_method_gets_its_own_defaults_wherever_it_is_named():
    for words in (["--model.model_name", "x", "--model=PEPO"], ["--model", "PEPO", "--model.model_name", "x"]):
        assert TrainerCLI(None, words).model.loss.terms[0].coef == 0.001


@pytest.mark.parametrize(
    ("name", "rollout", "update", "group", "tokens", "rate"),
    [
        ("geometry3k", 512, 128, 5, (2048, 2048), 1e-6),
        ("geometry3k-32b", 512, 128, 5, (2048, 2048), 1e-6),
        ("video-ktr", 8, 8, 8, (16384, 768), 2e-6),
        ("vppo", 384, 128, 8, (4096, 2048), 1e-6),
        ("pgpo", 384, 128, 5, (4096, 2048), 1e-6),
    ],
)
def test_a_recipe_has_the_published_sizes_over_all_its_gpus(name, rollout, update, group, tokens, rate):
    cli = build(name)
    model, prompts = cli.model, cli.datamodule.batch_size * cli.trainer.num_devices * cli.trainer.num_nodes
    assert (prompts, prompts // model.minibatches, model.sampling.group_size) == (rollout, update, group)
    assert (model.max_prompt_tokens, model.sampling.max_new_tokens, model.learning_rate) == (*tokens, rate)


@pytest.mark.parametrize("name", RL_RECIPES)
def test_a_gpu_recipe_samples_with_vllm_and_its_authors_top_p(name):
    cli = build(name)
    assert isinstance(cli.model.sampler, VLLMSampler)
    assert cli.model.sampler.top_p == TOP_P.get(name, 1)
    assert cli.trainer.num_devices % cli.model.sampler.tensor_parallel_size == 0  # an engine stays within a node


def test_a_recipe_keeps_its_top_p_when_the_native_sampler_is_chosen():
    sampler = build("video-ktr", "--model.sampler", "native").model.sampler
    assert isinstance(sampler, NativeSampler)
    assert sampler.top_p == 0.95


def test_the_sbatch_example_asks_for_the_ranks_of_its_recipe():
    script = recipes()["two-nodes"].with_suffix(".sbatch").read_text()
    trainer = build(re.search(r"srun --kill-on-bad-exit=1 mmrl fit --config (\S+)", script)[1]).trainer
    asked = dict(re.findall(r"#SBATCH --([\w-]+)=(\S+)", script))
    assert (int(asked["nodes"]), int(asked["ntasks-per-node"])) == (trainer.num_nodes, trainer.num_devices) == (2, 8)


@pytest.mark.parametrize("name", RL_RECIPES)
def test_a_gpu_recipe_trains_with_a_tiny_model_and_other_data(name, project, mmrl, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    records = [{**each, "problem_type": "numerical"} for each in read_jsonl(project / "data.jsonl")]
    write_jsonl(project / "typed.jsonl", records)
    model = tiny({"geometry3k-qwen3": "qwen3_vl", "geometry3k-qwen35": "qwen3_5"}.get(name, "qwen2_5_vl"))
    words = [
        f"--model.model_name {model} --model.max_new_tokens 4 --model.val_samples 1 --model.group_size 2",
        '--model.processor_kwargs {"size":{"shortest_edge":3136,"longest_edge":12544}}',
        "--model.max_sampling_rounds 1 --model.rewards+ my_rewards.py:odd --model.pass_reward odd",
        "--model.bonuses [] --data.train typed.jsonl --data.val typed.jsonl --data.batch_size 4 --data.num_workers 0",
        "--trainer.max_epochs 1 --trainer.accelerator cpu --trainer.strategy auto --trainer.devices 1",
        "--trainer.num_nodes 1 --trainer.num_sanity_val_steps 0",
    ]
    words += ["--model.rewards [my_rewards.py:odd]"] * (name == "deepeyes")  # in the place of its judge
    words += [f"--model.teacher {save_teacher(model, project / 'teacher')}"] if "distill" in name else []
    status, printed = mmrl("fit", "--config", name, *" ".join(words).split())
    assert status == 0, printed
    assert read_metrics(project / "runs" / name / "version_0")[0]["train/grad_norm"] > 0


def test_video_r1s_warm_start_and_benchmarks_run_on_records_in_its_layout(project, mmrl, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    record = {"problem_id": 1, "problem": "Which?", "data_type": "image", "problem_type": "multiple choice"}
    record |= {"options": ["A. Red", "B. Blue"], "solution": "<answer>B</answer>", "path": "../0.png"}
    benchmarks = build("video-r1-benchmarks").datamodule.sources["test"]
    files = {f"Evaluation/eval_{name}.json": record for name in benchmarks}
    files["Video-R1-data/Video-R1-COT-165k.json"] = record | {"process": "<think>It is blue.</think>"}
    for name, content in files.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(json.dumps([content]))
    here = "--trainer.accelerator cpu --trainer.strategy auto --trainer.devices 1 --data.num_workers 0"
    small = [*here.split(), "--model.max_new_tokens", 2, "--model.model_name"]
    status, printed = mmrl("fit", "--config", "video-r1-sft", *small, tiny())
    assert status == 0, printed
    assert read_metrics(project / "runs/video-r1-sft/version_0")[0]["train/grad_norm"] > 0
    status, printed = mmrl("test", "--config", "video-r1-benchmarks", *small, *project.glob("runs/*/*/*/last.ckpt"))
    assert status == 0, printed
    status, printed = mmrl("compare", "runs", "--json")
    assert json.loads(printed)["benchmarks"] == [f"test/{name}" for name in benchmarks]


@pytest.mark.long
def test_the_quickstarts_of_teachers_and_tools_run_with_a_tiny_model(project, mmrl, tiny):
    short = "--trainer.max_steps 1 --trainer.limit_val_batches 1 --data.val_batch_size 2 --data.batch_size 2"
    short += " --trainer.accelerator cpu --data.num_workers 0 --model.max_new_tokens 3"
    small = ["--model.model_name", tiny("smolvlm"), "--model.processor_kwargs", "null"]
    for name, words in [("quickstart-distill", small), ("quickstart-zoom-sft", small), ("quickstart-zoom", [])]:
        status, printed = mmrl("fit", "--config", name, *short.split(), *words)
        assert status == 0, printed
    assert read_metrics(project / "runs/quickstart-distill/version_0")[1]["train/teacher_abs_gap"] > 0
    assert read_metrics(project / "runs/quickstart-zoom-sft/version_0")[0]["train/length"] > 80  # the call, too


def test_no_two_splits_share_a_sheet():
    for cls in (RedDigit, DigitRow):
        layouts = [tuple(layout) for split in ("train", "val", "test") for layout in cls(split).layouts]
        assert len(set(layouts)) == len(layouts) > 5000


@pytest.mark.pretrained
def test_the_quickstart_trains_the_real_model(tmp_path, mmrl):
    short = "--trainer.max_steps 2 --trainer.limit_val_batches 1 --data.val_batch_size 4 --trainer.accelerator cpu"
    options = ["--trainer.default_root_dir", tmp_path, "--trainer.enable_checkpointing", "false"]
    status, printed = mmrl("fit", "--config", "quickstart", *short.split(), *options)
    steps = [row for row in read_metrics(tmp_path / "version_0") if "train/loss" in row]
    assert status == 0
    assert max(row["train/grad_norm"] for row in steps) > 0
    assert max(row["train/sampler_gap"] for row in steps) < 1e-4
    assert "before training ->" in printed
