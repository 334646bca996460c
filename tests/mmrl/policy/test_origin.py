"""All that ``model_name`` can be, and the options that say how it is loaded."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from mmrl import GRPO, SFT, LoRA
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, flat, sample
from tests.mmrl.text_runs import assert_same_model, log_probs, new_module, text_data, train


@pytest.fixture(autouse=True)
def _users_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(tiny("llama"), "base")


def load(name="base", **options):
    return AutoModelForCausalLM.from_pretrained(name, **options)


def built(model_name, **options):
    module = new_module(GRPO, model_name, **options)
    module.configure_model()
    return module


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def assert_reference_is(start, module, steps=2, ckpt_path=None):
    """Train it until it has moved, and compare the reference's log-probs with those of the module that it began as."""
    rollouts = fit(module, steps, text_data(), ckpt_path).rollouts[-1]
    expected = start.policy.measure(rollouts).logp
    torch.testing.assert_close(rollouts.signals["ref_logp"], expected, atol=1e-4, rtol=0)
    assert (module.policy.measure(rollouts).logp - expected).abs().max() > 0.01


@pytest.mark.parametrize("first", [None, LoRA(2)], ids=["whole", "lora"])
@pytest.mark.parametrize("second", [None, LoRA(3)], ids=["whole", "lora"])
def test_rl_starts_from_an_sft_checkpoint_which_stays_its_reference_when_it_resumes(first, second):
    warm = train(SFT, "base", "sft.ckpt", lora=first)
    assert (log_probs(warm) - log_probs(load())).abs().max() > 0.01
    assert_same_model(built("sft.ckpt", lora=second), warm)
    trained = train(GRPO, "sft.ckpt", "rl.ckpt", lora=second, kl_coef=0.1)
    assert_same_model(built("rl.ckpt"), trained)
    assert_reference_is(warm, new_module(GRPO, "sft.ckpt", lora=second, kl_coef=0.1), ckpt_path="rl.ckpt")


def test_a_lora_checkpoint_lacks_its_base_and_knows_it_again():
    trained = train(SFT, "base", "a.ckpt", lora=LoRA(2))
    checkpoint = torch.load("a.ckpt")
    assert checkpoint["mmrl"]["format_version"] == 2
    assert set(checkpoint["state_dict"]) == {name for name, each in trained.named_parameters() if each.requires_grad}
    other = load()
    other.to(torch.bfloat16).save_pretrained("base")
    built("a.ckpt")
    torch.nn.init.normal_(other.model.layers[0].mlp.up_proj.weight, std=0.02)
    other.save_pretrained("base")
    for use in (built, SFT.load_from_checkpoint):
        with pytest.raises(ConfigError, match="its adapters were trained on other weights"):
            use("a.ckpt")


def test_a_start_is_found_from_any_folder_is_never_written_over_and_is_named_if_gone(monkeypatch, tmp_path):
    train(SFT, "base", "sft.ckpt", lora=LoRA(2))
    trained = train(GRPO, "sft.ckpt", "rl.ckpt", lora=LoRA(2))
    with pytest.raises(ConfigError, match=r"This run started from .*sft\.ckpt"):
        trained.trainer.save_checkpoint("sft.ckpt")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_same_model(built("../rl.ckpt"), trained)
    (tmp_path / "sft.ckpt").rename("moved.ckpt")
    for use in (built, GRPO.load_from_checkpoint):
        with pytest.raises(ConfigError, match=r"was trained from sft\.ckpt, which does not exist"):
            use("../rl.ckpt")
    assert_same_model(GRPO.load_from_checkpoint("../rl.ckpt", model_name="moved.ckpt"), trained)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}], ids=str)
