"""The source of supervised training."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmrl.policy.policy import Policy
from mmrl.records.part import Traits
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.sources.base import Draw, Source
from mmrl.utils.devices import upload


class Recorded(Source):
    """The responses that each record holds, in place of sampled completions. Of a preference pair, the chosen one."""

    traits: Traits = ("gives_responses",)

    def __call__(self, prompts: Sequence[Prompt], draw: Draw) -> Rollouts:
        assert draw._policy is not None
        return self.rollouts(prompts, draw._policy)

    def rollouts(self, prompts: Sequence[Prompt], policy: Policy) -> Rollouts:
        """A row for each response, on the policy's device."""
        rows = [(number, index) for number, prompt in enumerate(prompts) for index in self._taken(prompt)]
        if not rows:
            return Rollouts.empty(Sampling(recorded=True), policy.device)
        ends = policy.vocabulary.eos_ids.tolist()
        end = policy.adapter.tokenizer.eos_token_id if policy.adapter.tokenizer.eos_token_id in ends else ends[0]

        def ended(ids: Int[Tensor, "token"]) -> Int[Tensor, "token"]:
            """Some templates leave it to the next turn to close this one."""
            return ids if int(ids[-1]) in ends else torch.cat([ids, ids.new_tensor([end])])

        completions, inserts = [], []
        for number, index in rows:
            earlier = prompts[number].earlier_turns
            turns = [ended(ids) for ids in (*(ids for ids, _ in earlier), prompts[number].responses[index])]
            completions.append(torch.cat(turns))
            inserts.append(
                tuple(replace(each, at=at) for (_, each), at in zip(earlier, accumulate(map(len, turns)), strict=False))
            )
        ids, lengths = pad_sequence(completions, batch_first=True), torch.tensor([len(each) for each in completions])
        return Rollouts(
            prompts=list(prompts),
            group=upload(torch.tensor([number for number, _ in rows]), policy.device),
            completion_ids=upload(ids, policy.device),
            completion_mask=upload(torch.arange(ids.shape[1]) < lengths[:, None], policy.device),
            texts=[prompts[number].sample.responses[index].text for number, index in rows],
            sampling=Sampling(recorded=True),
            inserts=inserts,
            advantage=upload(torch.tensor([self._advantage(prompts[n], i) for n, i in rows]), policy.device),
        )

    def _advantage(self, prompt: Prompt, index: int) -> float:
        return 1.0

    def _taken(self, prompt: Prompt) -> list[int]:
        scores = [response.score for response in prompt.sample.responses]
        best = max((score for score in scores if score is not None), default=None)
        return [index for index, score in enumerate(scores) if score in (None, best)]
