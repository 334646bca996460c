"""Both vLLM samplers against a real engine. Run with `-rP` to see the gaps."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from mmrl.datamodules import VideoDataModule
from torch.utils.data import DataLoader

from mmrl import GRPO
from mmrl.policy.lora import LoRA
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler, VLLMSampler, VLLMServerSampler
from mmrl.samplers.vllm import base, shared
from mmrl.scaling.ranks import Ranks
from mmrl.sources import NoisyRollout, SampleAhead, SolutionHints
from mmrl.utils.errors import ConfigError, MMRLError, RecordError
from tests.helpers import (
    SMOLVLM2,
    clip,
    fit,
    make_module,
    make_policy,
    mixed_samples,
    picture,
    prepare,
    read_jsonl,
    read_metrics,
    sample,
    video_samples,
)
from tests.mmrl.samplers.vllm.engines import ENVIRONMENT, SMALL, save_wide_model, serve
from tests.mmrl.scaling.launch import free_port, run_all
from tests.tiny import FAMILIES

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(find_spec("vllm") is None, reason="vLLM is not installed")]

# At 0.7 s for two frames, Qwen2.5-VL's positions in time depend on how they are rounded.
SAMPLES = [*mixed_samples(), *video_samples()[::2], sample("How fast?", videos=[clip(2, 12, 32, 32, interval=0.35)])]
GREEDY = Sampling(1, 0.0, 8, 0)
SMALL_GAP = {"32-true": 1e-4, "bf16-true": 0.03, "bf16-mixed": 0.03}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, tmp_path_factory):
    """Models and servers for the device that this build of vLLM runs on."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    with patch.dict(os.environ, ENVIRONMENT), ExitStack() as servers:
        from vllm.platforms import current_platform

        if current_platform.device_type != request.param:
            pytest.skip(f"this build of vLLM is not for {request.param}")
        dtype, precision = ("float32", "32-true") if request.param == "cpu" else ("bfloat16", "bf16-true")
        model = cache(lambda kind: kind if kind == SMOLVLM2 else save_wide_model(kind, tmp_path_factory.mktemp(kind)))
        url = cache(lambda kind: servers.enter_context(serve(model(kind), dtype, tmp_path_factory.mktemp("server"))))
        yield SimpleNamespace(device=request.param, dtype=dtype, precision=precision, model=model, url=url)


@pytest.fixture(params=["shared", "server"])
def mode(request):
    return request.param


@pytest.fixture
def make_sampler(machine, mode):
    with ExitStack() as samplers:

        def make(kind):
            sampler = VLLMSampler(0.1, SMALL) if mode == "shared" else VLLMServerSampler(machine.url(kind))
            samplers.callback(sampler.close)
            return sampler

        yield make


def load(machine, kind):
    return make_policy(machine.model(kind), dtype=getattr(torch, machine.dtype)).to(machine.device)


def complete(sampler, policy, sampling=GREEDY, samples=SAMPLES):
    with sampler.serving(policy, Ranks()):
        return sampler(policy, prepare(policy, samples), sampling)


def gaps(policy, rollouts):
    """The mean gap of each completion."""
    gap = (policy.measure(rollouts).logp - rollouts.sampler_logp).abs()
    return gap.where(rollouts.completion_mask, 0).sum(dim=1) / rollouts.lengths


def train(machine, kind, sampler, precision=None, **options):
    """Three updates. The sampler must keep to the policy, and so leave the starting model behind."""
    precision = precision or machine.precision
    options = {"temperature": 0.7, "min_new_tokens": 2, "max_new_tokens": 8, "learning_rate": 3e-3, **options}
    module = make_module(GRPO, machine.model(kind), sampler=sampler, **options)
    data = DataLoader(SAMPLES, batch_size=len(SAMPLES), collate_fn=list)
    seen = fit(module, 3, data, accelerator=machine.device, devices=1, precision=precision)
    logged = [metrics["train/sampler_gap"] for metrics in seen.metrics]
    stale = float(gaps(load(machine, kind), seen.rollouts[-1]).mean())
    print(f"train/sampler_gap {max(logged):.1e} at most; to the starting weights {stale:.2f}")
    assert len(logged) == 3
    assert max(logged) < SMALL_GAP[precision]
    assert stale > 0.2
    assert all(gradient.norm() > 0 for gradient in seen.gradients)


@pytest.mark.parametrize("kind", FAMILIES)
def test_training_on_text_images_and_video(machine, make_sampler, kind):
    train(machine, kind, make_sampler(kind), freeze_vision=False)  # so a stale encoder cache would show


