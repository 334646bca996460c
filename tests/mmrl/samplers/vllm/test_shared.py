"""The in-process sampler, against a stand-in for the engine or with no vLLM at all."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from mmrl.datamodules import ImageDataModule

from mmrl import DAPO, GRPO
from mmrl.cli.trainer import TrainerCLI
from mmrl.samplers import NativeSampler, VLLMSampler
from mmrl.utils.errors import ConfigError
from tests.helpers import (
    ROOT,
    Checksum,
    fit,
    make_module,
    mixed_samples,
)
from tests.mmrl.samplers.vllm.stand_in import StandIn

EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/vllm.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: re.search(r"path: (\w+)", example)[1])
def test_the_docs_configs_are_read(project, example):
    (project / "example.yaml").write_text(example)
    cli = TrainerCLI(None, ["--config", "run.yaml", "--config", "example.yaml"])
    built = [cli.model.sampler, cli.model.loss.correction, *cli.trainer.callbacks]
    assert re.search(r"path: (\w+)", example)[1] in [type(each).__name__ for each in built]


def test_without_vllm_the_native_sampler_is_used_with_the_same_settings_and_that_is_said_once(tiny, without_vllm):
    def run(sampler):
        module = make_module(GRPO, tiny("llava"), sampler=sampler)  # which vLLM's samplers would refuse
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            (rollouts,) = fit(module).rollouts
            sampler.check(module)  # as a later stage does
        return rollouts.completion_ids.tolist(), [str(each.message) for each in caught if "vLLM" in str(each.message)]

    settings = {"top_k": 40, "top_p": 0.5, "max_answers": 3}
    sampler = VLLMSampler(tensor_parallel_size=8, **settings)
    completions, (said,) = run(sampler)
    assert (completions, []) == run(NativeSampler(**settings))
    assert completions != run(NativeSampler(top_k=40))[0]
    assert sampler._native.max_answers == 3
    assert re.search(r"not installed.*slower.*tensor_parallel_size .* no effect.*pip install", said)


def engine_after(module, steps=2, **options):
    """The stand-in, after a run that validates in two batches at the start and after each step."""
    data = ImageDataModule(mixed_samples(), mixed_samples(), batch_size=4, val_batch_size=2, num_workers=0)
    stand_in = StandIn()
    fit(module, steps, data, callbacks=[stand_in], **options)
    return stand_in.engine


def test_the_engine_gets_its_settings_and_each_version_once_in_bf16_and_sleeps_for_each_update(tiny):
    sampler = VLLMSampler(0.5, top_k=50, top_p=0.95, max_answers=6)
    engine = engine_after(make_module(GRPO, tiny(), sampler=sampler), precision="bf16-mixed")
    assert engine.events == ["sleep 2", "load 0", "sleep 2", "load 1", "sleep 2", "load 2", "sleep 2"]
    assert engine.dtypes == {torch.bfloat16}
    assert {(each["top_k"], each["top_p"]) for each in engine.settings} == {(50, 0.95)}
    assert (engine.options["gpu_memory_utilization"], engine.options["max_num_seqs"]) == (0.5, 6)


def test_the_rounds_of_dynamic_sampling_share_one_load(tiny):
    class TiesOnText(Checksum):
        def score(self, completion):
            return completion.ids[0] % 2 if completion.sample.images else 1

    module = make_module(DAPO, tiny(), sampler=VLLMSampler(), rewards=[TiesOnText()], group_size=8)
    engine = engine_after(module, 1, limit_val_batches=0)
    assert engine.events == ["sleep 2", "load 0", "sleep 1", "sleep 1"]


def test_a_tensor_parallel_size_that_does_not_divide_the_ranks_is_rejected(tiny, with_vllm):
    with pytest.raises(ConfigError, match="must divide the number of ranks, 1, and the model's attention heads"):
        VLLMSampler(tensor_parallel_size=2).check(make_module(GRPO, tiny()))


def test_vllm_on_some_ranks_alone_is_rejected(with_vllm):
    ranks = SimpleNamespace(count=2, gather=lambda lacks: [lacks, True])
    with pytest.raises(ConfigError, match=r"installed for some ranks, but not for \[1\]"):
        VLLMSampler().check(SimpleNamespace(ranks=ranks))


def test_the_engine_follows_averaged_weights_there_and_back_and_ends_asleep(tiny, monkeypatch):
    stand_in, module, gaps = StandIn(), make_module(GRPO, tiny(), sampler=VLLMSampler()), []
    run = VLLMSampler._run

    def comparing(self, requests):
        held = stand_in.engine.weights
        gaps.append(max(float((held[name] - own).abs().max()) for name, own in module.policy.named_weights()))
        return run(self, requests)

    monkeypatch.setattr(VLLMSampler, "_run", comparing)
    data = ImageDataModule(mixed_samples(), mixed_samples(), batch_size=4, shuffle=False, num_workers=0)
    fit(module, 3, data, callbacks=[stand_in, WeightAveraging()], num_sanity_val_steps=0)
    assert gaps == [0] * 6
    assert not stand_in.engine.awake


def test_the_engine_may_run_the_models_own_code_if_the_trainer_may(tiny):
    module = make_module(GRPO, tiny(), sampler=VLLMSampler(), trust_remote_code=True)
    assert engine_after(module, steps=1).options["trust_remote_code"]
