import pytest

from mmrl import GRPO
from mmrl.samplers import NativeSampler, VLLMSampler
from mmrl.utils.errors import ConfigError


def test_short_names_in_python(tiny):
    assert isinstance(GRPO(tiny(), sampler="native").sampler, NativeSampler)
    assert isinstance(GRPO(tiny(), sampler="vllm").sampler, VLLMSampler)
    with pytest.raises(ConfigError, match="'native', 'vllm' or a Sampler, got 'sglang'"):
        GRPO(tiny(), sampler="sglang")


@pytest.mark.parametrize("name", ["native", "vllm"])
def test_a_short_name_trains_and_its_saved_config_is_read_back(project, mmrl, without_vllm, name):
    assert mmrl("fit", "--config", "run.yaml", "--model.sampler", name, "--trainer.max_steps", 1)[0] == 0
    assert f"class_path: mmrl.samplers.names.{name}\n" in (project / "runs/version_0/config.yaml").read_text()
    assert mmrl("validate", "--config", "runs/version_0/config.yaml")[0] == 0


def test_the_short_name_takes_options(project, mmrl):
    words = ["--model.sampler", "vllm", "--model.sampler.gpu_memory_utilization", 40]
    status, printed = mmrl("fit", "--config", "run.yaml", *words)
    assert status == 1
    assert "gpu_memory_utilization must be above 0 and below 1, got 40" in printed
