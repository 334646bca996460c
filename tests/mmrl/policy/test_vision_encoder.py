import pytest
import torch

from tests.helpers import make_policy, picture, prepare, random_answers, sample


def counted(policy, monkeypatch):
    """A list that grows by one for each unit that the vision encoder encodes."""
    units, encode = [], policy.adapter.encode
    monkeypatch.setattr(policy.adapter, "encode", lambda model, batch: units.extend(batch) or encode(model, batch))
    return units


def three_prompts_of_two_images(policy):
    samples = [sample("a", [picture(0)]), sample("b", [picture(1)]), sample("c", [picture(0)])]
    return random_answers(prepare(policy, samples), [[2, 3]] * 3)


def test_a_frozen_vision_encoder_runs_once_per_distinct_image_across_passes_and_epochs(tiny, monkeypatch):
    policy = make_policy(tiny())
    units, rollouts = counted(policy, monkeypatch), three_prompts_of_two_images(policy)
    first = policy.measure(rollouts).logp
    policy.score(rollouts)
    policy.forget_features()
    assert torch.equal(policy.measure(rollouts).logp, first)
    assert len(units) == 2


@pytest.mark.parametrize(("room_for", "encoded_again"), [(0, 2), (1, 1), (2, 0)])
def test_the_store_keeps_to_its_budget(tiny, monkeypatch, room_for, encoded_again):
    one_image = 4 * 48 * 4  # tokens, width, bytes
    policy = make_policy(tiny(), feature_cache_gb=(room_for + 0.5) * one_image / 2**30)
    units, rollouts = counted(policy, monkeypatch), three_prompts_of_two_images(policy)
    policy.measure(rollouts)
    policy.score(rollouts)
    assert len(units) == 2
    policy.forget_features()
    policy.measure(rollouts)
    assert len(units) == 2 + encoded_again
    assert policy.vision_encoder.stored_bytes == room_for * one_image


def test_a_trained_vision_encoder_runs_again_for_the_gradient_and_in_the_next_step(tiny, monkeypatch):
    policy = make_policy(tiny(), freeze_vision=False)
    units, rollouts = counted(policy, monkeypatch), three_prompts_of_two_images(policy)
    policy.measure(rollouts)
    policy.measure(rollouts)
    assert len(units) == 2
    policy.score(rollouts)
    assert len(units) == 4
    policy.forget_features()
    policy.measure(rollouts)
    assert len(units) == 6
