"""Each folder here has no weights, so a refusal that came late would be about those."""

import shutil

import pytest
import transformers as tf

from mmrl import GRPO, LoRA
from mmrl.utils.errors import ConfigError


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("t5", {}, "an encoder-decoder model"),
        ("clip", {}, "no clip model that generates text"),
        ("bert", {}, "an encoder, whose tokens see the ones after them"),
        ("openai-gpt", {}, "keep no cache"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "has no LM head"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_from_its_config(kind, settings, reason, folder):
    tf.AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    with pytest.raises(ConfigError, match=f"cannot be trained: .*{reason}"):
        GRPO(str(folder)).configure_model()


def test_so_are_a_wrong_lora_target_and_a_model_without_a_chat_template(folder):
    with pytest.raises(ConfigError, match="Cannot load the weights"):
        GRPO(str(folder)).configure_model()
    with pytest.raises(ConfigError, match="target 'query' is not a linear layer"):
        GRPO(str(folder), lora=LoRA(targets=["query"])).configure_model()
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ConfigError, match="lacks a chat template"):
        GRPO(str(folder)).configure_model()
