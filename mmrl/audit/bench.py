"""A module outside a run: it samples, branches and judges, on one device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from lightning.pytorch import Trainer
from torch import Tensor

from mmrl.advantages import GroupAdvantage
from mmrl.audit.rules import claim, signals_of
from mmrl.credit import TokenCredit
from mmrl.datamodules import ImageDataModule
from mmrl.modules import GRPO
from mmrl.policy.policy import ENTROPY, LOGP, PolicyOptions
from mmrl.policy.stored_weights import sample_of
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.samplers.branches import Branch
from mmrl.samplers.rows import rollouts_of
from mmrl.samplers.turns import Turn
from mmrl.signals import Models
from mmrl.signals.teacher import TeacherLogp
from mmrl.training.precision import float32_by_default
from mmrl.utils.errors import require
from mmrl.utils.seeds import derive_seed


def attach(module: GRPO, data: ImageDataModule, trainer: Trainer | None) -> None:
    """Check the three, and read the records. No weights are loaded yet."""
    require(
        isinstance(module, GRPO), f"An audit samples groups, and {type(module).__name__} does not. Set --model GRPO."
    )
    require(
        isinstance(data, ImageDataModule),
        "An audit takes its records from mmrl's own DataModules. Set --data ImageDataModule or VideoDataModule.",
    )
    require(data.sources["train"] is not None, "An audit takes training records, and there are none. Set --data.train.")
    require(not module.environments, "An audit cannot branch episodes. Take the tools or the environment out.")
    require(module.sampling.group_size > 1, "Credit rules compare completions. Set --model.group_size to 2 or more.")
    require(
        bool(module.rewards.judges),
        "An audit must know which completions are right, and no reward judges that. Add one to --model.rewards, such "
        "as ExactAnswer, or name one in --model.pass_reward.",
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = trainer or Trainer(devices=1, **quiet)  # type: ignore[arg-type]
    require(trainer.world_size == 1, "An audit runs on one device. Give it a Trainer with devices=1.")
    module.trainer, trainer.datamodule = trainer, data  # type: ignore[attr-defined]
    data.setup("fit")


class Bench:
    """Use it within ``serving``.

    Attributes:
        sampled: The tokens that ``group`` and ``branch`` have sampled.
        on_sampled: Called after each batch of branches, of which a long completion has many.
    """

    def __init__(self, module: GRPO, rules: Mapping[str, TokenCredit], seed: int) -> None:
        self.module = module
        self.rules = rules
        self.sampling = replace(module.sampling, seed=derive_seed(seed, "audit"))
        self.signals = [signal for rule in rules.values() for signal in signals_of(rule)]
        self.taught = any(isinstance(signal, TeacherLogp) for signal in self.signals)
        self.preparer = module.teachers.preparer(module.preparer) if self.taught else module.preparer
        self.sampled = 0
        self.on_sampled: Callable[[], object] = lambda: None

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Load the weights, and enter the trainer's precision."""
        module, strategy = self.module, self.module.trainer.strategy
        try:
            module.setup("predict")
            module.configure_model()
            module.to(strategy.root_device)
            if self.taught:
                self._load_teachers()
            with (
                torch.no_grad(),
                strategy.precision_plugin.forward_context(),
                float32_by_default(),
                module.sampler.serving(module.policy, module.ranks),
            ):
                yield
        finally:
            module.teardown("predict")

    def _load_teachers(self) -> None:
        module, teachers = self.module, self.module.teachers
        teachers.set_up(self.signals, self.sampling)
        dtype = module.policy.model.dtype
        teachers.load(lambda origin, adapter: module._load(origin, adapter, PolicyOptions(), dtype, frozen=True))
        teachers.start(module.policy, {})

    def settings(self) -> dict[str, Any]:
        """All of the module that changes what is sampled, or how it is judged."""
        module, sampler = self.module, self.module.sampler
        return {
            "weights": f"{derive_seed(sample_of(module.policy.model).cpu().numpy().tobytes()):x}",
            "precision": module.trainer.precision,
            **{name: getattr(self.sampling, name) for name in ("group_size", "temperature")},
            **{name: getattr(self.sampling, name) for name in ("max_new_tokens", "min_new_tokens")},
            "sampler": type(sampler).__name__,
            **{name: getattr(sampler, name, None) for name in ("top_k", "top_p")},
            **{name: module.hparams.get(name) for name in ("rewards", "pass_reward")},
        }

    def group(self, prompt: Prompt) -> list[list[int]]:
        """The ids of a group of completions."""
        found = self.module.generate([prompt], self.sampling)
        self.sampled += int(found.lengths.sum())
        return [ids[:length] for ids, length in zip(found.completion_ids.tolist(), found.lengths.tolist(), strict=True)]

    def branch(self, branches: Sequence[Branch]) -> Rollouts:
        found = self.module.sampler.branch(self.module.policy, branches, self.sampling)
        self.sampled += int(found.sampled.sum())
        self.on_sampled()
        return found

    def judge(self, rollouts: Rollouts) -> Float[Tensor, "batch"]:
        """Run the rewards. The verdict then stands for their sum, so that a rule is asked what the truth answers."""
        self.module.rewards(rollouts, self.module.policy.adapter.tokenizer)
        rollouts.reward = self.module.rewards.verdict(rollouts)
        return rollouts.reward

    def judged(self, prompt: Prompt, ids: list[list[int]]) -> Rollouts:
        """A group from its ids, which a resumed audit has too."""
        rollouts = rollouts_of(
            self.module.policy, [prompt], self.sampling, [Turn(row, [0.0] * len(row)) for row in ids]
        )
        self.judge(rollouts)
        return rollouts

    def claims(self, group: Rollouts, accuracy: list[float]) -> dict[str, Float[Tensor, "batch token"]]:
        """Each rule's credit. The model is its own reference, as at the start of a run."""
        module, policy = self.module, self.module.policy
        group.reward = group.accuracy = group.reward.new_tensor(accuracy)
        group.correct = group.accuracy >= 1
        group.set_advantage(GroupAdvantage()(group.reward, group.group))
        group.signals |= policy.measure(group, [LOGP, ENTROPY]).signals
        group.old_logp = group.sampler_logp = group.signals[LOGP]
        if self.taught:
            module.teachers.score(group, policy, module.ranks, lambda _: nullcontext(policy))

        def continued(branches: Sequence[Branch]) -> Rollouts:
            found = module.sampler.branch(policy, branches, self.sampling)
            if len(found):
                self.judge(found)
            return found

        models = Models(policy, module.ranks, module.teachers)
        return {name: claim(rule, group, models, continued) for name, rule in self.rules.items()}

    def forget(self) -> None:
        """Drop a record's vision features."""
        for model in (self.module.policy, *self.module.teachers.models.values()):
            model.forget_features()
