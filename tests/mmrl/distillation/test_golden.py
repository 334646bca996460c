"""The methods against outputs of their authors' code, and against values worked by hand."""

import math

import pytest
import torch

from mmrl import DPO, TGDPO, TREG, Distill
from mmrl.distillation import (
    AOPD,
    IWOPD,
    MOPD,
    SCOPE,
    AlignDistil,
    DeltaOPD,
    OPDCredit,
    OPDLoss,
    PCSDLoss,
    RLCSDCredit,
    SDARLoss,
    TeacherDivergence,
    TeacherKL,
)
from mmrl.objectives import ClippedObjective, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.preference import DPOCredit
from mmrl.preference.pairs import BestAndWorst
from tests.helpers import assert_golden, bare_rollouts, golden_cases

NOT_HERE = {"agent_opsd", "adrs", "drift_routing"}  # environments/test_credit.py has two, and DRIFT is not built


def taught(mask, teacher_logp, old_logp=None, scored=None, **fields):
    mask = torch.as_tensor(mask).bool()
    old_logp = torch.zeros(mask.shape) if old_logp is None else old_logp
    scored = mask if scored is None else mask & scored.bool()[:, None]
    signals = {"teacher_logp": teacher_logp * scored, "teacher_mask": scored.float(), "logp": old_logp * mask}
    return bare_rollouts(mask, old_logp=old_logp * mask, signals=signals, **fields)


def loss_of(module, logp, rollouts):
    """As the loop takes it."""
    for rule in module.credit:
        rollouts.token_advantage = rule(rollouts).where(rollouts.completion_mask, 0)
    return module.loss(logp, rollouts, module.loss.aggregation(rollouts))["loss"]


def from_logits(method, params, given):
    mask, logits = given["mask"].bool(), given["logits"].requires_grad_()
    ids = given.get("ids", torch.zeros_like(given["mask"]))
    names = [name for name in ("logits", "teacher_logits", "reverse_logits") if name in given]
    every = [(given[name] / params.get("temperature", 1)).log_softmax(dim=2) for name in names]
    logp, teacher = (each.gather(2, ids[..., None])[..., 0] for each in every[:2])
    rollouts = taught(mask, teacher, given.get("old_logp"), advantage=torch.ones(len(mask)))
    values = method.signal.compare(ids[mask], *(each[mask] for each in every))
    rollouts.signals[method.signal.name] = torch.zeros(mask.shape).masked_scatter(mask, values)
    loss = loss_of(Distill("unused", method=method), logp, rollouts)
    return {"loss": loss, "loss_grad_logits": torch.autograd.grad(loss, logits)[0]}, rollouts


def from_logp(module, given, rollouts):
    logp = given["logp"].requires_grad_()
    loss = loss_of(module, logp, rollouts)
    return {"loss": loss, "loss_grad_logp": torch.autograd.grad(loss, logp)[0]}


def outputs(kind, params, given):
    mask = given["mask"].bool()
    if kind == "divergence":
        options = {name: value for name, value in params.items() if value is not None and name != "temperature"}
        return from_logits(TeacherDivergence(**options), params, given)[0]
    if kind == "aligndistil":
        return from_logits(AlignDistil("unused", **params), params, given)[0]
    if kind == "aopd":
        found, rollouts = from_logits(method := AOPD(**params), params, given)
        gap = (rollouts.signals["teacher_logp"] - rollouts.old_logp) * ~method.guided(rollouts)
        return found | {"divergence_mask": method.guided(rollouts), "token_advantages": gap}
    fields = {"advantage": given.get("advantages", torch.zeros(len(mask)))}
    if kind in ("dpo", "tgdpo"):
        rows, pairs = torch.arange(len(mask)), len(mask) // 2
        fields = {"advantage": torch.where(rows < pairs, 1.0, -1.0), "group": rows % pairs}
    if kind == "scope":
        fields = {"group": given["group"], "correct": given["correct"].bool()}
    teacher = given.get("teacher_logp", torch.zeros(mask.shape))
    rollouts = taught(mask, teacher, given.get("old_logp"), given.get("has_teacher"), **fields)
    if kind in ("opd", "opid"):
        return dict.fromkeys(
            ["token_advantages" if kind == "opd" else "teacher_advantages"], OPDCredit(**params)(rollouts)
        )
    if kind == "iw_opd":
        return {"weights": IWOPD(**params).weights(rollouts), "token_advantages": IWOPD(**params)(rollouts)}
    if kind == "scope":
        found = from_logp(Distill("unused", method=SCOPE(**params)), given, rollouts)
        wrong = rollouts.token_advantage * ~rollouts.correct[:, None]
        return found | {"answer_weights": SCOPE(**params).weights(rollouts), "token_advantages": wrong}
    module = Distill("unused")
    if kind == "rlcsd":
        for number in range(count := given["wrong_logp"].shape[1]):
            rollouts.signals[f"wrong_{number}_logp"] = given["wrong_logp"][:, number]
            rollouts.signals[f"wrong_{number}_mask"] = given["wrong_valid"][:, number, None] * mask.float()
        module.credit, terms = [RLCSDCredit(**params, wrong_hints=count)], []
    elif kind in ("dpo", "tgdpo"):
        rollouts.signals["ref_logp"] = given["ref_logp"]
        options = {name.replace("smoothing", "label_smoothing"): value for name, value in params.items()}
        return from_logp((DPO if kind == "dpo" else TGDPO)("unused", **options), given, rollouts)
    else:
        terms = [{"opd_live": OPDLoss, "k3": TeacherKL, "sdar": SDARLoss}[kind](**params)]
    module.loss = Loss(ClippedObjective(), TokenMean(), terms)
    return from_logp(module, given, rollouts)