@pytest.mark.parametrize("kind", FAMILIES)
def test_training_with_lora(machine, make_sampler, kind):
    train(machine, kind, make_sampler(kind), lora=LoRA(4, 16), freeze_vision=False)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_training_in_bf16(machine, precision):
    train(machine, "qwen2_5_vl", VLLMSampler(0.1, SMALL), precision)


@pytest.mark.parametrize("kind", FAMILIES)
def test_changed_weights_change_the_completions(machine, make_sampler, kind):
    sampler, policy = make_sampler(kind), load(machine, kind)
    has_media = torch.tensor([bool(each.images or each.videos) for each in SAMPLES], device=machine.device)
    language = set(policy.model.get_decoder().layers.parameters())
    encoder = [w for name, w in policy.model.named_parameters() if "vis" in name or "connector" in name]
    before = complete(sampler, policy)
    for weights, affected in [(encoder, has_media), (language, torch.ones_like(has_media))]:
        with torch.no_grad():
            for weight in weights:
                weight.mul_(-1.5 if weight.ndim > 1 else 1)
        policy.version += 1
        policy.forget_features(everything=True)
        after = complete(sampler, policy)
        changed = (after.sampler_logp[:, 0] - before.sampler_logp[:, 0]).abs() > 1e-4
        assert changed[affected].all()
        assert after.completion_ids.tolist() != before.completion_ids.tolist()
        assert gaps(policy, after).max() < 2 * SMALL_GAP[machine.precision]
        if machine.dtype == "float32":
            native = complete(NativeSampler(), policy)
            assert after.completion_ids.tolist() == native.completion_ids.where(native.completion_mask, 0).tolist()
        before = after


def test_lengths_ends_banned_tokens_and_seeds(machine, make_sampler):
    sampler, policy = make_sampler("qwen2_5_vl"), load(machine, "qwen2_5_vl")
    sampling, ends = Sampling(16, 2.0, 40, 5), policy.vocabulary.eos_ids
    first, again, other = (complete(sampler, policy, replace(sampling, seed=s), SAMPLES[:2]) for s in (0, 0, 1))
    ids, mask, lengths = first.completion_ids, first.completion_mask, first.lengths
    assert 5 < lengths.min() < lengths.max() == 40
    assert (torch.isin(ids, ends) & mask).sum(dim=1).tolist() == (~first.truncated).tolist()
    assert (lengths[first.truncated] == 40).all()
    assert not torch.isin(ids[mask], policy.vocabulary.banned_ids).any()
    assert gaps(policy, first).max() < 2 * SMALL_GAP[machine.precision]
    assert len({tuple(row) for row in ids.tolist()}) == 32
    assert first.completion_ids[:, :3].tolist() != other.completion_ids[:, :3].tolist()
    if machine.dtype == "float32":
        assert torch.equal(ids, again.completion_ids)
    assert complete(sampler, policy, replace(GREEDY, group_size=3), SAMPLES[:2]).group.tolist() == [0, 0, 0, 1, 1, 1]
    assert len(complete(sampler, policy, samples=[])) == 0


def test_top_p_narrows_the_distribution_and_leaves_the_log_probs_as_the_trainers(machine, make_sampler):
    pytest.importorskip("vllm", minversion="0.35")
    sampler, policy = make_sampler("qwen2_5_vl"), load(machine, "qwen2_5_vl")
    sampling = Sampling(16, 0.7, 8, 8)
    wide = complete(sampler, policy, sampling, SAMPLES[:2])
    sampler.top_p = 0.5  # which would add up to 0.69 to each
    narrow = complete(sampler, policy, sampling, SAMPLES[:2])
    assert narrow.sampler_logp.min() > wide.sampler_logp.min()
    assert gaps(policy, narrow).max() < 2 * SMALL_GAP[machine.precision]


