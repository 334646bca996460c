from itertools import combinations

import pytest
import torch
from mmrl.datamodules import ImageDataModule

from mmrl import GRPO, PEPO
from mmrl.training.scores import pass_at_k
from mmrl.utils.errors import ConfigError
from tests.helpers import fit, flat, make_module, make_trainer, mixed_samples


@pytest.mark.parametrize("right", range(6))
@pytest.mark.parametrize("k", range(1, 6))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_correct_completion(right, k):
    subsets = list(combinations([True] * right + [False] * (5 - right), k))
    assert pass_at_k(5, right, k) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("batch_size", [1, 3])
def test_validation_counts_each_record_once_whatever_the_batch_size(tiny, batch_size):
    right = {each.question: count for each, count in zip(mixed_samples(), [0, 1, 2, 3], strict=True)}

    def planted(prompts):
        questions = [part["text"] for chat in prompts for part in chat[0]["content"] if "text" in part]
        return [float(row % 3 < right[question]) for row, question in enumerate(questions)]

    module = make_module(GRPO, tiny(), rewards=[planted], val_samples=3, val_temperature=1.0)
    data = ImageDataModule(val=mixed_samples(), batch_size=batch_size, num_workers=0)
    (found,) = make_trainer().validate(module, data, verbose=False)
    expected = {
        "val/reward": 0.5,
        "val/reward/planted": 0.5,
        "val/pass@1": 0.5,
        "val/pass@2": 2 / 3,
        "val/pass@3": 0.75,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_training_works_after_validating(tiny):
    module = make_module(GRPO, tiny())
    make_trainer().validate(module, ImageDataModule(val=mixed_samples(), num_workers=0), verbose=False)
    assert torch.equal(fit(module).gradients[0], fit(make_module(GRPO, tiny())).gradients[0])


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    module, path = make_module(PEPO, tiny()), tmp_path_factory.mktemp("run") / "a.ckpt"
    fit(module)
    module.trainer.save_checkpoint(path)
    return module, path


def test_a_checkpoint_holds_the_policy_alone_and_loads_by_itself(checkpoint):
    module, path = checkpoint
    assert all(name.startswith("policy.model.") for name in torch.load(path, weights_only=True)["state_dict"])
    assert torch.equal(flat(PEPO.load_from_checkpoint(path).parameters()), flat(module.parameters()))


def test_a_checkpoint_of_another_model_or_a_later_format_is_rejected(checkpoint, tiny, tmp_path):
    _, path = checkpoint
    with pytest.raises(ConfigError, match="weights do not fit"):
        fit(make_module(PEPO, tiny("smolvlm")), ckpt_path=path)
    torch.save({**torch.load(path), "mmrl": {"format_version": 99}}, tmp_path / "later.ckpt")
    with pytest.raises(ConfigError, match="format version 99"):
        PEPO.load_from_checkpoint(tmp_path / "later.ckpt")
