from types import SimpleNamespace

import pytest
import torch
from mmrl.callbacks import ClipCov, EntropyMinimisation, KLCov, TopEntropyMask
from mmrl.callbacks.entropy.covariance import covariance
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO
from mmrl.objectives import ClippedObjective, ConstantMean, SequenceMean, TokenMean
from mmrl.objectives.loss import Loss
from mmrl.training.hooks import CallbackTerm
from tests.callbacks.cases import assert_golden_loss, golden_rollouts, logged
from tests.helpers import assert_golden, bare_rollouts, fit, flat, golden_cases, make_module, relative_error, sample

pytestmark = pytest.mark.usefixtures("loaded_once")


def test_clip_cov_golden():
    for params, inputs, outputs in golden_cases("clip_cov"):
        update, logp = golden_rollouts(inputs), inputs["logp"]
        low, high, advantage = params["clip_low"], params["clip_high"], update.token_advantage
        ratio = (logp - update.old_logp).exp()
        clipped = -advantage * ratio.clamp(1 - low, 1 + high) > -advantage * ratio
        callback = ClipCov(params["fraction"], params["cov_low"], params["cov_high"])
        dropped = callback._choose(logp, update.loss_mask & ~clipped, update)
        assert_golden(covariance(logp, update), outputs["covariance"])
        assert torch.equal(dropped, outputs["dropped"].bool())
        # The hook, given the authors' log-probs. It also takes clipped tokens, which have no gradient.
        hooked = golden_rollouts(inputs, old="logp")
        callback.on_after_credit(None, None, hooked)
        update.token_advantage = advantage.where(clipped, hooked.token_advantage)
        assert torch.equal(update.token_advantage != advantage, dropped & (advantage != 0))
        assert_golden_loss(update, ClippedObjective(low, high), inputs, outputs)


def test_kl_cov_golden():
    for params, inputs, outputs in golden_cases("kl_cov"):
        callback = KLCov(params["fraction"], params["kl_coef"])
        update = golden_rollouts(inputs, old="logp")  # the authors choose by the current policy
        callback.on_after_credit(None, None, update)
        assert_golden(covariance(inputs["logp"], update), outputs["covariance"])
        assert torch.equal(update.signals["kl_cov"].bool(), outputs["selected"].bool())
        update.old_logp = inputs["old_logp"]
        term = CallbackTerm(callback, SimpleNamespace(trainer=None))
        assert_golden_loss(update, ClippedObjective(torch.inf, torch.inf), inputs, outputs, [term])


def test_clip_cov_draws_its_quota_among_the_candidates_by_seed_and_step():
    def dropped(step):
        # Centred, the log-probs are 2, 2, 2, 6 and their negatives, and so the covariances are 2, 2, 2, 6.
        logp = torch.tensor([[2.0, 2, 2, 6], [-2, -2, -2, -6]]) - 7
        update = bare_rollouts(torch.ones(2, 4), advantage=torch.tensor([1.0, -1]), old_logp=logp, step=step)
        ClipCov(fraction=0.3).on_after_credit(None, None, update)
        assert logged(update) == {"clip_cov/tokens": 2 / 8}
        assert update.loss_mask.all()
        return update.token_advantage == 0

    draws = torch.stack([dropped(step) for step in range(30)])
    assert draws.any(dim=0).tolist() == [[True, True, True, False]] * 2
    assert torch.equal(dropped(3), draws[3])


def test_the_mask_pools_the_completions_and_divides_by_the_tokens_that_it_keeps():
    entropy = torch.tensor([[3.0, 1, 2], [0.5, 0.1, 9], [4, 2, 0.2]])
    update = bare_rollouts(
        [[1, 1, 1], [1, 1, 0], [1, 1, 1]], advantage=torch.tensor([3.0, -1, 0]), signals={"entropy": entropy}
    )
    TopEntropyMask(0.3).on_after_credit(None, None, update)
    assert update.loss_mask.int().tolist() == [[1, 0, 1], [0, 0, 0], [1, 0, 0]]
    assert logged(update) == {"top_entropy_mask/tokens": 3 / 8}
    logp = torch.zeros(3, 3, requires_grad=True)
    Loss(ClippedObjective(), TokenMean(), [])(logp, update, TokenMean()(update))["loss"].backward()
    assert logp.grad.tolist() == [[-1, 0, -1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("callback", [ClipCov(), KLCov(), TopEntropyMask()])
def test_an_update_with_no_token_in_the_loss_is_left_alone(callback):
    update = bare_rollouts([[1, 1]], loss_mask=torch.zeros(1, 2).bool(), signals={"entropy": torch.ones(1, 2)})
    callback.on_after_credit(None, None, update)
    assert list(logged(update).values()) == [0]
    assert update.token_advantage.tolist() == [[0, 0]]


def test_minimisation_needs_no_labels(tiny):
    data = ImageDataModule([sample("Why?", answer=None)], batch_size=1, num_workers=0)
    seen = fit(make_module(GRPO, tiny(), rewards=None), data=data, callbacks=[EntropyMinimisation()])
    assert seen.gradients[0].norm() > 0


def test_micro_batches_do_not_change_what_is_chosen(tiny):
    def run(tokens):
        module = make_module(GRPO, tiny(), passes=2, micro_batch_tokens=tokens)
        return fit(module, 2, callbacks=[TopEntropyMask(0.5), ClipCov(0.1, 0, 9), KLCov(0.2)])

    whole, cut = run(4096), run(1)
    assert relative_error(flat(cut.gradients), flat(whole.gradients)) < 1e-3
    for name in ("top_entropy_mask/tokens", "clip_cov/tokens", "kl_cov/tokens", "kl_cov/loss"):
        assert cut.metrics[0][f"train/{name}"] == pytest.approx(whole.metrics[0][f"train/{name}"], rel=1e-3)
        assert whole.metrics[0][f"train/{name}"] > 0


@pytest.mark.parametrize("aggregation", [TokenMean(), SequenceMean(), ConstantMean(20)])
def test_minimisation_descends_the_mean_of_the_completions_summed_entropies(tiny, aggregation):
    module = make_module(GRPO, tiny(), aggregation=aggregation)
    seen = fit(module, callbacks=[EntropyMinimisation()])
    rollouts = seen.rollouts[0]
    before = rollouts.signals["entropy"].sum(dim=1).mean().item()
    assert seen.metrics[0]["train/loss"] == pytest.approx(before, rel=1e-4)
    assert rollouts.advantage.any()
    assert not rollouts.token_advantage.any()
    assert module.policy.measure(rollouts, ["entropy"]).signals["entropy"].sum(dim=1).mean() < before
