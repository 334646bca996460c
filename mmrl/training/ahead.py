"""Starts the next batch on the vLLM server, for ``SampleAhead``."""

from copy import copy
from dataclasses import replace

from mmrl.records.prompt import Prompt, PromptBatch
from mmrl.records.rollouts import Rollouts
from mmrl.samplers import Sampler, VLLMServerSampler
from mmrl.sources import SampleAhead
from mmrl.training.loop import TrainingLoop
from mmrl.utils.errors import require
from mmrl.utils.seeds import derive_seed


class Ahead:
    """A step waits for its batch, sends the weights, runs its rewards, starts the next batch, and then learns."""

    def __init__(self, loop: TrainingLoop, source: SampleAhead) -> None:
        self.loop = loop
        self.source = source
        self.multi_turn = copy(loop.multi_turn)
        if self.multi_turn:  # validation must not reuse environments that the rewards have yet to read
            self.multi_turn.environments = self.multi_turn.environments.apart()

    def wait(self) -> None:
        self.loop.tally.total("time/wait", self.source._wait())

    def start(self, batch: object, last: bool) -> None:
        """Call it while the sampler is serving. Nothing follows the last batch that an epoch trains on."""
        loop, sampler = self.loop, self.loop.sampler
        require(
            isinstance(batch, PromptBatch) and batch.following is not None,
            "SampleAhead must see the next batch early. Use ImageDataModule or VideoDataModule.",
        )
        assert isinstance(batch, PromptBatch)
        prompts: list[Prompt] = [] if last else batch.following or []
        # That of the next step, so that with the same weights it gets the completions that it would have sampled.
        seed = derive_seed(loop.seed, loop.global_step + loop.minibatches * loop.passes, 0)
        sampling = replace(loop.sampling, seed=seed)

        def sample(sampler: Sampler) -> Rollouts:
            if not self.multi_turn:
                return sampler(loop.policy, prompts, sampling)
            self.multi_turn.environments.recycle()
            return self.multi_turn(sampler, loop.policy, prompts, sampling)

        assert isinstance(sampler, VLLMServerSampler)
        self.source._start(prompts, loop.global_step, sampler.in_background(sample))