def test_errors_are_named_and_the_engine_recovers(machine, make_sampler):
    sampler, policy = make_sampler("qwen2_5_vl"), load(machine, "qwen2_5_vl")
    good, weights = complete(sampler, policy), dict(policy.named_weights())
    layer = "model.language_model.layers.1"

    def without(name):
        return {key: values for key, values in weights.items() if key != name}

    for sent, message in [
        (without(f"{layer}.mlp.down_proj.weight"), r"got no values for .*layers.1.mlp.down_proj"),
        (weights | {f"{layer}.self_attn.rotary_emb.inv_freq": torch.ones(32)}, r"ignored 1 .*inv_freq"),
        (weights | {"model.extra.weight": torch.ones(3)}, "extra"),
    ]:
        policy.version += 1
        refused = pytest.raises(MMRLError, match=f"vLLM did not load the policy's weights: .*{message}")
        with patch.object(base, "merged_weights", lambda *_, sent=sent: iter(sent.items())), refused:
            complete(sampler, policy)

    generate = sampler._generate
    shortened = patch.object(sampler, "_generate", lambda sent: generate(replace(r, ids=r.ids[:-1]) for r in sent))
    with shortened, pytest.raises(MMRLError, match=r"What is this\?.*other prompt ids than the trainer's"):
        complete(sampler, policy)
    with pytest.raises(RecordError, match="do not fit vLLM's max_model_len of 1024"):
        complete(sampler, policy, samples=[sample("x" * 1020)])
    assert complete(sampler, policy).completion_ids.tolist() == good.completion_ids.tolist()


def test_the_engine_leaves_the_trainers_random_streams_and_settings_alone(machine):
    sampler, policy = VLLMSampler(0.1, SMALL), load(machine, "qwen2_5_vl")

    def settings():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.set_num_threads, torch.is_grad_enabled()

    before = settings()
    try:
        complete(sampler, policy, Sampling(2, 1.0, 4, 0))
    finally:
        sampler.close()
    assert settings() == before
    assert not torch.distributed.is_initialized()


@pytest.mark.gpu
def test_a_sleeping_engine_gives_the_gpu_back(machine):
    if machine.device != "cuda":
        pytest.skip("needs CUDA")
    sampler, policy = VLLMSampler(0.3), load(machine, "qwen2_5_vl")  # with CUDA graphs and vLLM's own cache sizing
    try:
        for _ in range(2):
            with sampler.serving(policy, Ranks()):
                rollouts = sampler(policy, prepare(policy, SAMPLES), GREEDY)
                awake, total = torch.cuda.mem_get_info()
            assert torch.cuda.mem_get_info()[0] - awake > 0.15 * total
            assert gaps(policy, rollouts).max() < 2 * SMALL_GAP[machine.precision]
        assert torch.cuda.get_per_process_memory_fraction() == 1
    finally:
        sampler.close()


def test_a_server_is_sent_weights_only_when_it_lacks_them(machine):
    sampler, policy = VLLMServerSampler(machine.url("qwen2_5_vl")), load(machine, "qwen2_5_vl")
    with patch.object(base, "merged_weights", wraps=base.merged_weights) as sent:
        complete(sampler, policy)
        with sampler.serving(policy, Ranks()):
            assert sent.call_count == 1
            complete(VLLMServerSampler(sampler.url), load(machine, "qwen2_5_vl"))
            with pytest.raises(MMRLError, match="another run uses it"):
                sampler(policy, prepare(policy, SAMPLES[:1]), GREEDY)
        complete(sampler, policy)
        assert sent.call_count == 3  # one was the other run's


def test_a_server_with_another_size_of_the_model_is_rejected(machine, tiny):
    module = make_module(GRPO, tiny("qwen2_5_vl"), sampler=VLLMServerSampler(machine.url("qwen2_5_vl")))
    with pytest.raises(ConfigError, match="is not a qwen2_5_vl model of 3 layers and width 48"):
        fit(module)
    assert not hasattr(module, "policy")


@pytest.mark.parametrize(("mode", "size"), [("shared", 1), ("shared", 2), ("server", 1)])
def test_two_fsdp_ranks_from_the_command_line(machine, mode, size, project):
    if machine.device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = {"gpu_memory_utilization": 0.1, "engine_kwargs": SMALL, "tensor_parallel_size": size}
    sampler = (
        {"class_path": "vllm", "init_args": options}
        if mode == "shared"
        else {"class_path": "VLLMServerSampler", "init_args": {"url": machine.url("qwen2_5_vl")}}
    )
    words = f"""
        -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}
        -m mmrl fit --config run.yaml --model.model_name {machine.model("qwen2_5_vl")} --model.learning_rate 3e-3
        --model.correction TruncatedCorrection --data.batch_size 2 --trainer.max_steps 3 --trainer.strategy fsdp
        --trainer.devices 2 --trainer.accelerator {machine.device} --trainer.precision {machine.precision}
    """.split()
    with patch.dict(os.environ, ENVIRONMENT, clear=True):
        statuses, printed = run_all([[*words, "--model.sampler", json.dumps(sampler)]], project / "log.txt", project)
    assert statuses == [0], printed[-6000:]
    rows = [row for row in read_metrics(project / "runs/version_0") if "train/sampler_gap" in row]
    print(f"train/sampler_gap {max(row['train/sampler_gap'] for row in rows):.1e} at most")
    assert len(rows) == 3
    assert all(row["train/sampler_gap"] < SMALL_GAP[machine.precision] and row["train/grad_norm"] for row in rows)
    lines = [line for line in read_jsonl(project / "runs/version_0/completions.jsonl") if line["split"] == "val"]
    before, after = ({line["id"]: line["completion"] for line in lines if line["step"] == step} for step in (0, 3))
    assert len(before) == len(after) == 4
    assert before != after


