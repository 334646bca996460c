"""Sampling a batch ahead, through a stand-in for the server."""

import itertools
from threading import Event

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from mmrl.datamodules import ImageDataModule
from torch.utils.data import DataLoader

from mmrl import GRPO, MMRLError
from mmrl.credit import MonteCarloCredit
from mmrl.objectives import WAPO, ClippedObjective, TruncatedCorrection
from mmrl.samplers import VLLMServerSampler
from mmrl.sources import Replay, SampleAhead
from mmrl.utils.errors import ConfigError
from tests.helpers import bare_rollouts, fit, flat, make_module, sample
from tests.mmrl.samplers.vllm.stand_in_server import as_if_installed, at_random, serve

pytestmark = pytest.mark.usefixtures("loaded_once")

RECORDS = [sample(f"Question {number}?") for number in range(8)]


@pytest.fixture
def train(tiny):
    def run(source, steps, generate=at_random, sampling=None, fitting=None, data=None, **options):
        data = data or ImageDataModule(RECORDS, RECORDS[:1], batch_size=2, shuffle=False, num_workers=0)
        with as_if_installed(), serve(tiny("llama"), generate) as url:
            sampler = VLLMServerSampler(url, **sampling or {})
            module = make_module(GRPO, tiny("llama"), source=source, sampler=sampler, **options)
            return fit(module, steps, data, **{"num_sanity_val_steps": 0, "limit_val_batches": 0, **(fitting or {})})

    return run


def lags(seen, updates=1):
    """By the versions that the server stamped on the log-probs, which must be those of the rows."""
    stamped = [((-5 - each.sampler_logp[:, 0]) * 8).long() for each in seen.rollouts]
    assert all(torch.equal(own, each.version) for own, each in zip(stamped, seen.rollouts, strict=True))
    found = [number - float(own.unique()) / updates for number, own in enumerate(stamped)]
    assert found == [each["train/staleness"] for each in seen.metrics]
    return found


@pytest.mark.parametrize("passes", [1, 2])
def test_each_batch_but_an_epochs_first_is_a_rollout_old_and_is_the_synchronous_runs(train, passes):
    ahead, plain = (train(source, 6 * passes, passes=passes) for source in (SampleAhead(), None))
    assert lags(ahead, passes) == [0, 1, 1, 1, 0, 1]
    for found, expected in zip(ahead.rollouts, plain.rollouts, strict=True):  # this server's ids ignore the weights
        assert torch.equal(found.completion_ids, expected.completion_ids)
    assert "train/corrected_share" in ahead.metrics[0].keys() - plain.metrics[0].keys()


def test_the_server_samples_while_the_trainer_learns_and_validation_waits_for_it(train):
    learning, asked = Event(), []

    class Learning(Callback):
        def on_before_optimizer_step(self, *_):
            learning.set()

    def generate(ids, settings, version):
        asked.append((version, settings.get("temperature")))
        assert len(asked) <= 3 or learning.wait(30)  # the start-up check and the first batch, and then the second
        return at_random(ids, settings, version)

    fitting = {"callbacks": [Learning()], "limit_val_batches": 1, "val_check_interval": 1}
    assert lags(train(SampleAhead(), 2, generate, fitting=fitting)) == [0, 1]
    assert asked[1:] == [*[(0, 1)] * 4, (1, 0), *[(1, 1)] * 2, (2, 0)]


@pytest.mark.parametrize(("step", "limit", "lag"), [(5, 4, 1), (3, 3, 0)])
def test_a_run_resumes_exactly_with_a_batch_in_flight_and_a_memory_around_it(train, tmp_path, step, limit, lag):
    def run(done, **fitting):
        def generate(ids, settings, version):  # a resumed policy counts its versions from 1
            return at_random([*ids, done + version], settings, done + version)

        data = ImageDataModule(RECORDS, batch_size=2, num_workers=0)
        return train(Replay(SampleAhead()), 7, generate, data=data, fitting={"limit_train_batches": limit, **fitting})

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    whole, resumed = (
        run(0, callbacks=[saving], enable_checkpointing=True),
        run(step - 1, ckpt_path=tmp_path / f"{step=}.ckpt"),
    )
    assert resumed.metrics[0]["train/staleness"] == whole.metrics[step]["train/staleness"] <= lag
    assert step - lag in resumed.rollouts[0].version
    assert any(any(each.kinds) for each in resumed.rollouts)
    assert torch.equal(flat(resumed.gradients), flat(whole.gradients[step:]))


