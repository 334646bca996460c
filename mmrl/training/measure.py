"""The stage that measures signals: the teachers', the reference model's, and those of the policy before it learns."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from mmrl.policy.policy import ENTROPY, PASS_SIGNALS, Policy
from mmrl.policy.routing import replaying
from mmrl.records.rollouts import Rollouts
from mmrl.scaling.lockstep import in_lockstep
from mmrl.scaling.ranks import Ranks
from mmrl.signals import Models, Signal
from mmrl.signals.builtin import ReferenceLogp, measure
from mmrl.sources import Sampled
from mmrl.training.dynamic_sampling import GroupPool
from mmrl.training.loop import TrainingLoop
from mmrl.training.shares import measure_share


class Measurer:
    """Each rank measures its own completions, and then all ranks get all of them.

    Args:
        loop: The module.
        signals: By name, each after those that it needs.
        references: The reference model, once it is loaded. With LoRA there is none, and the policy stands in.
        pool: Holds groups under dynamic sampling.
    """

    def __init__(
        self, loop: TrainingLoop, signals: dict[str, Signal], references: list[Policy], pool: GroupPool
    ) -> None:
        self.loop = loop
        self.references = references
        self.pool = pool
        # If no other signal reads ``ref_logp``, it is taken last, by whichever rank has room.
        read = {getattr(need, "name", need) for signal in signals.values() for need in signal.needs}
        self.reference_last = type(signals.get(ReferenceLogp.name)) is ReferenceLogp and ReferenceLogp.name not in read
        self.signals = [s for s in signals.values() if not (self.reference_last and s.name == ReferenceLogp.name)]

    def measure(self, own: Rollouts, prompts: int) -> Rollouts | None:
        """The rollout of all ranks, or None while dynamic sampling has fewer groups than there were prompts."""
        loop = self.loop
        with loop.tally.timing("signals", loop.device):
            own = self._signals(self.pool.candidates(own) if loop.dynamic_sampling else own)
        joined = loop.ranks.join(own)
        rollouts = self.pool.add(joined, prompts) if loop.dynamic_sampling else joined
        if rollouts and self.reference_last:
            with loop.tally.timing("signals", loop.device):
                self._reference_logp(rollouts)
        return rollouts or None

    def _signals(self, own: Rollouts) -> Rollouts:
        ranks, teachers = self.loop.ranks, self.loop.teachers
        self._rescore(own)
        self.teach(own)
        for of_reference in (True, False):
            signals = [signal for signal in self.signals if signal.needs_reference == of_reference]
            if any(ranks.gather(any(signal.name not in own.signals for signal in signals))):
                with self.running(of_reference) as model, ranks.together():
                    measure(signals, own, Models(model, ranks, teachers))
        teachers.log(own)
        return own

    def _rescore(self, own: Rollouts) -> None:
        """Where a source asks for it, the policy's own pass replaces what the sampler gave. So ratios start at 1."""
        ranks, source = self.loop.ranks, self.loop.source
        if type(source) is Sampled or source.recorded:
            return
        rows, free = own.rescored.nonzero()[:, 0].tolist(), [name for name in PASS_SIGNALS if name in own.signals]
        if any(ranks.gather(bool(rows))):
            with self.running(False) as model, ranks.together():
                part = own.select(rows)
                scores = model.measure(part, free)
            own.sampler_logp[rows] = own.old_logp[rows] = scores.logp
            for name in free:
                own.signals[name][rows] = scores.signals[name]
            if ENTROPY in free:
                own.log(ENTROPY, scores.signals[ENTROPY][part.completion_mask])

    def teach(self, own: Rollouts) -> None:
        """Have the teachers score this rank's completions."""
        self.loop.teachers.score(own, self.loop.policy, self.loop.ranks, self.running)

    def _reference_logp(self, rollouts: Rollouts) -> None:
        logp, every = torch.zeros_like(rollouts.old_logp), torch.ones(len(rollouts), dtype=torch.bool)
        with self.running(True) as model:
            own = measure_share(logp, rollouts, every, model, self.loop.ranks)
        self.loop.ranks.fill_in(logp, rollouts.completion_mask, own)
        rollouts.signals[ReferenceLogp.name] = logp

    def running(self, reference: bool) -> AbstractContextManager[Policy]:
        return running(self.loop.policy, self.references, self.loop.ranks, reference)


@contextmanager
def running(policy: Policy, references: Sequence[Policy], ranks: Ranks, reference: bool) -> Iterator[Policy]:
    """The reference model or the policy, ready for forward passes without gradient."""
    model = references[0] if reference and references else policy
    adapters = model.without_adapters() if reference and model is policy else nullcontext()
    routing = nullcontext() if reference else replaying(policy)  # the reference chooses its own experts
    with in_lockstep(model, ranks), adapters, routing:
        yield model