def test_vllm_loads_an_export_and_prepares_an_image_as_the_trainer_does(machine, project, mmrl):
    from vllm import SamplingParams

    words = ["--model.model_name", machine.model("qwen2_5_vl"), "--model.learning_rate", 0.01, "--model.lora.rank", 4]
    assert mmrl("fit", "--config", "run.yaml", "--data.val", "null", *words)[0] == 0
    assert mmrl("export", "runs/version_0/checkpoints/last.ckpt", "trained")[0] == 0
    policy = make_policy("trained", dtype=getattr(torch, machine.dtype)).to(machine.device)
    native, sampler = complete(NativeSampler(), policy, samples=SAMPLES[:1]), VLLMSampler(0.1, SMALL)
    (prompt,), banned = native.prompts, dict.fromkeys(policy.vocabulary.banned_ids.tolist(), -100)
    sampler._device = policy.device
    try:
        with patch.dict(shared._FIXED, load_format="auto"), patch("vllm.LLM.sleep"):
            sampler._llm = sampler._start(policy)
        request = {"prompt": prompt.text, "multi_modal_data": {"image": prompt.sample.images}}
        (output,) = sampler._llm.generate(request, SamplingParams(temperature=0, logprobs=0, logit_bias=banned))
    finally:
        sampler.close()
    reply = shared._reply(output)
    assert reply.prompt_ids == prompt.ids.tolist()
    assert reply.completions[0][1][0] == pytest.approx(
        float(native.sampler_logp[0, 0]), abs=SMALL_GAP[machine.precision]
    )


@pytest.mark.pretrained
def test_smolvlm2_trains_on_an_image_and_a_video(machine, make_sampler):
    samples = [sample("Describe it.", [picture(0)]), sample("What happens?", videos=[clip(0, 2)])]
    options = {"processor_kwargs": {"do_image_splitting": False}, "max_new_tokens": 8, "learning_rate": 3e-5}
    module = make_module(GRPO, SMOLVLM2, sampler=make_sampler(SMOLVLM2), freeze_embeddings=True, **options)
    data = DataLoader(samples, batch_size=2, collate_fn=list)
    seen = fit(module, 2, data, accelerator=machine.device, devices=1, precision=machine.precision)
    logged = [metrics["train/sampler_gap"] for metrics in seen.metrics]
    start = make_policy(SMOLVLM2, options["processor_kwargs"], getattr(torch, machine.dtype)).to(machine.device)
    stale = float(gaps(start, seen.rollouts[-1]).mean())
    print(f"train/sampler_gap {max(logged):.1e} at most; to the starting weights {stale:.2f}", seen.rollouts[0].texts)
    assert len(logged) == 2
    assert max(logged) < SMALL_GAP[machine.precision] < 0.05 < stale


def test_a_batch_that_was_sampled_ahead_has_the_log_probs_of_the_weights_before(machine):
    samples = [replace(each, columns={"solution": "Look, and count."}) for each in SAMPLES[:2] + SAMPLES[4:5]] * 3
    source = SolutionHints(NoisyRollout(SampleAhead()), share=0.25, least=0.2)
    options = {"source": source, "sampler": VLLMServerSampler(machine.url("qwen2_5_vl")), "learning_rate": 3e-3}
    module = make_module(GRPO, machine.model("qwen2_5_vl"), group_size=4, **options)
    data = VideoDataModule(samples, batch_size=3, shuffle=False, num_workers=0)
    second = fit(module, 2, data, accelerator=machine.device, devices=1, precision=machine.precision).rollouts[1]
    assert set(second.kinds) == {"", "noisy", "hinted"}
    to_the_start = gaps(load(machine, "qwen2_5_vl"), second)
    assert to_the_start[~second.rescored].max() < SMALL_GAP[machine.precision] < to_the_start[second.rescored].min()
    assert second.version.tolist() == second.rescored.tolist()
