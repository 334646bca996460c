import inspect
import shlex

import pytest
import torch
from mmrl.datamodules import ImageDataModule
from mmrl.datamodules.layouts.fields import FIELDS

from mmrl.cli.trainer import TrainerCLI
from tests.helpers import ROOT, doc_commands, doc_examples, picture

# What the options of TRL, EasyR1 and verl map to.
MIGRATED = """
--data.train train.parquet --data.val val.parquet --data.columns '{prompt: query, answer: label}'
--data.media_root images --data.prompt_template math.jinja
--model.processor_kwargs '{size: {shortest_edge: 262144, longest_edge: 4194304}}' --data VideoDataModule --data.fps 2
--model.max_prompt_tokens 2048 --data.on_bad_record skip --data.shuffle false
--model.rewards '[score.py:compute_score]' --model.group_size 8 --data.batch_size 64 --model.minibatches 4
--model.passes 2 --model.micro_batch_tokens 16384 --trainer.max_steps 400 --trainer.max_epochs 15
--model.max_new_tokens 2048 --model.temperature 1.0
--model.sampler NativeSampler --model.sampler.top_p 0.99 --model.sampler.top_k 50
--model.val_samples 4 --model.val_temperature 0.6
--model.sampler VLLMSampler --model.sampler.gpu_memory_utilization 0.4
--model.sampler VLLMSampler --model.sampler.tensor_parallel_size 2
--model.sampler VLLMServerSampler --model.sampler.url http://localhost:8000 --model.kl_coef 0.01
--model.objective '{class_path: ClippedObjective, init_args: {clip_low: 0.2, clip_high: 0.28, dual_clip: 3}}'
--model.aggregation TokenMean --model.aggregation SequenceMean --model.aggregation ConstantMean
--model.advantage UnscaledAdvantage --model.advantage RLOO --model.objective GSPO --model.objective CISPO
--model.objective SoftSAPO --model.dynamic_sampling true --model.max_sampling_rounds 20
--model.correction MaskedCorrection --model.correction TruncatedCorrection --model.credit DropTruncatedCredit
--trainer.callbacks+ ClipCov --trainer.callbacks+ KLCov --trainer.callbacks+ TopEntropyMask
--trainer.callbacks+ AdaptiveEntropyBonus --model.model_name Qwen/Qwen2.5-VL-3B-Instruct --model.freeze_vision false
--model.lora '{rank: 16, alpha: 32}' --model.gradient_checkpointing true --model.learning_rate 1e-6
--model.optimizer torch.optim.AdamW --model.optimizer.weight_decay 0.01 --model.warmup_steps 10 --model.lr_decay cosine
--model.max_grad_norm 1.0 --trainer.precision bf16-mixed
--trainer.strategy fsdp --trainer.devices 8 --trainer.num_nodes 2 --trainer.val_check_interval 5
--trainer.callbacks+ LastCheckpoint --trainer.callbacks.every_n_steps 20 --trainer.default_root_dir runs/mine
--ckpt_path last.ckpt --seed_everything 1
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Those that the two pages name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    picture(0, 640, 480).save("shelf.png")
    for name, text in {
        "train.jsonl": doc_examples("data.md", "json")[0] * 16,
        "val.jsonl": doc_examples("data.md", "json")[0],
        "own.csv": "query,figure,label\nWhat is it?,shelf.png,a shelf\n",
        "score.py": "def compute_score(reward_inputs):\n    return [{'overall': 1} for _ in reward_inputs]\n",
        "math.jinja": "{{ content | trim }} Think first.",
    }.items():
        (tmp_path / name).write_text(text)


def test_every_option_and_role_is_on_the_page():
    page = (ROOT / "docs/data-reference.md").read_text("utf-8")
    assert [name for name in [*inspect.signature(ImageDataModule).parameters, *FIELDS] if f"`{name}`" not in page] == []


@pytest.mark.parametrize("example", doc_examples("data.md", "yaml"), ids=["columns", "template", "mixing"])
def test_the_config_examples(example, mmrl, tmp_path, tiny):
    (tmp_path / "run.yaml").write_text(example)
    status, printed = mmrl("check", "--config", "run.yaml", "--model.model_name", tiny(), "--workers", 0)
    assert status == 0, printed
    assert "no answer" not in printed


CURRICULUM = [words for words in doc_commands("data.md") if "runs/sampled" in str(words) or "difficulty" in str(words)]
OTHERS = [words for words in doc_commands("data.md") + doc_commands("migrating.md") if words not in CURRICULUM]


@pytest.mark.parametrize("words", OTHERS, ids=" ".join)
def test_the_commands(words, mmrl, tiny):
    small = ["--model.model_name", tiny("smolvlm"), "--model.max_new_tokens", 2, "--model.group_size", 2]
    short = ["--trainer.max_steps", 1, "--trainer.accelerator", "cpu", "--data.num_workers", 0]
    status, printed = mmrl(*words, *(small + short) * (words[0] == "fit" or "--config" in words))
    assert status == 0, printed


def test_the_curriculums_commands(mmrl, tiny, tmp_path):
    (tmp_path / "train.jsonl").write_text(doc_examples("data.md", "json")[0] * 2)
    small = ["--model.model_name", tiny("smolvlm"), "--model.max_new_tokens", 2, "--model.group_size", 2]
    short = ["--trainer.max_steps", 1, "--trainer.accelerator", "cpu", "--data.num_workers", 0]
    for words in CURRICULUM:
        own = [*small, *short, "--data.val", "null", "--data.batch_size", 2] * ("--config" in words)
        status, printed = mmrl(*words, *own)
        assert status == 0, printed
    assert "2 stages" in str(torch.load(next(tmp_path.glob("runs/**/last.ckpt")))["loops"])


def test_the_output_of_check(mmrl, tmp_path):
    record = doc_examples("data.md", "json")[0]
    lines = [record, record.replace("<image>", "<image><image>"), '{"problem": "Two and two?", "answer": 4}\n']
    (tmp_path / "train.jsonl").write_text("".join(lines))
    assert mmrl("check", "train.jsonl") == (1, doc_examples("data.md", "text")[0])


def test_the_python_example(capsys):
    exec(doc_examples("data.md", "python")[0], {})
    assert capsys.readouterr().out == "16 How many jars are on the shelf? 4 (640, 480)\n"


class Parsed(Exception):
    pass


def test_the_command_line_takes_every_option_that_other_trainers_options_map_to(tmp_path, monkeypatch):
    def stop(cli):
        raise Parsed(cli.config.fit)

    monkeypatch.setattr(TrainerCLI, "before_instantiate_classes", stop)
    (tmp_path / "last.ckpt").touch()
    words = shlex.split(MIGRATED)
    with pytest.raises(Parsed) as parsed:
        TrainerCLI("fit", words)
    (config,) = parsed.value.args
    assert (config.model.init_args.minibatches, config.data.init_args.fps) == (4, 2)
