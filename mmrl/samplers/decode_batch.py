"""A batch of completions that are decoded together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.policy import ENTROPY, LOGP, SIMILARITY, Policy
from mmrl.policy.routing import observed_by
from mmrl.policy.speedups.compiling import any_size
from mmrl.policy.speedups.graphs import Replayed
from mmrl.policy.vocabulary import entropy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.routes import RouteRecorder
from mmrl.utils.devices import is_accelerator, upload
from mmrl.utils.seeds import generator

# On a GPU the host looks for finished completions once in this many tokens, and keeps a power of two of rows.
TOKENS_BETWEEN_SYNCS = 16
_FEWEST_ROWS = 8
# What a step allocates for each row and token of the vocabulary, with room for the sorting of top-p.
BYTES_PER_LOGIT = 48

Choice = Callable[[Float[Tensor, "row vocabulary"], Float[Tensor, "row"]], Int[Tensor, "row"]]


def uniforms(prompts: Sequence[Prompt], sampling: Sampling) -> Float[Tensor, "completion token"]:
    """A random number for each token, from a stream of its completion's own."""
    streams = [generator(sampling.seed, p.seed, index) for p in prompts for index in range(sampling.group_size)]
    return torch.stack([torch.rand(sampling.max_new_tokens, generator=s, dtype=torch.float32) for s in streams])


def rows_to_keep(wanted: Bool[Tensor, "row"], device: torch.device) -> Int[Tensor, "kept"]:
    """The wanted rows, in order, and on a GPU enough others to make a power of two."""
    count = int(wanted.sum())
    if is_accelerator(device):
        count = max(_FEWEST_ROWS, 1 << (count - 1).bit_length())
    return (~wanted).int().argsort(stable=True)[:count].sort().values


class DecodeBatch:
    """All its state is on the device, and ``step`` changes it in place. So a step can be compiled and captured.

    Args:
        policy: The policy to sample from.
        prompts: The prompts, which are prefilled at once.
        sampling: Lengths, temperature and seed.
        choose: From log-probs and uniform random numbers to tokens.
        similarity: Whether to measure each token's visual similarity.
        compiled: Whether to compile the decoder layers.
        replayed: Whether to replay steps as a CUDA graph.
        record_routes: Whether to give each prompt its ``routes``. Compiled layers would skip the hooks that read them.
    """

    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        choose: Choice,
        similarity: bool = False,
        compiled: bool = False,
        replayed: bool = False,
        record_routes: bool = False,
    ) -> None:
        self.device, self.vocabulary = policy.device, policy.vocabulary
        self.sampling, self.choose, self.similarity = sampling, choose, similarity
        self.recorder = RouteRecorder(policy.model, prompts, sampling) if record_routes else None
        compiled &= not record_routes
        # A single row would be compiled afresh, outside the start-up check.
        self.compiled, self.replayed = compiled and len(prompts) * sampling.group_size > 1, replayed
        uniform = uniforms(prompts, sampling)
        self.uniform = upload(uniform, self.device)
        kinds = {"ids": torch.long, "mask": torch.bool, LOGP: torch.float32, ENTROPY: torch.float32}
        kinds |= {SIMILARITY: torch.float32} if similarity else {}
        self.found = {name: torch.zeros_like(self.uniform, dtype=dtype) for name, dtype in kinds.items()}
        self.completions = torch.arange(len(uniform))  # of each row, on the CPU
        self.rows = upload(self.completions, self.device)
        self.position = self.rows.new_zeros(1)
        self.tokens = torch.zeros_like(self.rows)
        self.going = torch.ones_like(self.rows, dtype=torch.bool)
        # A token's similarity is read where it is the input, so a completion's last token is then fed too.
        self.feeding = self.going.clone()
        with observed_by(self.recorder):
            self.decoder = policy.decoder(prompts, sampling, similarity, self.compiled)
        self.width = self.decoder.logits.shape[1]
        self._extend(self.decoder.logits)

    def run(self) -> dict[str, Tensor]:
        """Ids, mask, log-probs and signals, each ``[completion, max_new_tokens]``."""
        between = TOKENS_BETWEEN_SYNCS if is_accelerator(self.device) else 1
        step = self._stepper()
        with any_size() if self.compiled else nullcontext():
            for length in range(1, self.sampling.max_new_tokens):
                if length % between == 0 and length > self.sampling.min_new_tokens:
                    feeding = self.feeding.cpu()
                    if not feeding.any():
                        return self._result()
                    if self._drop_rows(feeding):
                        step = self._stepper()
                step()
            if self.similarity:
                self._feed()
        return self._result()

    def _result(self) -> dict[str, Tensor]:
        if self.recorder:
            self.recorder.store(self.found["ids"], self.found["mask"])
        return self.found

    def step(self) -> None:
        """Feed each row's last token, and sample its next."""
        logits = self._feed()
        self.position += 1
        self._extend(logits)

    def _stepper(self) -> Callable[[], None]:
        scratch = len(self.completions) * self.width * BYTES_PER_LOGIT + 2**30
        return Replayed(self.step, self.device, scratch) if self.replayed else self.step

    def _feed(self) -> Float[Tensor, "row vocabulary"]:
        with self.recorder.feeding(self.rows, self.position) if self.recorder else nullcontext():
            logits, similarity = self.decoder.feed(self.tokens, self.feeding)
        if similarity is not None:
            self.found[SIMILARITY][self.rows, self.position] = similarity.where(self.feeding, 0)
        return logits

    def _extend(self, logits: Float[Tensor, "row vocabulary"]) -> None:
        sampling, here = self.sampling, (self.rows, self.position)
        logp = self.vocabulary(logits, self.position >= sampling.min_new_tokens, sampling.temperature, overwrite=True)
        tokens = self.choose(logp, self.uniform[here]) if sampling.temperature else logp.argmax(dim=1)
        self.tokens.copy_(tokens.where(self.going, 0))
        self.found["ids"][here] = self.tokens
        self.found["mask"][here] = self.going
        self.found[LOGP][here] = logp.gather(1, tokens[:, None])[:, 0].where(self.going, 0)
        self.found[ENTROPY][here] = entropy(logp).where(self.going, 0)
        going = self.going & (tokens[:, None] != self.vocabulary.eos_ids).all(dim=1)
        self.feeding.copy_(self.going if self.similarity else going)
        self.going.copy_(going)

    def _drop_rows(self, feeding: Bool[Tensor, "row"]) -> bool:
        """Go on with fewer rows, if that is worth it. Each new number of them is a new graph."""
        kept = rows_to_keep(feeding, self.device)
        if len(kept) == len(feeding):
            return False
        self.completions, kept = self.completions[kept], upload(kept, self.device)
        self.rows, self.tokens = self.rows[kept], self.tokens[kept]
        self.going, self.feeding = self.going[kept], self.feeding[kept]
        self.decoder.keep(self.completions)
        return True
