import pytest
import torch

from mmrl.policy.vocabulary import entropy
from mmrl.records.rollouts import Sampling
from mmrl.samplers import EMInfSampler, NativeSampler
from tests.helpers import make_policy, mixed_samples, prepare


def test_adams_first_step_moves_each_logit_by_the_rate():
    # A logit rises if its surprisal is below the entropy, which is 0.90 nats here. The last token is banned.
    logits = torch.tensor([[0.6, 0.3, 0.1, 0]]).log().clamp(min=-1e9)
    moved = EMInfSampler(steps=1)._sharpen(logits) - logits
    assert moved[0].tolist() == pytest.approx([0.1, -0.1, -0.1, 0], abs=1e-5)


def test_each_row_stops_once_its_entropy_is_under_the_threshold():
    # Entropies of 0.20, 0.33 and 0.67 nats. One step takes the second to 0.29.
    logits = torch.tensor([[0.95, 0.05], [0.9, 0.1], [0.6, 0.4]]).log()
    sharpened = EMInfSampler()._sharpen(logits)
    assert (sharpened - logits)[:, 0].tolist() == pytest.approx([0, 0.1, 0.3], abs=0.01)
    assert sharpened[0].equal(logits[0])
    held_back = EMInfSampler(kl_coef=50)._sharpen(logits)
    assert entropy(held_back.log_softmax(dim=1))[2] > entropy(sharpened.log_softmax(dim=1))[2] + 0.01


def test_it_samples_likelier_tokens_and_applies_the_temperature_afterwards(tiny):
    policy = make_policy(tiny())
    prompts, sampling = prepare(policy, mixed_samples()[:2]), Sampling(16, 0.5, 4)
    plain, idle, sharp = (
        sampler(policy, prompts, sampling)
        for sampler in (NativeSampler(), EMInfSampler(threshold=99), EMInfSampler(learning_rate=0.5))
    )
    assert idle.texts == plain.texts
    assert sharp.sampler_logp.mean() > plain.sampler_logp.mean() + 0.3
    assert not torch.isin(sharp.completion_ids, policy.vocabulary.banned_ids).any()


def test_it_is_for_evaluation_at_a_temperature(project, mmrl):
    line = ["--config", "run.yaml", "--model.sampler", "EMInfSampler"]
    assert "cannot be trained on" in mmrl("fit", *line)[1]
    assert "Set --model.val_temperature 0.1" in mmrl("validate", *line)[1]
    status, printed = mmrl("validate", *line, "--model.val_temperature", "0.1")
    assert status == 0
    assert "val/reward" in printed