def test_every_golden_case_of_a_method_that_is_built():
    cases = [case for case in golden_cases("distillation") if case[0]["kind"] not in NOT_HERE]
    assert len(cases) >= 26
    for params, given, expected in cases:
        kind = params.pop("kind")
        assert (params.pop("lo", 0.2), params.pop("hi", 0.2)) == (0.2, 0.2)
        found = outputs(kind, params, given)
        assert found.keys() == expected.keys(), kind
        for name in expected:
            assert_golden(found[name], expected[name])


def distributions(count, seed=0, tokens=5, size=9):
    return (2 * torch.randn(count, tokens, size, generator=torch.Generator().manual_seed(seed))).log_softmax(dim=2)


def test_opds_expected_gradient_is_that_of_the_reverse_kl():
    logits, q = distributions(2, tokens=1)
    p = logits.requires_grad_().log_softmax(dim=1)
    advantage = OPDCredit()(taught(torch.ones(9, 1), q.T, p.detach().T))
    expected = torch.autograd.grad(TeacherDivergence().signal.compare(None, p, q).sum(), logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(-(p.detach().exp() * advantage.T * p).sum(), logits), expected)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_top_k_with_a_tail_never_exceeds_the_whole_and_reaches_it(beta):
    p, q = distributions(2)
    values = [TeacherDivergence(beta, top_k=k).signal.compare(None, p, q) for k in (2, 5, 9, 50, None)]
    assert (torch.stack(values).diff(dim=0) > -1e-5).all()
    assert (values[0] < values[-1] - 1e-3).any()
    torch.testing.assert_close(values[2], values[-1], atol=1e-5, rtol=0)


def test_delta_opd_is_0_for_a_teacher_that_is_its_base_and_the_centred_gap_for_the_policy_as_base():
    (p, q), tokens, signal = distributions(2), torch.arange(5), DeltaOPD("unused").signal
    assert not signal.compare(tokens, p, q, q).any()
    centred = (q - p)[tokens, tokens] - (p.exp() * (q - p)).sum(dim=1)
    torch.testing.assert_close(signal.compare(tokens, p, q, p), centred)
    assert not signal.compare(tokens, p, q, 2 * q - p).any()  # its gain has the other sign


def test_pcsd_is_sdar_on_a_constant_gap_and_by_hand_on_a_falling_one():
    mask = torch.tensor([[1, 1, 1, 0]]).bool()
    constant = taught(mask, torch.full((1, 4), 0.3))
    torch.testing.assert_close(PCSDLoss()(constant.old_logp, constant), SDARLoss()(constant.old_logp, constant))
    # The first window has mean 0.1 / 1.8 by weight, variance 0.25 and slope -1. The mean size of the gap is 0.5.
    noisy = 0.2 / 0.45
    first = torch.tensor(5 * ((1 - noisy) * 0.5 + noisy * 0.1 / 1.8)).sigmoid() * (1 - 0.3 / 0.5)
    gate = PCSDLoss().gate(torch.tensor([[0.5, -0.5, 0]]), bare_rollouts([[True, True, False]]))
    torch.testing.assert_close(gate[0, :2], torch.stack([first, torch.tensor(-2.5).sigmoid()]))


def test_mopd_by_hand():
    logp = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    rollouts = taught([[1, 1]], torch.tensor([[-0.5, -0.5]]), advantage=torch.tensor([2.0]))
    rollouts.sampler_logp = torch.tensor([[-1 - math.log(2), -0.1]])  # the second token's ratio is below the band
    loss_of(Distill("unused", method=MOPD(), use_rewards=True), logp, rollouts).backward()
    torch.testing.assert_close(logp.grad, torch.tensor([[-2 * (0.5 + 2) / 2, 0]]))


def test_treg_by_hand():
    logp = torch.tensor([[-1.0], [-2.0]], requires_grad=True)
    signals = {
        "ref_logp": logp.detach(),
        "better_logp": torch.tensor([[math.log(3)], [0]]),
        "worse_logp": 0 * logp.detach(),
    }
    signals |= dict.fromkeys(["better_mask", "worse_mask"], torch.ones(2, 1))
    rollouts = bare_rollouts([[1], [1]], advantage=torch.tensor([1.0, -1]), signals=signals)
    loss = loss_of(TREG("unused", better_hint="+", worse_hint="-", beta=1, alpha=0.5), logp, rollouts)
    loss.backward()
    assert loss.item() == pytest.approx(math.log(2) + 0.5 * 0.5 * 0.25)
    torch.testing.assert_close(logp.grad, torch.tensor([[-0.5 - 0.5 * 0.5 * 0.25], [0.5]]))


def test_dpo_credit_sums_to_the_dpo_reward():
    rollouts = taught([[1, 1, 0]], torch.tensor([[-1.0, -2, -9]]))
    rollouts.signals["ref_logp"] = torch.tensor([[-3.0, -1, 0]])
    torch.testing.assert_close(DPOCredit(0.5)(rollouts), torch.tensor([[1, -0.5, 0]]))


def test_a_sampled_group_gives_one_pair_and_a_tie_none():
    advantage, group = torch.tensor([1.0, 0, -1, 1, -1, 0, 0]), torch.tensor([0, 1, 0, 0, 0, 1, 0])
    rollouts = bare_rollouts(torch.ones(7, 1), advantage=advantage, group=group)
    assert BestAndWorst()(rollouts)[:, 0].tolist() == [1, 0, -1, 0, 0, 0, 0]
    assert rollouts.loss_mask[:, 0].nonzero()[:, 0].tolist() == [0, 2]
