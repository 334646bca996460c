"""Mixtures of experts: the router loss, the load, replayed routing and LoRA."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import load_balancing_loss_func

from mmrl import GRPO, LoRA
from mmrl.objectives import RouterLoss
from mmrl.policy.lora import add_adapters, merged_weights
from mmrl.policy.routers import find_routers, forcing, has_experts, reading
from mmrl.policy.routing import replaying
from mmrl.records.rollouts import Sampling
from mmrl.samplers import NativeSampler
from mmrl.signals.views import BlackenedPatches
from mmrl.utils.errors import ConfigError
from tests.helpers import (
    OLD_TRANSFORMERS,
    doc_examples,
    fit,
    flat,
    make_module,
    make_policy,
    mixed_samples,
    prepare,
    read_metrics,
    relative_error,
)

PATHS = [("qwen3_vl_moe", None), ("qwen3_vl_moe", False), ("qwen3_5_moe", None)]


def with_short_completions(policy):
    policy.vocabulary.eos_ids = torch.arange(0, 256, 5)
    return policy


def own_router_logits(policy, rollouts):
    """From the model's own forward, as a padded batch of all the sequences gives them. And that batch's mask."""
    rows = []
    for index, ids, length in zip(rollouts.group, rollouts.completion_ids, rollouts.lengths, strict=True):
        policy.model.base_model.rope_deltas = None
        inputs = policy.adapter.model_inputs(rollouts.prompts[index], ids[: length - 1])
        rows.append(torch.stack(policy.model.eval()(**inputs, output_router_logits=True).router_logits, dim=1))
    mask = pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True)
    return pad_sequence(rows, batch_first=True).flatten(0, 1).unbind(1), mask


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl_moe", {"micro_batch_tokens": 4096}),
        ("qwen3_vl_moe", {"micro_batch_tokens": 60, "gradient_checkpointing": True}),
        ("qwen3_vl_moe", {"share_prefix": False}),
        ("qwen3_5_moe", {"gradient_checkpointing": True}),
    ],
)
def test_the_router_loss_its_gradient_and_the_load_are_those_of_transformers(kind, options, tiny):
    tied = {"rewards": ["ExactAnswer"], "max_grad_norm": None, "group_size": 2}  # so nothing else has a gradient
    module = make_module(GRPO, tiny(kind), loss_terms=[RouterLoss(0.5)], **tied, **options)
    module.configure_model()
    with_short_completions(module.policy)
    recorder, start = fit(module), make_policy(tiny(kind), share_prefix=False)
    assert len(recorder.rollouts[0].lengths.unique()) > 1
    logits, mask = own_router_logits(start, recorder.rollouts[0])
    expected = load_balancing_loss_func(logits, 4, 2, mask)
    trained = [weight for weight in start.parameters() if weight.requires_grad]
    gradient = flat(torch.autograd.grad(0.5 * expected, trained, materialize_grads=True))
    assert recorder.metrics[0]["train/router_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert relative_error(recorder.gradients[0], gradient) < 1e-4
    counts = torch.stack([each[mask.flatten() > 0].topk(2).indices.flatten().bincount(minlength=4) for each in logits])
    assert recorder.metrics[0]["train/experts/max_load"] == pytest.approx((4 * counts.amax(1) / counts.sum(1)).mean())


@pytest.mark.parametrize("options", [{"loss_terms": [RouterLoss()]}, {"sampler": NativeSampler(replay_routing=True)}])
def test_a_dense_model_is_refused_before_it_is_loaded(options, tiny):
    module = make_module(GRPO, tiny(), **options)
    with pytest.raises(ConfigError, match="is for mixtures of experts, and this qwen2_5_vl model has none"):
        fit(module)
    assert not hasattr(module, "policy")


def noisy_routers(policy):
    """Routers that, unless they are forced, choose otherwise than before. The weights for a choice stay."""

    def forward(router, states):
        logits = states.flatten(0, -2) @ router.weight.T
        chosen = torch.topk(torch.rand_like(logits), 2).indices
        return logits, logits.gather(1, chosen).softmax(dim=1), chosen

    for router in find_routers(policy.model):
        router.module.forward = partial(forward, router.module)
    return with_short_completions(policy)


@pytest.mark.parametrize(("kind", "share_prefix"), PATHS)
def test_replay_gives_the_samplers_log_probs_and_survives_checkpointing(kind, share_prefix, tiny):
    policy, checkpointed = (
        noisy_routers(make_policy(tiny(kind), share_prefix=share_prefix, gradient_checkpointing=on))
        for on in (False, True)
    )
    prompts = prepare(policy, mixed_samples()[:3])
    rollouts = NativeSampler(replay_routing=True)(policy, prompts, Sampling(3, max_new_tokens=6))
    assert len(rollouts.lengths.unique()) > 1
    assert (policy.measure(rollouts).logp - rollouts.sampler_logp).abs().max() > 0.05
    gradients = []
    for each in (policy, checkpointed):
        with replaying(each):
            logp = torch.cat([each.score(rollouts.select(rows)).logp for rows in (range(4), range(4, 9))])
        torch.testing.assert_close(logp, rollouts.sampler_logp, atol=1e-4, rtol=0)
        logp.sum().backward()
        gradients.append(flat(router.module.weight.grad for router in find_routers(each.model)))
    assert relative_error(*gradients) < 1e-4
    assert prompts[0].for_other_ranks().routes is None
    if policy.path.shares_prefix:
        assert BlackenedPatches().prompt_of(prompts[0], 0).routes is None


def test_every_update_replays_and_the_reference_does_not(tiny):
    options = {"minibatches": 2, "kl_coef": 0.1, "learning_rate": 0, "lora": LoRA(2)}
    module = make_module(GRPO, tiny("qwen3_vl_moe"), sampler=NativeSampler(replay_routing=True), **options)
    module.configure_model()
    noisy_routers(module.policy)
    (rollouts,) = fit(module, steps=2).rollouts
    torch.testing.assert_close(rollouts.old_logp, rollouts.sampler_logp, atol=1e-4, rtol=0)
    assert (rollouts.signals["ref_logp"] - rollouts.sampler_logp).abs().max() > 0.05


SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.2}
GROUPED = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
OTHERS = {
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},  # top-k and then softmax, with transposed experts
    "glm4_moe": GROUPED,  # sigmoid, within the best groups
    "deepseek_v2": {**GROUPED, **LATENT, "topk_method": "group_limited_greedy"},  # 0 outside the best groups
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 16, "head_dim": 16},  # it returns no indices
}


def other_model(kind):
    torch.manual_seed(0)
    return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **SIZES, **OTHERS[kind])).eval()


@pytest.mark.parametrize("kind", OTHERS)
def test_any_family_can_be_forced_and_keeps_its_own_weights(kind):
    if OLD_TRANSFORMERS and kind in ("glm4_moe", "deepseek_v2", "llama4_text"):
        pytest.skip("this release of transformers does not report these routers")
    model, seen = other_model(kind), []
    routers, ids = find_routers(model), torch.arange(1, 21)[None]
    assert has_experts(model.config)
    assert [(each.layer, each.experts) for each in routers] == [(0, 8), (1, 8)]["n_group" in OTHERS[kind] :]
    with reading(routers, lambda _, __, chosen: seen.append(chosen)):
        free = model(ids).logits
    choices, known = torch.stack(seen, dim=1), torch.arange(20) >= 10
    with forcing(routers, choices, known):
        torch.testing.assert_close(model(ids).logits, free)
    others, outputs = (choices + 2) % 8, []
    routers[0].module.register_forward_hook(lambda _, __, output: outputs.append(output))
    with forcing(routers, others, known):
        forced = model(ids).logits
    torch.testing.assert_close(forced[:, :10], free[:, :10])
    assert (forced - free)[0, 10:].abs().amax(dim=1).min() > 1e-4
    weights = outputs[0][0].gather(1, others[:, 0]) if kind == "llama4_text" else outputs[0][1]
    assert weights[10:].min() > 0


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("targets", [["experts"], ["q_proj", "experts.down_proj"]])
def test_merged_experts_compute_what_peft_does(kind, targets):
    model, ids = other_model(kind), torch.arange(1, 21)[None]
    merged = deepcopy(model)
    add_adapters(model, LoRA(4, targets=targets), seed=0)
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.05)
    weights = dict(merged_weights(model))
    changed = {name.split(".", 4)[4] for name, base in merged.named_parameters() if not base.equal(weights[name])}
    assert changed == {"experts.down_proj", "q_proj.weight" if "q_proj" in targets else "experts.gate_up_proj"}
    merged.load_state_dict(weights)
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5_moe"])
def test_lora_trains_the_experts_and_the_reference_is_the_base(kind, tiny):
    options = {"kl_coef": 0.1, "learning_rate": 1e-2, "gradient_checkpointing": True, "group_size": 2}
    module = make_module(GRPO, tiny(kind), lora=LoRA(2, targets=["experts"]), **options)
    recorder, base = fit(module, steps=2), make_policy(tiny(kind))
    start, last = dict(base.named_weights()), recorder.rollouts[-1]
    changed = [name for name, weight in module.policy.named_weights() if not weight.equal(start[name])]
    assert changed == [name for name in start if ".experts." in name]
    torch.testing.assert_close(last.signals["ref_logp"], base.measure(last).logp, atol=1e-4, rtol=0)
    assert recorder.metrics[-1]["train/kl"] > 1e-5


def test_the_docs_config_trains_and_exports(project, mmrl, tiny):
    (project / "more.yaml").write_text(doc_examples("scaling.md", "yaml")[2])
    words = ["--model.model_name", tiny("qwen3_vl_moe"), "--model.learning_rate", 0.01, "--data.val", "null"]
    assert mmrl("fit", "--config", "run.yaml", "--config", "more.yaml", *words)[0] == 0
    assert "train/router_loss" in read_metrics(project / "runs/version_0")[0]
    assert mmrl("export", "runs/version_0/checkpoints/last.ckpt", "out")[0] == 0
    start, end = (make_policy(name).model.get_decoder().layers[0].mlp for name in (tiny("qwen3_vl_moe"), "out"))
    assert 0 < relative_error(flat(end.experts.parameters()), flat(start.experts.parameters())) < 0.2
    assert end.gate.weight.equal(start.gate.weight)
