import pytest
import torch
from mmrl.callbacks import LastCheckpoint
from mmrl.datamodules import ImageDataModule

from mmrl import DAPO
from mmrl.rewards import Reward
from tests.helpers import fit, flat, make_module, sample

pytestmark = pytest.mark.usefixtures("loaded_once")


class Varies(Reward):
    """Groups tie unless their record's number is a multiple of three."""

    def score(self, completion):
        return 1.0 if int(completion.sample.id) % 3 else sum(completion.ids) / 1e4


class Length(Reward):
    judges_answer = False

    def score(self, completion):
        return completion.ids[0] / 1e3


def data(numbers=range(12)):
    return ImageDataModule([sample(str(number)) for number in numbers], batch_size=2, shuffle=False, num_workers=0)


def test_batches_are_sampled_until_the_update_is_full_of_groups_whose_accuracy_varies(tiny):
    recorder = fit(make_module(DAPO, tiny(), rewards=[Varies(), Length()]), steps=2, data=data())
    found = [each and [prompt.sample.id for prompt in each.prompts] for each in recorder.rollouts]
    assert found == [None, ["0", "3"], None, None, ["6", "9"]]
    last = recorder.metrics[-1]
    assert (last["train/sampling_rounds"], last["train/groups_short"]) == (3, 0)
    assert last["train/tied_groups"] == 0  # of the whole reward, which Length keeps apart


def test_a_surplus_is_dropped_and_a_shortfall_is_reported(tiny):
    surplus = fit(make_module(DAPO, tiny(), rewards=[Varies()]), data=data([0, 1, 3, 6]))
    assert [prompt.sample.id for prompt in surplus.rollouts[-1].prompts] == ["0", "3"]
    short = fit(make_module(DAPO, tiny(), rewards=[Varies()], max_sampling_rounds=2), data=data([0, 1, 2, 4]))
    assert (len(short.rollouts[-1].prompts), short.metrics[-1]["train/groups_short"]) == (1, 1)


def test_data_on_which_every_group_ties_still_ends_and_learns_nothing(tiny):
    module = make_module(DAPO, tiny(), rewards=[Varies(), Length()], max_sampling_rounds=3)
    recorder = fit(module, steps=2, data=data([1, 2]))
    assert len(recorder.rollouts) == 6
    assert [gradient.any() for gradient in recorder.gradients] == [False, False]


def test_a_checkpoint_waits_until_no_groups_are_held(tiny, tmp_path):
    def run(steps, **options):
        module = make_module(DAPO, tiny(), rewards=[Varies()])
        fit(module, steps, data(), **options)
        return flat(module.parameters())

    class Stops(LastCheckpoint):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.due |= batch_idx == 2  # in the middle of the second rollout
            super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)
            if trainer.global_step == 2:
                raise RuntimeError("stopped")

    with pytest.raises(RuntimeError, match="stopped"):
        run(4, callbacks=[Stops()], enable_checkpointing=True, default_root_dir=tmp_path)
    assert torch.equal(run(4, ckpt_path=tmp_path / "checkpoints/last.ckpt"), run(4))
