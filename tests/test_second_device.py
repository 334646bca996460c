"""mmrl on a second device that keeps CUDA's rules. With a GPU, those rules are checked against CUDA's own too."""

import gc
import math
import shutil
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from mmrl.callbacks import (
    STARE,
    AdaptiveEntropyBonus,
    ClipCov,
    CollapseGuard,
    CompletionsLog,
    EntropyMinimisation,
    KLCov,
    RolloutMonitor,
    SamplerGapMonitor,
    TopEntropyMask,
)
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForImageTextToText, BertConfig, BertModel
from transformers.modeling_layers import GradientCheckpointingLayer

from mmrl import Teacher, advantages, credit, modules, objectives
from mmrl.environments import CuriosityBonus, ToolCostBonus
from mmrl.pages.explanation import explain
from mmrl.policy.lora import LoRA
from mmrl.policy.policy import SIMILARITY
from mmrl.policy.speedups.kernels import Speedups
from mmrl.records.rollouts import Sampling
from mmrl.rewards import EmbeddingSimilarity
from mmrl.samplers import EMInfSampler, NativeSampler
from mmrl.sources import LATR, NoisyRollout, Replay, ReSum
from tests import second_device
from tests.helpers import (
    Recorder,
    flat,
    make_module,
    make_policy,
    make_trainer,
    prepare,
    random_answers,
    relative_error,
    video_samples,
)
from tests.mmrl import talker
from tests.mmrl.environments.players import Slides
from tests.mmrl.scaling.launch import PROCESSES
from tests.mmrl.test_every_method import OBJECTIVES, OTHERS, RULES, Bench, name_of
from tests.second_device_attention import KERNELS, efficient_forward
from tests.tiny import FAMILIES, byte_tokenizer

SECOND = f"{second_device.NAME}:0"
aten = torch.ops.aten


def start():
    second_device.install()
    warnings.filterwarnings("error", "The speed-up")  # a fallback would hide an error of the GPU's path
    gc.freeze()


@pytest.fixture(scope="module")
def second():
    """Calls ``function(device, *arguments)`` in the process that has the second device."""
    with ProcessPoolExecutor(1, PROCESSES, start) as process:
        yield lambda function, *arguments: process.submit(function, SECOND, *arguments).result()


@pytest.fixture(params=["second", pytest.param("cuda", marks=pytest.mark.gpu)])
def either(request):
    """The same, and then on a real GPU."""
    if request.param == "second":
        return request.getfixturevalue("second")
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return lambda function, *arguments: function("cuda", *arguments)


@pytest.fixture(scope="module")
def talkers(tiny, tmp_path_factory):
    return cache(lambda kind="qwen2_5_vl": talker.save_talker(tiny(kind), tmp_path_factory.mktemp("talker")))


# The device itself


def execute(device, line):
    """Run a line on ``x`` and ``index``, which are on the device, and ``host``, which is not. Gives ``x``."""
    names = {"torch": torch, "device": device, "host": torch.tensor([2.0, 0.0, 1.0])}
    names |= {"x": torch.tensor([1.0, 2.0, 3.0], device=device), "index": torch.tensor([2, 0, 1], device=device)}
    exec(line, names)
    return names["x"].cpu()


@pytest.mark.parametrize(
    "line",
    [
        "x + host",
        "x * host[:1]",
        "host[0].add_(x[0])",
        "x.where(host > 0, 0)",
        "x.masked_fill(host > 0, 0)",
        "torch.cat([x, host])",
        "torch.stack([x[0], host[0]])",
        "x @ host",
        "x.gather(0, index.cpu())",
        "x.index_select(0, index.cpu())",
        "host[index]",
        "x[index] = host",
        "torch.nn.functional.embedding(index.cpu(), x[:, None])",
        "torch.rand(3, device=device, generator=torch.Generator())",
        "x.multinomial(1, generator=torch.Generator())",
        "index[None] @ index[:, None]",
        "x.numpy()",
        "import numpy; numpy.asarray(x)",
        "with torch.inference_mode(): torch.nn.functional.linear(x, host[None])",
    ],
)
def test_it_rejects_what_cuda_rejects(either, line):
    execute("cpu", line)
    with pytest.raises((RuntimeError, TypeError), match=r"device|not implemented"):
        either(execute, line)


