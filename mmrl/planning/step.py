"""Fits a module for one step on the simulated GPU, through Lightning and the module's own loop."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from mmrl.modules.training import TrainingModule
from mmrl.planning.collectives import fake_process_group
from mmrl.planning.episodes import DummyEpisodes
from mmrl.planning.gpu import Device, simulated
from mmrl.planning.ledger import Cost, Ledger
from mmrl.planning.recurrent import SCAN, RepeatedScan
from mmrl.planning.repeats import Repeats
from mmrl.planning.sampling import stand_in
from mmrl.planning.teachers import dummy_teaching
from mmrl.planning.workload import Workload
from mmrl.records.prompt import PromptBatch
from mmrl.rewards.score import Score
from mmrl.scaling.ranks import Ranks
from mmrl.scaling.strategy import FSDP
from mmrl.teachers.passes import Scorer
from mmrl.training import gradient

_PHASES = ("at_rest", "sample", "teacher", "reference", "signals", "old_policy", "update", "optimizer", "validate")


def simulate_step(
    trainer: Trainer, module: TrainingModule, batches: list[PromptBatch], workload: Workload, device: Device
) -> dict[str, Cost]:
    """The cost of each phase on one GPU, once the optimiser has its state.

    Args:
        trainer: Has the run's strategy and ranks, on the CPU.
        module: Has loaded no weights. It cannot be used afterwards.
        batches: One for training, and one for validation if the run has that.
        workload: Makes up the completions.
        device: What each rank runs on.
    """
    count = trainer.num_nodes * trainer.num_devices
    loaders = [DataLoader([batch], batch_size=None, collate_fn=lambda each: each) for batch in batches]  # type: ignore[arg-type,var-annotated]
    with ExitStack() as stack:
        if trainer._accelerator_connector.is_distributed:
            stack.enter_context(fake_process_group(count))
        ledger = stack.enter_context(simulated(device))
        strategy = trainer.strategy
        strategy._launcher = None  # no process is started
        if isinstance(strategy, DDPStrategy):
            strategy._ddp_kwargs["init_sync"] = False
        copies = count // (strategy.shard_size or trainer.num_devices) if isinstance(strategy, FSDP) else count
        repeats = Repeats(ledger, last_differs=copies > 1)
        module.sampler = stand_in(module.sampler, workload, repeats, device.capacity)
        if module.multi_turn:
            module.multi_turn = DummyEpisodes(module, workload)  # type: ignore[assignment]
        for runner in module.rewards._runners.values():
            stack.enter_context(patch.object(runner, "scores", _alternating))
        stack.enter_context(patch.object(PreTrainedModel, "from_pretrained", classmethod(_weightless)))
        stack.enter_context(dummy_teaching(workload, module.preparer.adapter.tokenizer))
        # Each rank has for this one what this one has for it.
        stack.enter_context(patch.object(Ranks, "_deliver", lambda _, values: values))
        for origin in (module.origin, *module.teachers.origins):
            origin.changes = []  # a checkpoint or a PEFT folder changes only the weights' values
        module.policy_options.feature_cache_gb = 0  # it is in host memory, and serves only later epochs
        trainer.callbacks.append(_Instruments(repeats, stack))  # type: ignore[attr-defined]
        trainer.fit_loop.epoch_loop.max_steps = module.minibatches * module.passes
        trainer.fit(module, loaders[0], loaders[1:] or None)
    phases = {name: ledger.phases[name] for name in _PHASES if name in ledger.phases}
    if not phases["old_policy"].flops:  # it only found that no pass is needed
        phases["update"].add(phases.pop("old_policy"))
    if module.source.recorded:
        phases["update"].add(phases.pop("sample"))
    return phases


def _weightless(cls: Any, name: str, config: Any, dtype: torch.dtype | str = "auto", **options: Any) -> Any:
    """In the place of ``from_pretrained``. Under FSDP, this is only the copy in host memory that rank 0 hands out."""
    kernels = {key: value for key, value in options.items() if key.endswith("_implementation") and value}
    with torch.device("meta"):
        model = cls._from_config(deepcopy(config), dtype=None if dtype == "auto" else dtype, **kernels)
    if dtype != "auto":
        model.to_empty(device=torch.device("cpu")).tie_weights()
    return (model, defaultdict(list)) if options.get("output_loading_info") else model


def _alternating(completions: Any) -> list[Score]:
    """In the place of a reward. No group ties, so every completion is learnt from."""
    return [Score(float(number % 2), tokens={}) for number in range(len(completions))]


class _Instruments(Callback):
    """Names the phases of the module's loop, and has its repeated work run once."""

    def __init__(self, repeats: Repeats, patches: ExitStack) -> None:
        self.repeats = repeats
        self.ledger: Ledger = repeats.ledger
        self.patches = patches
        self.phase = ""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if isinstance(trainer.strategy.model, DistributedDataParallel):
            trainer.strategy.model.register_comm_hook(None, _all_reduce)
        _warm_up(trainer.optimizers[0])
        self.ledger.phases["at_rest"].peak = self.ledger.held
        repeats = self.repeats
        self._wrap(module.policy.adapter, "encode", repeats.encode)
        for policy in (module.policy, *module._references):
            self._wrap(policy, "score", partial(repeats.score, policy))
            self._wrap(policy, "divergence", partial(repeats.divergence, policy))
        for model in module.teachers.models.values():
            self._wrap(model.adapter, "encode", repeats.encode)
        if module.teachers.teachers:
            self._wrap(module._measurer, "teach", partial(self._in_phase, "teacher"))
            read = Scorer.read
            self.patches.enter_context(patch.object(Scorer, "read", lambda *args: repeats.read(read, *args)))
        if hasattr(source := inspect.getmodule(type(module.policy.model)), SCAN):
            self._wrap(source, SCAN, RepeatedScan(self.ledger))
        self._wrap(gradient, "accumulating", repeats.accumulating)
        self._wrap(module, "manual_backward", repeats.backward)
        collector, updater = module._collector, module._updater
        self._wrap(updater.gradient, "accumulate", repeats.accumulate)
        self._wrap(updater, "step", repeats.step)
        self._wrap(collector, "sampling", partial(self._within, "sample"))
        self._wrap(module._measurer, "running", self._running)
        for owner, method, phase in [
            (module, "training_step", "update"),
            (updater, "measure_old_policy", "old_policy"),
            (updater, "step", "optimizer"),
            (module, "_evaluate", "validate"),
        ]:
            self._wrap(owner, method, partial(self._in_phase, phase))

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        if hasattr(owner, name) or name != "encode":  # a model without an adapter has no vision encoder of its own
            self.patches.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))

    def _in_phase(self, phase: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.ledger.phase(phase), patch.object(self, "phase", phase):
            return work(*args, **kwargs)

    @contextmanager
    def _within(self, phase: str, context: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with self.ledger.phase(phase), context(*args, **kwargs) as value:
            yield value

    def _running(self, running: Any, reference: bool) -> Any:
        if self.phase == "teacher":
            return running(reference)
        return self._within("reference" if reference else "signals", running, reference)


def _warm_up(optimizer: torch.optim.Optimizer) -> None:
    """An optimiser makes its state in its first step, and every later step must live with that."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = torch.empty_like(weight)
    optimizer.step()
    optimizer.zero_grad()


def _all_reduce(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP's own would ask the fake process group for the result."""
    dist.all_reduce(bucket.buffer())
    done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done
