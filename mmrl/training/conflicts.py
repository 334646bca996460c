"""Finds parts and callbacks that would work against each other, or against the run's options, by their traits."""

from mmrl.advantages import GroupAdvantage
from mmrl.objectives import ClippedObjective, TokenMean
from mmrl.policy.paths.choice import choose_path
from mmrl.records.part import Trait, traits_of
from mmrl.samplers import NativeSampler, VLLMServerSampler
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import ConfigError, require

_PAIRS: dict[tuple[Trait, Trait], str] = {
    ("lowers_entropy", "raises_entropy"): "{0} lowers entropy, and {1} keeps it up. Remove one.",
    ("makes_own_reward", "adds_reward"): (
        "{0} makes its own reward, so bonuses would have no effect. Take --model.bonuses out."
    ),
    ("ignores_rewards", "sorts_by_reward"): (
        "{1} sorts completions by their rewards, which {0} does not train on. Remove one."
    ),
    ("drops_truncated", "learns_from_truncated"): (
        "{1} learns from the completions that {0} drops. Use one of the two."
    ),
    ("spares_tokens_kl", "penalises_kl"): (
        "{0} spares uncertain tokens the KL penalty, which another KL term would put back on them. "
        "Set --model.kl_coef 0, and list no {1} with a weight."
    ),
    ("sets_advantage", "replaces_advantage"): "{1} would discard the advantages that {0} sets. Remove one.",
    ("samples_ahead", "samples_after_rewards"): (
        "{1} samples within the step, from the present weights, which {0} is there to avoid. Remove one."
    ),
    (
        "samples_ahead",
        "replaces_policy_loss",
    ): "{1} cannot correct for the older weights that {0} samples from. Remove one.",
    ("replaces_policy_loss", "shapes_policy_loss"): (
        "{0} replaces the policy loss, which {1} would shape. Use it by itself, under --model GRPO."
    ),
}


def check_conflicts(loop: TrainingLoop) -> None:
    """Raise a ``ConfigError`` for the first conflict."""
    having: dict[Trait, list[object]] = {}
    for part in (*loop.parts, *loop.trainer.callbacks):
        for trait in traits_of(part):
            having.setdefault(trait, []).append(part)
    if type(loop.loss.objective) is not ClippedObjective:
        having.setdefault("shapes_policy_loss", []).append(loop.loss.objective)
    for (one, other), message in _PAIRS.items():
        if one in having and other in having:
            raise ConfigError(message.format(_name(having[one][0]), _name(having[other][0])))
    for rule in having.get("replaces_advantage", []):
        require(
            rule is loop.credit[0],
            f"{_name(rule)} replaces the advantage, so {_name(loop.credit[0])} before it would have no effect. "
            f"List {_name(rule)} first in --model.credit, under --model GRPO, and use only one such rule.",
        )
    for trait, met, message in _conditions(loop):
        if trait in having:
            require(met, f"{_name(having[trait][0])} {message}")


def _conditions(loop: TrainingLoop) -> list[tuple[Trait, bool, str]]:
    """What a trait asks of the run, and the error if that is not met."""
    adapter, objective = loop.preparer.adapter, loop.loss.objective
    path, reason = choose_path(adapter, loop.policy_options.share_prefix)
    return [
        (
            "assumes_z_score",
            type(loop.advantage) is GroupAdvantage,
            f"has its own formula for comparing completions, which cannot follow {_name(loop.advantage)}. "
            "Set --model.advantage GroupAdvantage.",
        ),
        (
            "assumes_token_mean",
            isinstance(loop.loss.aggregation, TokenMean),
            "scales tokens by their count, so every token must weigh the same. Set --model.aggregation TokenMean.",
        ),
        (
            "gives_responses",
            "learns_from_responses" in traits_of(objective),
            f"gives the records' own responses, which {_name(objective)} cannot learn from. Use --model SFT.",
        ),
        ("reads_correct", loop.uses_rewards, f"must know which completions are correct, and {_name(loop)} does not."),
        (
            "reads_correct",
            bool(loop.rewards.judges),
            "must know which completions are correct, and no reward judges that. Add one to --model.rewards, such as "
            "ExactAnswer, or name one in --model.pass_reward.",
        ),
        *_of_sources(loop, path == "packed"),
        ("reads_episodes", bool(loop.environments), "acts on episodes of several turns. Set --model.tools."),
        (
            "reads_attention",
            not loop.environments,
            "reads attention, which mmrl cannot do with tools. Use another rule.",
        ),
        (
            "learns_from_ties",
            not loop.dynamic_sampling,
            "learns from groups whose accuracies tie, and dynamic sampling drops those. "
            "Set --model.dynamic_sampling false.",
        ),
        (
            "corrects_sampler",
            not objective.anchored_on_sampler,
            f"would correct the sampler's gap twice: {_name(objective)} takes its ratio against the sampler already. "
            "Take --model.correction out.",
        ),
        (
            "reads_attention",
            loop.policy_options.share_prefix is not False,
            "reads attention, which only the shared-prefix path shows. Take --model.share_prefix false out.",
        ),
        (
            "reads_attention",
            path == "packed",
            f"reads attention, which mmrl cannot do for {adapter.config.model_type} models on the {path} path, which "
            f"they take since {reason}. Use another rule, or a model that takes the packed path.",
        ),
    ]


def _of_sources(loop: TrainingLoop, packed: bool) -> list[tuple[Trait, bool, str]]:
    sampler, one_turn = loop.sampler, "works on completions of one turn. Take it out, or the tools and environments."
    whole = (getattr(sampler, "top_k", 0), getattr(sampler, "top_p", 1)) == (0, 1)
    routed = getattr(sampler, "replay_routing", False)
    unrouted = "cannot keep the experts that the sampler chose. Set --model.sampler.replay_routing false."
    return [
        ("single_turn", not loop.environments, one_turn),
        ("single_turn", not routed, unrouted),
        ("samples_ahead", not routed, unrouted),
        (
            "sets_advantage",
            not any("assumes_z_score" in traits_of(rule) for rule in loop.credit),
            "sets advantages, and a rule in --model.credit compares the rewards in its own way. Remove one.",
        ),
        ("sets_advantage", loop.uses_rewards, f"sets advantages from the rewards, and {_name(loop)} uses none."),
        (
            "decodes_natively",
            isinstance(sampler, NativeSampler),
            "chooses each token itself, which vLLM does not allow. Set --model.sampler native.",
        ),
        (
            "forks_cache",
            packed,
            "forks the KV cache, which only the packed path can. Use a model that takes that path.",
        ),
        (
            "samples_ahead",
            isinstance(sampler, VLLMServerSampler),
            "needs a sampler on other GPUs than the trainer's. Set --model.sampler VLLMServerSampler.",
        ),
        (
            "samples_ahead",
            whole,
            "must know each token's true probability. Take the sampler's top_k and top_p out.",
        ),
    ]


def _name(part: object) -> str:
    return type(part).__name__
