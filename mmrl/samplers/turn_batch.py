"""A batch of episodes that the native sampler decodes together, each at its own place."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn.functional import pad

from mmrl.policy.paths.episodes import EpisodeDecoder
from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.decode_batch import Choice, uniforms
from mmrl.samplers.stepped_rows import SteppedRows
from mmrl.samplers.turns import Start
from mmrl.utils.devices import upload


class TurnBatch(SteppedRows):
    """``Turns`` on the packed path, with the random numbers of ``DecodeBatch``."""

    context_length: int | None = None
    decoder: EpisodeDecoder

    def __init__(
        self,
        policy: Policy,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        choose: Choice,
        compiled: bool,
        replayed: bool,
    ) -> None:
        super().__init__(policy, uniforms(prompts, sampling), sampling, choose, compiled, replayed)
        self.decoder = policy.episode_decoder(prompts, sampling, self.compiled)

    def start(self, starts: Mapping[int, Start]) -> None:
        contexts = {episode: _unread(start) for episode, start in starts.items() if start.inserts}
        if contexts and self.decoder.make_room(contexts):
            self.kept = []
        for episodes in filter(None, ([each for each in starts if each not in contexts], list(contexts))):
            limits = [len(starts[episode].ids) + starts[episode].tokens for episode in episodes]
            rows, self.limits[rows] = upload(torch.tensor([episodes, limits]), self.device)
            logits = self.decoder.read(contexts) if episodes[0] in contexts else self.decoder.logits[rows]
            self._extend(rows, logits, torch.ones_like(rows, dtype=torch.bool))
        self.starts |= {episode: len(start.ids) for episode, start in starts.items()}


def _unread(start: Start) -> Prompt:
    """The new observation, after the end token of the last turn, which was sampled and not yet fed."""
    context, last = start.inserts[-1].context, start.ids[-1:]
    return Prompt(
        context.sample,
        context.text,
        torch.cat([torch.tensor(last, dtype=torch.long), context.ids]),
        pad(context.vision_mask, (len(last), 0)),
        pad(context.positions + len(last), (len(last), 0)),
        context.media,
    )