def test_a_peft_folder_is_merged_and_is_the_reference(options, mmrl):
    edit_json("base/config.json", tie_word_embeddings=True)
    tied = load()
    tied.lm_head.weight = tied.model.embed_tokens.weight
    tied.save_pretrained("base")
    theirs = get_peft_model(load(), LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options))
    with torch.no_grad():
        for weight in (each for each in theirs.parameters() if each.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained("adapter")
    start, module = built("adapter"), new_module(GRPO, "adapter", kl_coef=0.1)
    assert_same_model(start, theirs)
    assert_reference_is(start, module)
    module.trainer.save_checkpoint("a.ckpt")
    assert mmrl("export", "a.ckpt", "out")[0] == 0
    assert_same_model(load("out"), module)


def test_a_peft_folder_of_another_model_or_kind_is_refused():
    get_peft_model(load(), LoraConfig(r=2, target_modules=["q_proj", "up_proj"])).save_pretrained("adapter")
    edit_json("adapter/adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(ConfigError, match=r"does not fit 'base'.*up_proj"):
        built("adapter")
    edit_json("adapter/adapter_config.json", peft_type="PROMPT_TUNING")
    with pytest.raises(ConfigError, match="not a LoRA one"):
        built("adapter")


@pytest.mark.filterwarnings("ignore:.*loaded in Python")
@pytest.mark.parametrize("lora", [None, LoRA(2)], ids=["whole", "lora"])
def test_a_loaded_model_is_trained_in_place_and_its_own_weights_are_the_reference(lora, mmrl):
    def changed():
        model = load(dtype=torch.bfloat16)
        model.model.norm.weight.data *= 2
        return model

    model, tokenizer = changed(), AutoTokenizer.from_pretrained("base")
    module = new_module(GRPO, model, processor=tokenizer, kl_coef=0.1, lora=lora)
    assert_reference_is(built(changed()), module)
    assert (module.policy.model, module.policy.adapter.tokenizer, model.dtype) == (model, tokenizer, torch.float32)
    module.trainer.save_checkpoint("a.ckpt")
    assert mmrl("export", "a.ckpt", "out")[0] == 0
    assert_same_model(load("out"), module)
    assert_reference_is(built(changed()), new_module(GRPO, changed(), kl_coef=0.1, lora=lora), 3, "a.ckpt")


def test_template_variables_reach_the_prompt_and_follow_a_checkpoint():
    template = Path("base/chat_template.jinja")
    template.write_text("{% if terse %}Be terse.{% endif %}" + template.read_text())
    train(SFT, "base", "a.ckpt", chat_template_kwargs={"terse": True})
    for name, expected in (("base", False), ("a.ckpt", True)):
        assert GRPO(name).preparer.adapter.prepare(sample("?"), []).text.startswith("Be terse.") == expected
    with pytest.raises(ConfigError, match=r"never reads 'tesre'\. Did you mean terse"):
        built("base", chat_template_kwargs={"tesre": True})


def test_the_attention_implementation_is_the_one_asked_for():
    module = built("base", attn_implementation="eager", share_prefix=False)
    assert module.policy.model.config._attn_implementation == "eager"
    with pytest.raises(ConfigError, match=r"--model\.attn_implementation"):
        built("base", attn_implementation="fastest")


def test_a_revision_is_loaded_and_a_checkpoint_keeps_to_it(monkeypatch, tmp_path, mmrl):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, model = Path("hub/models--someone--model"), load()
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("main", "a" * 40), ("older", "b" * 40)):
        (repository / "refs" / name).write_text(commit)
        model.model.norm.weight.data *= 2
        model.save_pretrained(shutil.copytree("base", repository / "snapshots" / commit))
    assert_same_model(built("someone/model", revision="older"), model)
    assert not torch.equal(flat(built("someone/model").parameters()), flat(model.parameters()))
    trained = train(SFT, "someone/model", "a.ckpt", revision="older", lora=LoRA(2))
    assert mmrl("export", "a.ckpt", "adapter", "--adapter")[0] == 0
    for opened in (built("a.ckpt"), built("adapter"), SFT.load_from_checkpoint("a.ckpt")):
        assert_same_model(opened, trained)
    with pytest.raises(ConfigError, match="revision has no effect"):
        built("base", revision="older")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open("ran", "w").close()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_the_caller_says_so(tiny, monkeypatch, tmp_path, mmrl):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    Path("base/own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json("base/config.json", model_type="own", auto_map=classes)
    with pytest.raises(ConfigError, match=r"--model\.trust_remote_code true"):
        built("base")
    with pytest.raises(ConfigError, match="not a setting of the processor"):
        built(tiny("llama"), processor_kwargs={"trust_remote_code": True})
    assert not Path("ran").exists()
    trained = train(GRPO, "base", "a.ckpt", trust_remote_code=True)
    assert type(trained.policy.model).__name__ == "OwnModel"
    for use in (built, lambda path: GRPO.load_from_checkpoint(path, trust_checkpoint=True)):
        with pytest.raises(ConfigError, match="needs code of its own"):
            use("a.ckpt")
    assert "set --trust_remote_code true" in mmrl("export", "a.ckpt", "out")[1]
    assert mmrl("export", "a.ckpt", "out", "--trust_remote_code")[0] == 0
    assert_same_model(load("out", trust_remote_code=True), trained)
