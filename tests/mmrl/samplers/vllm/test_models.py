"""The expected names and shapes were read from the loaders of vLLM 0.35. No engine runs here."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from mmrl import GRPO
from mmrl.policy.adapters.text import TextAdapter
from mmrl.samplers import VLLMSampler
from mmrl.samplers.vllm.base import sending
from mmrl.samplers.vllm.models import obstacle
from mmrl.scaling.ranks import Ranks
from tests.helpers import fit, make_module, make_policy, sample
from tests.mmrl.samplers.vllm.stand_in import StandIn
from tests.tiny import byte_tokenizer


def sent_and_own(folder):
    policy = make_policy(folder)
    with sending(policy, Ranks(), "float32") as weights:
        return dict(weights), dict(policy.model.named_parameters())


@pytest.mark.parametrize(("kind", "transposed"), [("qwen3_vl_moe", True), ("qwen3_5_moe", False), ("qwen3_moe", False)])
def test_experts_go_fused_and_only_qwen3_vls_are_transposed(tiny, kind, transposed):
    sent, own = sent_and_own(tiny(kind))
    experts = [name for name in own if ".experts." in name]
    assert (sent.keys(), len(experts)) == (own.keys(), 6)
    for name, values in own.items():
        assert torch.equal(sent[name], values.mT if transposed and name in experts else values)


@pytest.mark.parametrize(("kind", "left_out"), [("gemma3", 0), ("llava_onevision", 2)])
def test_siglip_goes_under_the_names_of_its_checkpoints(tiny, kind, left_out):
    sent, own = sent_and_own(tiny(kind))
    tower = [name for name in sent if "vision_tower" in name]
    assert all(name.startswith("model.vision_tower.vision_model.") for name in tower)
    assert all(torch.equal(sent[name], own[name.replace("vision_model.", "")]) for name in tower)
    assert len(own) - len(sent) == left_out == 2 - sum("post_layernorm" in name for name in tower)


def test_a_dense_text_model_goes_as_it_is_stored(tiny):
    torch.testing.assert_close(sent_and_own(tiny("llama"))[0], load_file(f"{tiny('llama')}/model.safetensors"))


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl_moe", "glm4v", "internvl", "gemma3", "qwen3_5", "qwen3_5_moe"])
def test_these_models_are_accepted(tiny, kind):
    assert obstacle(make_module(GRPO, tiny(kind)).preparer.adapter) is None


def test_a_model_whose_weights_transformers_renames_is_refused():
    assert "renames or fuses the weights of mixtral" in obstacle(
        TextAdapter(byte_tokenizer([]), tf.MixtralConfig(), {})
    )


def test_a_text_model_trains_through_the_sampler(tiny):
    engine, data = StandIn(), torch.utils.data.DataLoader([sample("a"), sample("b")], batch_size=2, collate_fn=list)
    seen = fit(make_module(GRPO, tiny("qwen3_moe"), sampler=VLLMSampler()), 2, data, callbacks=[engine])
    assert [event for event in engine.engine.events if "load" in event] == ["load 0", "load 1"]
    assert all(gradient.norm() > 0 for gradient in seen.gradients)