def test_a_reflection_that_the_server_has_no_room_for_is_left_out(train):
    source = Replay(SampleAhead(), reflect_below=1, reflection="{attempt}" + "x" * 500)
    data = ImageDataModule(RECORDS[:2], batch_size=2, num_workers=0)
    assert train(source, 2, data=data, max_prompt_tokens=999).metrics[1]["train/reflection_too_long"] == 2


class Counter:
    """In TRL's form, so its instances are used again."""

    def reset(self, **columns):
        self.resets = getattr(self, "resets", 0) + 1
        self.asked = columns["prompt"]

    def look(self) -> str:
        """Looks."""
        return "Nothing."


def test_episodes_are_played_ahead_and_rewards_read_their_own_environments(train):
    read = []

    def same(prompts, environments, **_):
        read.extend((prompt == each.asked, each.resets) for prompt, each in zip(prompts, environments, strict=True))
        return [float(number % 2) for number in range(len(prompts))]

    fitting = {"limit_val_batches": 1, "val_check_interval": 1}
    seen = train(SampleAhead(), 3, fitting=fitting, environment_factory=Counter, rewards=[same])
    assert lags(seen) == [0, 1, 1]
    assert all(own for own, _ in read)
    assert max(resets for _, resets in read) > 1


def test_a_failure_in_the_background_stops_the_step_that_wants_that_batch(train, tmp_path):
    count = itertools.count()

    def generate(*request):
        return at_random(*request)[: 3 if next(count) < 3 else 1]

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)
    with pytest.raises(MMRLError, match="vLLM finished 1 of 3"):
        train(SampleAhead(), 3, generate, fitting={"callbacks": [saving], "enable_checkpointing": True})
    assert [each.name for each in tmp_path.iterdir()] == ["step=1.ckpt"]


def test_uncapped_sequence_weights_give_the_on_policy_gradient():
    """Two tokens of a vocabulary of three: all nine completions, each as often as the old weights would sample it."""
    stream = torch.Generator().manual_seed(0)
    now, old = (torch.randn(4, 3, generator=stream).requires_grad_() for _ in range(2))
    first, second = torch.cartesian_prod(*[torch.arange(3)] * 2).T
    logp, drawn = (torch.stack([x.log_softmax(1)[3, first], x.log_softmax(1)[first, second]], 1) for x in (now, old))
    advantage = torch.randn(9, generator=stream)
    rollouts = bare_rollouts(torch.ones(9, 2), old_logp=logp.detach(), sampler_logp=drawn.detach(), advantage=advantage)
    loss = ClippedObjective()(logp, rollouts) * TruncatedCorrection(1e9, "sequence")(rollouts)
    found = torch.autograd.grad(drawn.detach().sum(1).exp() @ loss.sum(1), now, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(-logp.sum(1).exp() @ advantage, now))


def test_an_objective_that_is_anchored_on_the_sampler_gets_no_correction(tiny):
    assert make_module(GRPO, tiny(), source=SampleAhead(), objective=WAPO()).loss.correction is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling": {"top_p": 0.9}}, "must know each token's true probability"),
        ({"credit": MonteCarloCredit()}, "MonteCarloCredit samples within the step"),
        ({"data": DataLoader(RECORDS, 2, collate_fn=list)}, "must see the next batch early"),
    ],
)
def test_what_cannot_work_is_rejected(train, options, message):
    with pytest.raises(ConfigError, match=message):
        train(SampleAhead(), 1, **options)