@pytest.mark.parametrize(
    "line",
    [
        "x = x * host[0]",
        "x = host[0] - x",
        "x = x.where(x > 1, host[0])",
        "x = x[index.cpu()]",
        "x = x[host > 0]",
        "x = host[index[0]]",
        "x[index[:2]] = host[0]",
        "x[1:] = host[1:]",
        "x.view(3, 1).t_()[0, 1] = 7",
        "x.data = x.flip(0)",
        "host.copy_(x); x = host",
        "x = torch.tensor(x.tolist())",
        "host.requires_grad_(); (host.to(device) * x).sum().backward(); x = host.grad",
    ],
)
def test_it_allows_what_cuda_allows(either, line):
    assert torch.equal(either(execute, line), execute("cpu", line))


def waits(device, line):
    """How often the host waits in a line. CUDA says so itself."""

    def count(line):
        if device == SECOND:
            with second_device.counting() as counts:
                execute(device, line)
            return counts.waits.total()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="called a synchronizing") as caught:
                execute(device, line)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(each.message) for each in caught)

    return count(line) - count("")


def test_it_counts_the_waits_that_cuda_has(either):
    waiting = ["x.sum().item()", "bool(x[0])", "x.tolist()", "x.nonzero()", "x[x > 1]", "x[[0, 1]]", "host.to(device)"]
    free = ["x[index] * host[0]", "host.to(device, non_blocking=True)", "x.cumsum(0).argmax()"]
    assert {line: either(waits, line) for line in waiting + free} == dict.fromkeys(waiting, 1) | dict.fromkeys(free, 0)


def draws(device):
    """After one seed: the device's first numbers, and then the CPU's."""
    torch.manual_seed(0)
    return torch.rand(4, device=device).cpu(), torch.rand(4)


def test_its_random_numbers_are_its_own(either):
    own, host = either(draws)
    assert torch.equal(host, draws("cpu")[0])
    assert not torch.equal(own, host)
    assert torch.equal(own, either(draws)[0])


# Its attention kernels

STARTS, KEY_STARTS = [0, 3, 4, 40], [0, 5, 7, 43]


def heads(dtype, key_heads, size=16):
    """Queries, keys, values and a gradient, for the sequences above."""
    stream = torch.Generator().manual_seed(0)
    shapes = [(40, 4), (43, key_heads), (43, key_heads), (40, 4)]
    return [torch.randn(*shape, size, generator=stream).to(dtype) for shape in shapes]


def attend(device, kernel, tensors, causal, used=None, offsets=torch.int32, longest=36):
    """The output, the log-sum-exp by head and, if all keys are used, the gradients."""
    *inputs, gradient = (tensor.to(device).requires_grad_(used is None) for tensor in tensors)
    starts = [torch.tensor(each, dtype=offsets, device=device) for each in (STARTS, KEY_STARTS)]
    used = used and torch.tensor(used, dtype=offsets, device=device)
    if kernel == "flash":
        out, lse, *_ = aten._flash_attention_forward(*inputs, *starts, longest, 36, 0.0, causal, False, seqused_k=used)
    else:
        batch = [tensor[None] for tensor in inputs]
        options = (longest, 36, 0.0, 2 * causal, True)
        (out,), padded, *_ = aten._efficient_attention_forward(*batch, None, *starts, *options, seqlen_k=used)
        assert padded.shape == (3, 4, 64)
        lse = torch.cat([padded[0, :, :3], padded[1, :, :1], padded[2, :, :36]], dim=1)
    gradients = torch.autograd.grad(out, inputs, gradient) if used is None else ()
    return [tensor.detach().float().cpu() for tensor in (out, lse, *gradients)]


