import warnings
from types import SimpleNamespace

import pytest
import torch
from mmrl.callbacks import CollapseGuard, EntropyMinimisation, LastCheckpoint, RolloutMonitor

from mmrl import GRPO
from mmrl.credit import EMRLCredit
from mmrl.rewards import Reward
from tests.helpers import Checksum, Recorder, bare_rollouts, fit, make_module

pytestmark = pytest.mark.usefixtures("loaded_once")


class Constant(Reward):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def score(self, completion):
        return self.value


def warned(work, about):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught if about in str(each.message)]


def watch(guard, entropies):
    """The steps, from 0, at which it warns."""
    module, trainer = SimpleNamespace(log=lambda *_, **__: None), SimpleNamespace(callbacks=[], global_step=0)

    def show(entropy):
        rollouts = bare_rollouts([[1]], signals={"entropy": torch.tensor([[float(entropy)]])})
        return warned(lambda: guard.on_train_batch_end(trainer, module, {"rollouts": rollouts}), "collapsed")

    return [step for step, entropy in enumerate(entropies) if show(entropy)]


@pytest.mark.parametrize(
    ("options", "entropies", "steps"),
    [
        ({}, [4, 1, 1, 0.9, 0.9, 0.9], [4]),
        ({"floor_share": 0.5}, [4, 1, 3, 1, 3], []),
        ({"floor": 2}, [1, 1, 1, 3, 1, 1], [1, 5]),
        ({}, [torch.nan, 4, 0.5, torch.nan, 0.5], [4]),
    ],
)
def test_the_guard_warns_once_for_each_collapse(options, entropies, steps):
    assert watch(CollapseGuard(patience=2, **options), entropies) == steps


def test_the_guard_resumes_its_count_and_its_floor():
    first, second = CollapseGuard(patience=2), CollapseGuard(patience=2)
    watch(first, [4, 0.5])
    second.load_state_dict(first.state_dict())
    assert watch(second, [0.5]) == [0]


@pytest.mark.parametrize("saver", [[], [LastCheckpoint()]])
def test_the_guard_saves_and_stops_and_the_run_can_go_on(tiny, tmp_path, saver):
    def run(**options):
        guards = [CollapseGuard(99, patience=1), CollapseGuard(99, patience=2, action="stop")]
        options |= {"default_root_dir": tmp_path, "enable_checkpointing": bool(saver)}
        with pytest.warns(UserWarning, match="collapsed.*saved in .*last.ckpt"):
            fit(make_module(GRPO, tiny()), 9, callbacks=[*guards, seen := Recorder(), *saver], **options)
        return [(row["step"], row["train/collapse_stop/rollouts_below"]) for row in seen.metrics]

    assert run() == [(1, 1), (2, 2)]
    assert run(ckpt_path=tmp_path / "checkpoints/last.ckpt") == [(3, 1), (4, 2)]


@pytest.mark.parametrize(
    ("options", "callbacks", "remedy"),
    [
        ({"rewards": [Constant(0)]}, [], "easier records"),
        ({"rewards": [Constant(1)]}, [], "harder records"),
        ({"rewards": [Constant(0)], "dynamic_sampling": True, "max_sampling_rounds": 2}, [], "easier records"),
        ({"rewards": [Checksum()]}, [], None),
        ({"rewards": [Constant(0)], "credit": EMRLCredit()}, [], None),
        ({"rewards": [Constant(0)]}, [EntropyMinimisation()], None),
    ],
)
def test_ties_bring_one_warning_if_they_waste_the_completions(tiny, options, callbacks, remedy):
    module = make_module(GRPO, tiny(), max_new_tokens=2, **options)
    found = warned(lambda: fit(module, 2, callbacks=[RolloutMonitor(window=1), *callbacks]), "100% of groups")
    assert [remedy in message for message in found] == [True] * bool(remedy)


@pytest.mark.parametrize(("shortest", "count"), [(1, 1), (2, 0)])
def test_a_short_run_is_judged_for_truncated_completions_unless_their_length_is_fixed(tiny, shortest, count):
    module = make_module(GRPO, tiny(), min_new_tokens=shortest, max_new_tokens=2)
    assert len(warned(lambda: fit(module, callbacks=[RolloutMonitor()]), "Raise --model.max_new_tokens")) == count


def test_the_command_has_the_monitor_on_and_a_resumed_run_does_not_repeat_it(project, mmrl):
    words = ["fit", "--config", "run.yaml", "--data.val", "null"]
    assert len(warned(lambda: mmrl(*words), "are truncated at 4 tokens")) == 1
    words += ["--trainer.max_steps", 3, "--ckpt_path", "runs/version_0/checkpoints/last.ckpt"]
    assert warned(lambda: mmrl(*words), "are truncated") == []
    assert list(project.glob("runs/*/checkpoints/last.ckpt")) != [project / "runs/version_0/checkpoints/last.ckpt"]
