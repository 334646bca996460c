"""What decoding episodes and decoding branches have in common."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.policy.paths.base import Decoder
from mmrl.policy.policy import Policy
from mmrl.policy.speedups.compiling import any_size
from mmrl.policy.speedups.graphs import Replayed
from mmrl.policy.vocabulary import entropy
from mmrl.records.rollouts import Sampling
from mmrl.samplers.decode_batch import BYTES_PER_LOGIT, TOKENS_BETWEEN_SYNCS, Choice, rows_to_keep
from mmrl.samplers.turns import Turn
from mmrl.utils.devices import is_accelerator, upload


class SteppedRows:
    """Rows that each have a length and a limit of their own. As in ``DecodeBatch``, a step works in place."""

    decoder: Decoder

    def __init__(
        self,
        policy: Policy,
        uniform: Float[Tensor, "row token"],
        sampling: Sampling,
        choose: Choice,
        compiled: bool,
        replayed: bool,
    ) -> None:
        self.device, self.vocabulary, self.sampling, self.choose = policy.device, policy.vocabulary, sampling, choose
        count = len(uniform)
        self.compiled, self.replayed = compiled and count > 1, replayed
        self.uniform = upload(uniform, self.device)
        self.ids = torch.zeros_like(self.uniform, dtype=torch.long)
        self.logp, self.entropy = torch.zeros_like(self.uniform), torch.zeros_like(self.uniform)
        self.lengths, self.limits, self.tokens = (self.ids.new_zeros(count) for _ in range(3))
        self.going = torch.zeros_like(self.tokens, dtype=torch.bool)
        self.width = policy.model.get_output_embeddings().out_features
        self.starts: dict[int, int] = {}  # of the turns under way
        self.unfinished = torch.ones(count, dtype=torch.bool)
        self.kept: list[int] = []
        self.rows = self.tokens[:0]
        self._step: Callable[[], None] = self.step

    @property
    def busy(self) -> bool:
        return bool(self.starts)

    def advance(self, most_steps: int = TOKENS_BETWEEN_SYNCS) -> dict[int, Turn]:
        if turns := self._ended():
            return turns
        self._choose_rows()
        with any_size() if self.compiled else nullcontext():
            for _ in range(most_steps if is_accelerator(self.device) else 1):
                self._step()
        return self._ended()

    def end(self, episode: int) -> None:
        self.unfinished[episode] = False

    def _ended(self) -> dict[int, Turn]:
        going, lengths = torch.stack([self.going.long(), self.lengths]).tolist()
        if not (ended := [episode for episode in self.starts if not going[episode]]):
            return {}
        index = upload(torch.tensor(ended), self.device)
        rows = zip(ended, *(each[index].tolist() for each in (self.ids, self.logp, self.entropy)), strict=True)
        spans = {episode: slice(self.starts.pop(episode), lengths[episode]) for episode in ended}
        return {
            each: Turn(ids[spans[each]], logp[spans[each]], spread[spans[each]]) for each, ids, logp, spread in rows
        }

    def _choose_rows(self) -> None:
        """On a GPU each new set of rows is a new graph, so an episode keeps its row while it waits for a tool."""
        if is_accelerator(self.device):
            kept = rows_to_keep(self.unfinished, self.device).tolist()
            kept = self.kept if len(kept) == len(self.kept) else kept
        else:
            kept = sorted(self.starts)
        if kept != self.kept:
            self.kept = kept
            self.decoder.keep(torch.tensor(kept))
            self.rows = upload(torch.tensor(kept), self.device)
            scratch = len(kept) * self.width * BYTES_PER_LOGIT + 2**30
            self._step = Replayed(self.step, self.device, scratch) if self.replayed else self.step

    def step(self) -> None:
        """Feed each row that is within a turn its last token, and sample its next."""
        live = self.going[self.rows]
        self._extend(self.rows, self.decoder.feed(self.tokens[self.rows], live)[0], live)

    def _extend(
        self, rows: Int[Tensor, "row"], logits: Float[Tensor, "row vocabulary"], live: Bool[Tensor, "row"]
    ) -> None:
        sampling, before = self.sampling, self.lengths[rows]
        here = (rows, before.clamp(max=sampling.max_new_tokens - 1))
        logp = self.vocabulary(logits, before >= sampling.min_new_tokens, sampling.temperature, overwrite=True)
        tokens = self.choose(logp, self.uniform[here]) if sampling.temperature else logp.argmax(dim=1)
        chosen = logp.gather(1, tokens[:, None])[:, 0]
        for kept, values in ((self.ids, tokens), (self.logp, chosen), (self.entropy, entropy(logp))):
            kept[here] = values.where(live, kept[here])
        self.tokens[rows] = tokens.where(live, 0)
        self.lengths[rows] = before + live
        within = (tokens[:, None] != self.vocabulary.eos_ids).all(dim=1) & (before + 1 < self.limits[rows])
        self.going[rows] = live & within
