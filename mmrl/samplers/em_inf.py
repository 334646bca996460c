"""EM-INF: entropy is minimised while decoding, and no weight changes."""

from collections.abc import Collection, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.optim import Adam

from mmrl.policy.policy import Policy
from mmrl.policy.vocabulary import entropy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.samplers.base import SamplerRun
from mmrl.samplers.native import NativeSampler
from mmrl.utils.errors import require


class EMInfSampler(NativeSampler):
    """Take a few steps of Adam on each token's logits, against ``H(q) + kl_coef KL(q0 || q)``, and then sample.

    As in the authors' code, but each completion stops by itself. The temperature applies afterwards: theirs is 0.1.
    It is for validation, testing and prediction alone.

    Args:
        steps: The most steps for a token.
        learning_rate: Adam's rate.
        kl_coef: The weight of the pull back to the model's own distribution, q0.
        threshold: No step is taken once the entropy is below this, in nats.
        max_answers: About how many completions are decoded at once. Default: as in ``NativeSampler``.
    """

    _replayable = False

    def __init__(
        self,
        steps: int = 3,
        learning_rate: float = 0.1,
        kl_coef: float = 0.05,
        threshold: float = 0.3,
        max_answers: int | None = None,
    ) -> None:
        super().__init__(max_answers=max_answers)
        require(steps >= 1, f"steps must be at least 1, got {steps}. Try 3.")
        require(learning_rate > 0, f"learning_rate must be above 0, got {learning_rate}. Try 0.1.")
        require(kl_coef >= 0, f"kl_coef must be 0 or more, got {kl_coef}. Try 0.05.")
        require(threshold >= 0, f"threshold must be 0 or more, got {threshold}. Try 0.3.")
        self.steps = steps
        self.learning_rate = learning_rate
        self.kl_coef = kl_coef
        self.threshold = threshold
        self._temperature = 1.0

    def check(self, module: SamplerRun) -> None:
        super().check(module)
        require(
            module.trainer.state.fn != "fit",
            "EMInfSampler does not sample from the policy, so its completions cannot be trained on. Use it with "
            "mmrl validate, test or predict.",
        )
        require(
            module.val_sampling.temperature > 0,
            "EMInfSampler sharpens a distribution, which greedy decoding ignores. Set --model.val_temperature 0.1.",
        )

    def __call__(
        self, policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, signals: Collection[str] = ()
    ) -> Rollouts:
        self._temperature = sampling.temperature
        return super().__call__(policy, prompts, sampling, signals)

    def _choose(self, logp: Float[Tensor, "live vocabulary"], uniform: Float[Tensor, "live"]) -> Int[Tensor, "live"]:
        logits = self._sharpen(logp * self._temperature)
        return super()._choose((logits / self._temperature).log_softmax(dim=1), uniform)

    @torch.enable_grad()
    def _sharpen(self, start: Float[Tensor, "live vocabulary"]) -> Float[Tensor, "live vocabulary"]:
        logits, q0 = start.clone().requires_grad_(), start.softmax(dim=1)
        optimizer = Adam([logits], self.learning_rate)
        for _ in range(self.steps):
            logq = logits.log_softmax(dim=1)
            spread, before = entropy(logq), logits.detach().clone()
            if (done := spread < self.threshold).all():
                break
            # The cross-entropy has the KL's gradient. A banned token has none, and so stays banned.
            (logits.grad,) = torch.autograd.grad(spread.sum() - self.kl_coef * (q0 * logq).sum(), logits)
            optimizer.step()
            logits.detach()[done] = before[done]
        return logits.detach()
