import torch

from mmrl import objectives
from mmrl.objectives.kpo import kalman_filter
from mmrl.objectives.loss import Loss
from mmrl.rewards import CCC
from tests.helpers import assert_golden, bare_rollouts, golden_cases
from tests.mmrl.objectives.cases import loss_and_gradient
from tests.mmrl.rewards.helpers import record, rollouts_of, run

OBJECTIVES = {
    "ppo": lambda p: objectives.ClippedObjective(p["lo"], p["hi"], p["dual_clip"]),
    "gspo": lambda p: objectives.GSPO(p["lo"], p["hi"]),
    "cispo": lambda p: objectives.CISPO(1 if p["lo"] is None else p["lo"], p["hi"]),
    "soft_adaptive": lambda p: objectives.SoftSAPO(p["t_pos"], p["t_neg"]),
    "aspo": lambda p: objectives.ASPO(p["e_low_entropy"], p["e_high_entropy"], p["entropy_quantile"], p["dual_clip"]),
    "kpo": lambda p: objectives.KPO(p["Q"], p["V"], p["lo"], p["hi"]),
    "cppo": lambda p: objectives.CPPO(p["delta"], p["w_min"], p["b0"], anchor="old"),
    "kl": lambda p: objectives.ClippedObjective(),
}
AGGREGATIONS = {
    "token": lambda p: objectives.TokenMean(),
    "sequence": lambda p: objectives.SequenceMean(),
    "constant": lambda p: objectives.ConstantMean(p["length_limit"]),
}
CORRECTIONS = {
    None: lambda p: None,
    "truncate": lambda p: objectives.TruncatedCorrection(p["upper"], p["level"]),
    "mask": lambda p: objectives.MaskedCorrection(p["lower"] or 0, p["upper"], p["level"]),
}
# These are not losses. The tests of advantages run the first.
OTHERS = ("advantage", "ccc")


def outputs(params, given):
    """Whatever a case may ask for, each as a function."""
    terms = (
        [objectives.ReferenceKL(1, cap=params.get("max", 10), estimator=params["estimator"])]
        if "estimator" in params
        else []
    )
    objective, correction = OBJECTIVES[params["kind"]](params), CORRECTIONS[params.get("correction")](params)
    loss = Loss(objective, AGGREGATIONS[params["aggregation"]](params), terms, correction)
    logp, mask = given["logp"], given["mask"].bool()
    rollouts = bare_rollouts(
        mask,
        token_advantage=given.get("token_advantages", torch.zeros_like(logp)),
        signals={name: given[name] for name in ("entropy", "ref_logp") if name in given},
        **{name: given[name] for name in ("old_logp", "sampler_logp") if name in given},
    )
    value, gradient = loss_and_gradient(loss, logp, rollouts)
    return {
        "loss": lambda: value,
        "loss_grad_logp": lambda: gradient,
        "mismatch_weight": lambda: correction(rollouts),
        "filtered_log_ratio": lambda: kalman_filter(logp - rollouts.old_logp, mask, params["Q"], params["V"]),
        "token_mask": lambda: gradient != 0,
        "kl": lambda: terms[0](logp, rollouts) * mask,
    }


def test_golden_losses():
    cases = [case for case in golden_cases("objectives") if case[0]["kind"] not in OTHERS]
    assert {params["kind"] for params, _, _ in cases} == set(OBJECTIVES)
    for params, given, expected in cases:
        found = outputs(params, given)
        for name, values in expected.items():
            assert_golden(found[name](), values)


def test_golden_concordance():
    ((_, given, expected),) = [case for case in golden_cases("objectives") if case[0]["kind"] == "ccc"]
    group = given["group"].unique(return_inverse=True)[1].tolist()
    targets = dict(zip(group, given["targets"].tolist(), strict=True))
    texts = [str(number) for number in given["predictions"].tolist()]
    rollouts = rollouts_of(texts, [record(str(targets[index])) for index in sorted(targets)], group)
    assert_golden(run(CCC(), rollouts)[0].reward, expected["rewards"])
