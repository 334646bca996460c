import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from mmrl import GRPO, SFT, LoRA
from tests.helpers import SMOLVLM2, doc_commands, doc_examples, fit, make_module
from tests.mmrl.policy.oracle import Oracle
from tests.mmrl.text_runs import assert_same_model, train

SMALL_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}


@pytest.mark.parametrize("lora", [None, LoRA(4)])
def test_an_export_loads_in_plain_transformers_and_gives_the_trained_log_probs(family, lora, mmrl, tmp_path):
    processor = SMALL_TILES if "smolvlm" in family else None
    module = make_module(GRPO, family, lora=lora, freeze_vision=False, processor_kwargs=processor, learning_rate=1e-2)
    (rollouts,) = fit(module).rollouts
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert mmrl("export", tmp_path / "a.ckpt", tmp_path / "out")[0] == 0
    trained, oracle = module.policy.measure(rollouts).logp, Oracle(tmp_path / "out")
    assert (trained - rollouts.old_logp).abs().max() > 0.1
    oracle.assert_matches(rollouts, {"logp": trained}, module.policy.vocabulary.banned_ids)
    assert oracle.model.generation_config.eos_token_id == module.policy.model.generation_config.eos_token_id
    assert oracle.processor.chat_template == module.policy.adapter.processor.chat_template
    assert oracle.model.config.get_text_config()._attn_implementation == "sdpa"
    reopened = GRPO.load_from_checkpoint(tmp_path / "a.ckpt")
    assert torch.equal(reopened.policy.measure(rollouts).logp, trained)
    status, printed = mmrl("export", tmp_path / "a.ckpt", tmp_path / "adapter", "--adapter")
    if not lora:
        assert (status, "trained without LoRA" in printed) == (1, True)
        return
    oracle.processor = AutoProcessor.from_pretrained(tmp_path / "adapter")
    oracle.model = AutoModelForImageTextToText.from_pretrained(family)
    PeftModel.from_pretrained(oracle.model, tmp_path / "adapter")
    oracle.assert_matches(rollouts, {"logp": trained}, module.policy.vocabulary.banned_ids)
    assert_as_vllm_reads(tmp_path / "adapter", rank=4)


def assert_as_vllm_reads(folder, rank):
    """What vLLM's LoRA loader asks of the two files. It scales every layer by the one alpha and rank."""
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["r"], config["bias"], "target_modules" in config) == (rank, "none", True)
    assert not any(config[name] for name in ("modules_to_save", "use_dora", "rank_pattern", "alpha_pattern"))
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        side = re.fullmatch(r"base_model\.model\.[\w.]+\.lora_([AB])\.weight", name)[1]
        assert values.shape["AB".index(side)] == rank or ".experts" in name


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [("llama", ["q_proj", "v_proj"], ["v_proj", "up_proj"]), ("qwen3_moe", ["experts"], ["q_proj", "experts"])],
)
def test_adapters_on_top_of_adapters_export_as_one(kind, first, second, tiny, mmrl, tmp_path):
    warm = train(SFT, tiny(kind), tmp_path / "sft.ckpt", lora=LoRA(2, 5, first))
    module = train(GRPO, str(tmp_path / "sft.ckpt"), tmp_path / "rl.ckpt", lora=LoRA(3, 4, second))
    for name, trained, rank in (("sft", warm, 2), ("rl", module, 5)):
        assert mmrl("export", tmp_path / f"{name}.ckpt", tmp_path / name, "--adapter")[0] == 0
        assert_same_model(AutoPeftModelForCausalLM.from_pretrained(tmp_path / name), trained)
        assert_as_vllm_reads(tmp_path / name, rank)
    assert mmrl("export", tmp_path / "rl.ckpt", tmp_path / "whole")[0] == 0
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), module)


def test_adapters_on_a_whole_checkpoint_need_it_as_a_folder(tiny, mmrl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(SFT, tiny("llama"), "sft.ckpt")
    module = train(GRPO, "sft.ckpt", "rl.ckpt", lora=LoRA(2))
    assert "export that starting point as a whole model" in mmrl("export", "rl.ckpt", "out", "--adapter")[1]
    assert mmrl("export", "sft.ckpt", "warm")[0] == 0
    assert mmrl("export", "rl.ckpt", "out", "--adapter", "--model_name", "warm")[0] == 0
    assert_same_model(AutoPeftModelForCausalLM.from_pretrained("out"), module)


def test_the_checkpoints_page(project, mmrl, tiny, capsys):
    short = ["--trainer.max_steps", 1, "--data.val", "null", "--model.rewards", "[ExactAnswer]"]
    assert mmrl("fit", "--config", "run.yaml", "--model.lora.rank", 2, *short)[0] == 0
    for words in doc_commands("checkpoints.md"):
        assert mmrl(*words, *short * (words[0] == "fit"))[0] == 0, words
    assert_as_vllm_reads(project / "my-adapter", rank=2 + 16)
    exec("".join(doc_examples("checkpoints.md", "python")).replace(SMOLVLM2, tiny()), {})
    assert re.search(r"ExactAnswer.* 1e-06$", capsys.readouterr().out)
    explain = ["--image", "0.png", "--prompt", "?", "--completion", "A cat.", "--out", "a.html"]
    assert mmrl("explain", "--model", "runs/version_1/checkpoints/last.ckpt", *explain)[0] == 0


def test_an_export_in_bf16_and_what_is_rejected(project, mmrl):
    mmrl("fit", "--config", "run.yaml", "--model.lora.rank", "2")
    checkpoint = "runs/version_0/checkpoints/last.ckpt"
    assert mmrl("export", checkpoint, "out", "--dtype", "bfloat16")[0] == 0
    assert AutoModelForImageTextToText.from_pretrained("out").dtype == torch.bfloat16
    before = set(project.iterdir())
    for words, message in [
        ([checkpoint, "out"], "is not an empty folder"),
        (["run.yaml", "new"], "checkpoint run.yaml"),
    ]:
        status, printed = mmrl("export", *words)
        assert (status, message in printed) == (1, True)
    assert set(project.iterdir()) == before
