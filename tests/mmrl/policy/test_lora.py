import pytest
import torch

from mmrl import GRPO, LoRA
from mmrl.policy.lora import add_adapters
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, flat, make_module, make_policy


@pytest.mark.parametrize("freeze_vision", [True, False])
def test_only_adapters_learn_and_the_reference_is_the_base_model_without_a_copy(family, freeze_vision):
    module = make_module(GRPO, family, lora=LoRA(4), kl_coef=0.1, freeze_vision=freeze_vision, learning_rate=1e-2)
    recorder, base = fit(module, steps=3), make_policy(family)
    trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
    assert all(".lora_" in name for name in trained)
    assert any("vis" in name for name in trained) != freeze_vision
    assert not module._references
    last = recorder.rollouts[-1]
    torch.testing.assert_close(last.signals["ref_logp"], base.measure(last).logp, atol=1e-4, rtol=0)
    assert recorder.metrics[-1]["train/kl"] > 1e-3
    assert recorder.metrics[-1]["train/sampler_gap"] < 1e-4


def test_merging_leaves_the_base_weights_as_they_are(tiny):
    module = make_module(GRPO, tiny(), lora=LoRA(4, targets=["q_proj"]), learning_rate=1e-2)
    fit(module, precision="bf16-true")
    base = dict(make_policy(tiny(), dtype=torch.bfloat16).named_weights())
    changed = [name for name, weight in module.policy.named_weights() if not torch.equal(weight, base[name])]
    assert [name.rsplit(".", 2)[1] for name in changed] == ["q_proj"] * 3
    for name in changed:
        assert torch.equal(module.policy.model.get_parameter(name.replace(".weight", ".base_layer.weight")), base[name])


def test_the_first_adapters_do_not_depend_on_the_device_that_lightning_builds_on(tiny):
    def adapters(device, seed):
        model = make_policy(tiny()).model
        with torch.device(device):
            add_adapters(model, LoRA(4), seed)
        return flat(weight for name, weight in model.named_parameters() if ".lora_" in name)

    assert torch.equal(adapters("meta", 0), adapters("cpu", 0))
    assert not torch.equal(adapters("meta", 1), adapters("cpu", 0))


def test_a_target_that_is_not_there_is_rejected(tiny):
    with pytest.raises(ConfigError, match=r"'qkv' is not a linear layer that is trained\. Choose among q_proj"):
        fit(make_module(GRPO, tiny(), lora=LoRA(targets=["qkv"])))
