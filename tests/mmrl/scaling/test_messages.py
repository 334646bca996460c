"""What goes from rank to rank."""

import io
import pickle
from dataclasses import replace

import pytest
import torch

from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.scaling.messages import decode, encode
from mmrl.scaling.unpadded import Unpadded
from tests.helpers import bare_prompt, random_answers
from tests.mmrl.scaling.test_balance import like_geometry3k

CPU = torch.device("cpu")


def test_tensors_of_any_type_and_layout_arrive_apart():
    grid = torch.arange(12.0).view(3, 4)
    sent = [
        grid,
        grid,
        grid.T,
        grid[:1, 1],
        grid[0, 0],
        grid[:0],
        grid.bfloat16(),
        grid > 3,
        grid.long().expand(2, 3, 4),
    ]
    found, text = decode(encode((sent, "é")))
    torch.testing.assert_close(found, sent, atol=0, rtol=0)
    assert text == "é"
    found[0] += 1
    assert found[1].equal(grid)
    torch.save(found, io.BytesIO())  # it refuses tensors of two types in one storage, and random states are saved


def measured(rollouts):
    """As a rank has them once they are scored, with a KL reference."""
    mask = rollouts.completion_mask
    logp, entropy, reference = torch.randn(3, *mask.shape) * mask
    rollouts.sampler_logp, rollouts.old_logp = logp.clone(), logp.clone()
    rollouts.signals = {"logp": logp.clone(), "entropy": entropy.clone(), "ref_logp": reference.clone()}
    rollouts.rewards = {"some": torch.randn(len(mask)).log()}
    rollouts.set_advantage(torch.randn(len(mask)))
    return rollouts


@pytest.mark.parametrize("lengths", [[[3, 1], [5, 2]], []])
def test_rollouts_arrive_as_they_were(lengths):
    sampling = Sampling(2, seed=7)
    sent = Rollouts.empty(sampling, CPU)
    if lengths:
        sent = measured(random_answers([bare_prompt(has_order=True)] * 2, lengths, sampling=sampling, step=3))
        sent.texts, sent.loss_mask[0, 0] = list("abcd"), False
        sent.signals["bins"] = torch.randn(4, 5, 2, 3) * sent.completion_mask[:, :, None, None]
    part = decode(encode(Unpadded(sent)))
    found = part.padded(part.prompts, CPU)
    for name in vars(sent).keys() - {"prompts", "_tally"}:
        if isinstance(getattr(sent, name), torch.Tensor | dict):
            torch.testing.assert_close(getattr(found, name), getattr(sent, name), atol=0, rtol=0, equal_nan=True)
        else:
            assert getattr(found, name) == getattr(sent, name)
    assert [(each.seed, each.media[0].pixels.numel()) for each in found.prompts] == [(p.seed, 0) for p in sent.prompts]


def test_a_rank_of_geometry3k_sends_a_quarter_of_its_padded_rollouts_at_most():
    groups = like_geometry3k(0, 1, 64, 5)
    prompts = []
    for group in groups:
        ids = torch.randint(1000, (group.shared,))
        prompts.append(replace(bare_prompt(), ids=ids, vision_mask=ids > 200, positions=ids.repeat(3, 1)))
    rollouts = measured(random_answers(prompts, [list(group.completions.values()) for group in groups]))
    rollouts.texts = [f"{row:>{3 * length}}" for row, length in enumerate(rollouts.lengths.tolist())]
    size = len(encode(Unpadded(rollouts)))
    assert size < 30 * rollouts.lengths.sum()
    assert size < len(pickle.dumps(rollouts)) / 4
