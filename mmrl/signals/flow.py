"""How much of what flows from the prompt to the final answer, along attention, passes through each token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import solve_triangular

from mmrl.policy.activations import Attention, attentions, in_float32
from mmrl.records.rollouts import Rollouts
from mmrl.rewards.extract import after_reasoning, boxed, tagged
from mmrl.signals.base import Models, Signal
from mmrl.signals.text import tokens_within

# A reach below this counts as none, so that dividing by it cannot overflow.
_LEAST_REACH = 1e-30


@dataclass
class AttentionFlow(Signal):
    """Each token's throughput, on the mean attention of the middle third of layers. 0 without a final answer."""

    answer_pattern: str | None = None  # the last boxed, or else the <answer> element

    name = "attention_flow"

    def __call__(self, rollouts: Rollouts, models: Models) -> Float[Tensor, "batch token"]:
        policy, found = models.policy, torch.zeros_like(rollouts.old_logp)
        depth = policy.adapter.config.get_text_config().num_hidden_layers
        final = tokens_within([self.span(text) for text in rollouts.texts], rollouts, policy.adapter.tokenizer)
        rows = final.any(dim=1).nonzero()[:, 0].tolist()
        for prompt, completions in attentions(policy, rollouts, rows, range(depth // 3, depth - depth // 3)):
            sinks = [final[row, : len(completion)] for row, completion in completions.items()]
            with in_float32(found.device):
                for row, values in zip(completions, throughput(prompt, list(completions.values()), sinks), strict=True):
                    found[row, : len(values)] = values
        return found

    def span(self, text: str) -> list[tuple[int, int]]:
        """The offsets of the final answer, if there is one."""
        if self.answer_pattern is not None:
            return [match.span(min(match.re.groups, 1)) for match in re.finditer(self.answer_pattern, text)][-1:]
        scope, in_element = after_reasoning(text), tagged(text) is not None
        end = text.rindex("</answer>") if in_element else len(text)
        if (inside := boxed(scope)) is None:
            return [(end - len(scope), end)] if in_element else []
        start = text.rindex("\\boxed{", 0, end) + len("\\boxed{")
        return [(start, start + len(inside))]


def throughput(
    prompt: Attention, completions: Sequence[Attention], sinks: Sequence[Bool[Tensor, "token"]]
) -> list[Float[Tensor, "token"]]:
    """For each completion, the flow into each token plus the flow out of it. Its sinks absorb what reaches them.

    With ``W[i, k]`` the attention that k pays to an earlier i, the reach is ``y = sinks + W y``, and the flow f runs
    along ``W[i, k] y[k] / y[i]``. So ``f / y = feed / y + W' (f / y)``, where W' is the transpose. Both systems are
    triangular, and are solved a block of rows at a time: no whole map exists, and the prompt's serves all completions.
    """
    size = len(prompt)
    passing = [torch.cat([sink.new_ones(size), ~sink]) for sink in sinks]
    reach = [_backwards(each, (~on).float()[:, None], on) for each, on in zip(completions, passing, strict=True)]
    of_prompt = _backwards(prompt, torch.cat([y[:size] for y in reach], dim=1), passing[0])
    fed = _forwards(prompt, (1 / (size * of_prompt)).where(of_prompt > _LEAST_REACH, 0), passing[0])
    found = []
    for completion, y, start, on in zip(completions, reach, fed.split(1, dim=1), passing, strict=True):
        flow = y * _forwards(completion, torch.cat([start, start.new_zeros(len(completion), 1)]), on)
        found.append((flow[:, 0] * (1 + on))[size:])
    return found


def _backwards(
    attention: Attention, values: Float[Tensor, "key column"], passing: Bool[Tensor, "key"]
) -> Float[Tensor, "key column"]:
    """From the last query to the first, each hands its value to the keys that it attends to."""
    for block in attention.blocks(backwards=True):
        start, stop = block.shape[1] - len(block), block.shape[1]
        edges = block * passing[:stop]
        values[start:stop] = solve_triangular(-edges[:, start:].T, values[start:stop], upper=True, unitriangular=True)
        values[:start] += edges[:, :start].T @ values[start:stop]
    return values


def _forwards(
    attention: Attention, values: Float[Tensor, "key column"], passing: Bool[Tensor, "key"]
) -> Float[Tensor, "key column"]:
    """From the first query to the last, each takes in the values of the keys that it attends to."""
    for block in attention.blocks():
        start, stop = block.shape[1] - len(block), block.shape[1]
        edges = block * passing[:stop]
        earlier = values[start:stop] + edges[:, :start] @ values[:start]
        values[start:stop] = solve_triangular(-edges[:, start:], earlier, upper=False, unitriangular=True)
    return values