def attend_with_a_mask(tensors, causal, used):
    seen = torch.zeros(40, 43, dtype=torch.bool)
    for index, (first, first_key) in enumerate(zip(STARTS[:-1], KEY_STARTS[:-1], strict=True)):
        rows, keys = STARTS[index + 1] - first, used[index] if used else KEY_STARTS[index + 1] - first_key
        block = torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows if causal else keys)
        seen |= pad(block, (first_key, 43 - first_key - keys, first, 40 - first - rows))
    *inputs, gradient = (tensor.float().requires_grad_() for tensor in tensors)
    q, k, v = (tensor.transpose(0, 1).repeat_interleave(4 // tensor.shape[1], dim=0) for tensor in inputs)
    out = scaled_dot_product_attention(q, k, v, seen).transpose(0, 1)
    lse = (q @ k.mT / 4).masked_fill(~seen, -math.inf).logsumexp(dim=2)
    return [out, lse, *(() if used else torch.autograd.grad(out, inputs, gradient))]


@pytest.mark.parametrize(("causal", "used"), [(False, None), (True, None), (False, [2, 1, 20]), (True, [4, 1, 36])])
@pytest.mark.parametrize(
    ("kernel", "dtype", "key_heads", "tolerance"),
    [("flash", torch.bfloat16, 2, 3e-2), ("efficient", torch.float32, 4, 1e-4)],
)
def test_a_kernel_equals_masked_attention(either, kernel, dtype, key_heads, tolerance, causal, used):
    tensors = heads(dtype, key_heads)
    found, expected = either(attend, kernel, tensors, causal, used), attend_with_a_mask(tensors, causal, used)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_flash_attention_over_no_keys_gives_zero_and_infinity(either):
    out, lse = either(attend, "flash", heads(torch.bfloat16, 2), False, [0, 1, 20])
    assert not out[:3].any()
    assert torch.equal(lse == math.inf, (torch.arange(40) < 3).expand(4, -1))


@pytest.mark.parametrize(
    ("kernel", "tensors", "offsets"),
    [
        ("flash", (torch.float32, 2), torch.int32),
        ("flash", (torch.bfloat16, 2), torch.int64),
        ("flash", (torch.bfloat16, 3), torch.int32),
        ("flash", (torch.bfloat16, 2, 12), torch.int32),
        ("efficient", (torch.float64, 4), torch.int32),
        ("efficient", (torch.float32, 4), torch.int64),
        ("efficient", (torch.float32, 4, 6), torch.int32),
    ],
    ids=str,
)
def test_a_kernel_rejects_wrong_types_and_shapes(either, kernel, tensors, offsets):
    with pytest.raises(RuntimeError):
        either(attend, kernel, heads(*tensors), True, None, offsets)


def test_a_kernel_rejects_what_cuda_would_answer_with_rubbish(second):
    with pytest.raises(RuntimeError, match="longer than the stated maximum"):
        second(attend, "flash", heads(torch.bfloat16, 2), True, None, torch.int32, 35)
    with pytest.raises(RuntimeError, match="outside its tensor"):
        second(attend, "flash", heads(torch.bfloat16, 2), False, [1, 1, 37])


# Every part of a method


@cache
def bench(device, model):
    return Bench(model, device)


def part_gradients(device, model, cls):
    found = [bench(device, model).gradient([cls], kind, "whole") for kind in ("mixed", "tied")]
    return flat(tensor.cpu() for each in found for tensor in each)


@pytest.mark.parametrize("cls", [*RULES, *OBJECTIVES, *OTHERS], ids=name_of)
def test_each_rule_and_objective_gives_the_cpus_gradient(second, talkers, cls):
    assert relative_error(second(part_gradients, talkers(), cls), part_gradients("cpu", talkers(), cls)) < 1e-3


# Whole runs


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


def unsupported(completion):
    return ["<answer>", "check"]


EPISODES = {"environment_factory": Slides(least=1), "max_turns": 3, "max_new_tokens": 12}


def runs():
    """For each run: the kind of model, the module, a callback and the module's options."""
    encoder = {"freeze_vision": False}
    sampler = NativeSampler(top_k=20, top_p=0.9, max_answers=6)
    off_policy = {"passes": 2, "objective": objectives.GSPO(), "advantage": advantages.RLOO()}
    plain = {"share_prefix": False, "credit": credit.PEPOCredit(), "max_sampling_rounds": 1, "max_new_tokens": 3}
    bonus = AdaptiveEntropyBonus(target_share=1.1, step=0.1, max_coef=0.1)
    exact_kl = {"credit": credit.VPPOCredit(exact_kl=True), "minibatches": 2, "micro_batch_tokens": 128}
    lora = {"lora": LoRA(4), "passes": 2}
    by_turn = {"credit": [credit.GiGPOCredit(), credit.ToolUseCredit()], "bonuses": [CuriosityBonus(), ToolCostBonus()]}
    strategies = Replay(ReSum(LATR(NoisyRollout(), {0: 0.7}, 0, 1, [2], max_tokens=3), max_tokens=2), reflect_below=1)
    return {
        "PEPO": ("qwen2_5_vl", modules.PEPO, bonus, encoder),
        "VideoKTR": ("qwen3_vl", modules.VideoKTR, CollapseGuard(), {"gradient_checkpointing": True, **encoder}),
        "VPPO": ("smolvlm", modules.VPPO, ClipCov(0.1, 0.01), encoder),
        "PGPO": ("qwen3_vl", modules.PGPO, KLCov(0.2), exact_kl),
        "TGRPO": ("qwen2_5_vl", modules.TGRPO, TopEntropyMask(0.5), {"length_bonus": 0, "sampler": sampler}),
        "PAPO": ("smolvlm", modules.PAPO, SamplerGapMonitor(), {"through_blackened": True, **off_policy}),
        "Perceval with LoRA": ("qwen2_5_vl", modules.Perceval, RolloutMonitor(), {"judge": unsupported, **lora}),
        "DAPO on the plain path": ("qwen2_5_vl", modules.DAPO, STARE(target_share=1.1), plain),
        "episodes": ("qwen3_vl", modules.PEPO, RolloutMonitor(), {**EPISODES, **by_turn}),
        "a critic": ("qwen2_5_vl", modules.StepPO, RolloutMonitor(), {**EPISODES, "passes": 2}),
        "a teacher": ("qwen2_5_vl", modules.Distill, RolloutMonitor(), {**EPISODES, "teacher": Teacher(hint="Go.")}),
        "sources": ("qwen2_5_vl", modules.PEPO, RolloutMonitor(), {"source": strategies, "max_new_tokens": 12}),
        "EM-FT with no adapter": ("llava", modules.GRPO, EntropyMinimisation(), {"max_new_tokens": 3}),
    }


def module_for(cls, model, **options):
    rewards = [reward(name=name) for name, reward in talker.REWARDS.items()]
    defaults = {"temperature": 0.6, "max_new_tokens": 4, "max_grad_norm": 0.1}
    return make_module(cls, model, **{"rewards": rewards, **defaults, **options})


def trainer_on(device, precision="32-true", **options):
    if precision == "bf16-mixed":  # Lightning would take any device but the CPU for CUDA
        options["plugins"] = MixedPrecision(precision, torch.device(device).type)
    else:
        options["precision"] = precision
    return make_trainer(accelerator="auto", strategy=SingleDeviceStrategy(device, AnyDevice()), **options)


def batch(video=True):
    """A video, a text and an image."""
    return DataLoader(talker.samples()[not video :], batch_size=3, collate_fn=list)


def train(device, model, run, **changes):
    """The gradients of a rollout's updates. PEPO and its bonus start to act with the second rollout."""
    kind, cls, callback, options = runs()[run]
    recorder, module = Recorder(), module_for(cls, model, **options, **changes)
    steps = 2 if cls is modules.PEPO else module.minibatches * module.passes
    trainer_on(device, max_steps=steps, callbacks=[recorder, callback]).fit(module, batch(video=kind != "llava"))
    assert [gradient.device for gradient in recorder.gradients] == [torch.device(device)] * steps
    return [gradient.cpu() for gradient in recorder.gradients]


@pytest.mark.parametrize("run", runs())
def test_training_gives_the_cpus_gradients(second, talkers, run):
    model = talkers(runs()[run][0])
    for found, expected in zip(second(train, model, run), train("cpu", model, run), strict=True):
        assert relative_error(found, expected) < 1e-3


def resume(device, model, folder):
    """The update after a checkpoint, with a rule that has a memory, and then the scores of a validation."""
    for steps in (1, 2):
        recorder, path = Recorder(), folder / "last.ckpt"
        options = {"max_steps": steps, "num_sanity_val_steps": 0, "limit_val_batches": steps - 1}
        trainer = trainer_on(device, callbacks=[recorder, CompletionsLog()], default_root_dir=folder, **options)
        module = module_for(modules.GRPO, model, credit=credit.VERLCredit())
        trainer.fit(module, batch(), batch(), ckpt_path=path if path.exists() else None)
        trainer.save_checkpoint(path)
    (gradient,) = recorder.gradients
    return gradient.cpu(), {name: float(value) for name, value in trainer.callback_metrics.items() if "val/" in name}


@pytest.mark.filterwarnings("ignore:With max_new_tokens at")
def test_a_run_resumes_and_validates_as_on_the_cpu(second, talkers, tmp_path):
    gradient, scores = second(resume, talkers(), tmp_path / "second")
    expected, expected_scores = resume("cpu", talkers(), tmp_path / "cpu")
    assert relative_error(gradient, expected) < 1e-3
    assert "val/reward" in scores
    assert scores == pytest.approx(expected_scores, abs=1e-4)


def evaluate(device, model, encoder):
    """EM-INF's completions, scored by a model that is on the device too."""
    reward = EmbeddingSimilarity(encoder, device=device)
    options = {"sampler": EMInfSampler(), "val_temperature": 0.5, "val_samples": 2, "rewards": [reward]}
    (scores,) = trainer_on(device).test(module_for(modules.GRPO, model, **options), batch(), verbose=False)
    assert reward.model.device == torch.device(device)
    return scores


def test_em_inf_and_a_reward_model_score_as_on_the_cpu(second, talkers, tmp_path):
    tokenizer = byte_tokenizer([])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    for part in (tokenizer, BertModel(BertConfig(vocab_size=len(tokenizer), **sizes))):
        part.save_pretrained(tmp_path)
    expected = evaluate("cpu", talkers(), str(tmp_path))
    assert 0 < expected["test/reward"] < 1
    assert second(evaluate, talkers(), str(tmp_path)) == pytest.approx(expected, abs=1e-4)


def explained(device, model):
    policy = make_policy(model).to(device)
    found = explain(policy, prepare(policy, talker.samples())[0], Sampling(temperature=0), [40, 50, 60])
    return torch.tensor([*found.signals.values(), *found.credit.values()])


def test_an_explanation_is_the_cpus(second, tiny):
    torch.testing.assert_close(second(explained, tiny()), explained("cpu", tiny()), atol=1e-4, rtol=1e-3)


# The paths that only a GPU takes

FLASH, EFFICIENT, SDPA = "_flash_attention_forward", "_efficient_attention_forward", "_safe_softmax"


@pytest.fixture(scope="module")
def for_flash(tiny, tmp_path_factory):
    """Gives a tiny model with heads of 8. The usual ones, of 12, are not of a size that flash attention takes."""

    @cache
    def save(kind="qwen2_5_vl"):
        folder = shutil.copytree(tiny(kind), tmp_path_factory.mktemp("flash"), dirs_exist_ok=True)
        config = AutoConfig.from_pretrained(folder)
        config.text_config.update({"num_attention_heads": 6, "head_dim": 8})
        if "mrope_section" in config.text_config.rope_parameters:
            config.text_config.rope_parameters["mrope_section"] = [2, 1, 1]
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        model.generation_config.eos_token_id = list(range(0, 256, 9))  # so that turns end
        model.save_pretrained(folder)
        return str(folder)

    return save


def attention_calls(counts):
    return {kernel: counts.calls[kernel] for kernel in (FLASH, EFFICIENT, SDPA) if counts.calls[kernel]}


def score(policy, samples):
    """The gradient of completions to each sample."""
    rollouts = random_answers(prepare(policy, samples), [[3, 1, 5]] * len(samples))
    logp = policy.score(rollouts.to(policy.device)).logp
    return flat(torch.autograd.grad(logp.sum(), list(policy.parameters()))).cpu()


def calls_by_layer(device, model):
    """Under bf16 autocast: the gradient, and the attention calls of each decoder and vision encoder layer."""
    policy = make_policy(model, freeze_vision=False).to(device)
    language, encoder, before = [], [], Counter()

    def record(layer, *_):
        calls = Counter(attention_calls(counts)) - before
        (language if layer in policy.model.get_decoder().layers else encoder).append(dict(calls))

    def mark(*_):
        before.clear()
        before.update(attention_calls(counts))

    for layer in policy.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.register_forward_pre_hook(mark)
            layer.register_forward_hook(record)
    with torch.autocast(second_device.NAME, torch.bfloat16), second_device.counting() as counts:
        return score(policy, video_samples()), language, encoder


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_layer_makes_one_attention_call_for_all_prompts_and_windows(second, for_flash, kind):
    model = for_flash(kind)
    gradient, language, encoder = second(calls_by_layer, model)
    assert language == [{FLASH: 1}] * 3
    assert encoder == [{SDPA if kind == "smolvlm" else FLASH: 1}] * 2  # its tiles are a batch
    assert relative_error(gradient, score(make_policy(model, freeze_vision=False), video_samples())) < 0.1


def train_in_bf16(device, model, precision, options):
    recorder = Recorder()
    with second_device.counting() as counts:
        trainer = trainer_on(device, precision, max_steps=1, callbacks=[recorder])
        trainer.fit(module_for(modules.PEPO, model, kl_coef=0.1, gradient_checkpointing=True, **options), batch())
    return counts.calls, recorder.metrics[0]


@pytest.mark.parametrize(("precision", "options"), [("bf16-mixed", {}), ("bf16-true", {}), ("bf16-mixed", EPISODES)])
def test_a_run_in_bf16_samples_and_learns_by_flash_attention_alone(second, for_flash, precision, options):
    calls, metrics = second(train_in_bf16, for_flash(), precision, options)
    assert not options or metrics["train/turns"] > 1
    assert min(calls[name] for name in (FLASH, "_flash_attention_backward", "decode_attention")) > 3
    assert calls[EFFICIENT] == calls[SDPA] == 0
    assert metrics["train/grad_norm"] > 0
    assert metrics["train/sampler_gap"] < 0.05


def train_experts_in_bf16(device, model, precision):
    options = {"lora": LoRA(2, targets=["q_proj", "experts"])} if precision == "bf16-true" else {}
    options |= {"sampler": NativeSampler(replay_routing=True), "loss_terms": [objectives.RouterLoss()]}
    options |= {"speedups": Speedups(varlen_attention=False), "gradient_checkpointing": True}
    recorder, module = Recorder(), make_module(modules.GRPO, model, group_size=2, max_new_tokens=3, **options)
    trainer_on(device, precision, max_steps=1, callbacks=[recorder]).fit(module, batch(video=False))
    return recorder.metrics[0]


@pytest.mark.parametrize(("kind", "precision"), [("qwen3_vl_moe", "bf16-true"), ("qwen3_5_moe", "bf16-mixed")])
def test_experts_are_replayed_and_counted_in_bf16_on_the_packed_and_the_padded_path(second, tiny, kind, precision):
    metrics = second(train_experts_in_bf16, tiny(kind), precision)
    assert metrics["train/grad_norm"] > 0.1  # more than the router loss gives
    assert metrics["train/sampler_gap"] < 0.05
    assert 1.9 < metrics["train/router_loss"] < 4  # 2 if even, and 4 if all tokens choose alike


def decode(device, model):
    """Completions that end at different times, and how much more often the host waits for them than for one token."""
    policy = make_policy(model, feature_cache_gb=0).to(device)
    prompts, waited = prepare(policy, talker.samples()), []
    for tokens in (1, 1, 33):  # the first call also checks the kernels, and runs the vision encoder
        with second_device.counting() as counts:
            rollouts = NativeSampler()(policy, prompts, Sampling(4, 1.0, tokens), [SIMILARITY])
        waited.append(counts.waits.total())
    found = {"ids": rollouts.completion_ids, "lengths": rollouts.lengths, **rollouts.signals}
    return {name: values.cpu() for name, values in found.items()}, waited[2] - waited[1], attention_calls(counts)


def test_decoding_syncs_once_in_16_tokens_and_gives_the_cpus_completions(second, talkers):
    found, waited, calls = second(decode, talkers())
    torch.testing.assert_close(found, decode("cpu", talkers())[0], atol=1e-4, rtol=0)
    assert found["lengths"].max() > 16
    assert found["lengths"].median() < 16  # so rows were dropped on the way
    assert waited <= 33 // 16
    assert calls.keys() == {EFFICIENT}
    assert calls[EFFICIENT] <= 3 * (1 + 2 * 33)  # each layer has one for the prompts, and two for each token


def ignoring_the_mask(*arguments, **options):
    return efficient_forward(*arguments[:9], 0, *arguments[10:], **options)


def with_a_wrong_kernel(device, model, switched_on):
    policy = make_policy(model, freeze_vision=False, speedups=Speedups(varlen_attention=switched_on)).to(device)
    wrong = patch.dict(KERNELS, {aten._efficient_attention_forward: ignoring_the_mask})
    with wrong, warnings.catch_warnings(record=True, action="always") as caught:
        drawn = NativeSampler()(policy, prepare(policy, talker.samples()), Sampling(2, 1.0, 3)).sampler_logp.cpu()
        gradient = score(policy, talker.samples())
    return flat([drawn, gradient]), [str(each.message) for each in caught if "speed-up" in str(each.message)]


@pytest.mark.parametrize("switched_on", [True, False])
def test_a_wrong_kernel_is_left_with_one_warning_or_can_be_switched_off(second, tiny, switched_on):
    found, told = second(with_a_wrong_kernel, tiny(), switched_on)
    assert ["varlen_attention differs from the plain path" in line for line in told] == [True] * switched_on
    assert relative_error(found, with_a_wrong_kernel("cpu", tiny(), False)[0]) < 1e-4
