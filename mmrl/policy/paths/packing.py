"""Packs prompts and completions into one row, and divides work by a token budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from mmrl.policy.paths.base import Group
from mmrl.policy.paths.forest import Forest, Segment
from mmrl.policy.paths.owners import Owners
from mmrl.policy.vocabulary import CHUNK_TOKENS
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.utils.devices import is_accelerator, upload


@dataclass
class PackedRow:
    """``[prompt, completion 1, ..., completion G, next prompt, ...]`` without padding.

    Attributes:
        groups: The prompts in the row, with their completions.
        forest: A segment for each prompt, and under it one for each completion with its observations.
        ids: The token ids.
        positions: Rotary positions. Every completion goes on from its prompt's largest.
        owners: The prompts and observations whose media the row has.
        predictors: For each completion token, the index in the row that predicts it.
    """

    groups: Sequence[Group]
    forest: Forest
    ids: Int[Tensor, "token"]
    positions: Int[Tensor, "axis token"]
    owners: Owners
    predictors: Int[Tensor, "completion_token"]


def completion_positions(prompt: Prompt, length: int) -> Int[Tensor, "axis token"]:
    """The position ids of a completion of this prompt."""
    return (prompt.next_position + torch.arange(length)).expand(len(prompt.positions), -1)


def pack(groups: Sequence[Group], feed_last_token: bool, device: torch.device) -> PackedRow:
    """Build the row. A completion's last token predicts nothing, so it is left out unless its own state is wanted."""
    ids, positions, predictors, owners = [], [], [torch.zeros(0, dtype=torch.long)], Owners()
    segments: list[Segment] = []
    end = 0
    for group in groups:
        prompt, fed = group.prompt, [tail.fed(feed_last_token) for tail in group.tails]
        segments += [Segment(len(prompt)), *(Segment(len(tail), parent=len(segments)) for tail in fed)]
        ids += [prompt.ids, *(tail.ids for tail in fed)]
        positions += [prompt.positions, *(tail.positions for tail in fed)]
        owners.add(prompt, fed)
        end += len(prompt)
        last_of_prompt = end - 1
        for whole, tail in zip(group.tails, fed, strict=True):
            predictors.append(torch.where(whole.places > 0, end + whole.places - 1, last_of_prompt))
            end += len(tail)
    return PackedRow(
        groups=groups,
        forest=Forest(segments),
        ids=upload(torch.cat(ids), device),
        positions=upload(torch.cat(positions, dim=1), device),
        owners=owners,
        predictors=upload(torch.cat(predictors), device),
    )


def token_budget(given: int | None, prompts: Sequence[Prompt], device: torch.device) -> int:
    """The most tokens in one forward. By default, completions get at least as much room as their prompt."""
    if given is not None:
        return given
    longest = max(map(len, prompts), default=0)
    # A CPU is at its full rate on few tokens, so more than one LM head chunk would only take memory.
    return max(4096 if is_accelerator(device) else longest + CHUNK_TOKENS, 2 * longest)


def fill_batches(sizes: Sequence[int], budget: int) -> list[range]:
    """Split a list into runs whose sizes sum to at most the budget. An item above the budget stands alone."""
    runs, start, used = [], 0, 0
    for index, size in enumerate(sizes):
        if index > start and used + size > budget:
            runs.append(range(start, index))
            start, used = index, 0
        used += size
    return [*runs, range(start, len(sizes))] if sizes else []


def padded_batches(widths: Mapping[int, int], budget: int) -> list[list[int]]:
    """Group rows of like width, so that a batch is within the budget with its padding, or has a single row."""
    batches: list[list[int]] = []
    for row in sorted(widths, key=lambda row: -widths[row]):
        if not batches or (len(batches[-1]) + 1) * widths[batches[-1][0]] > budget:
            batches.append([])
        batches[-1].append(row)
    return [sorted(rows) for rows in batches]


def micro_batches(rollouts: Rollouts, budget: int, share_prefix: bool) -> list[list[int]]:
    """Split the rows so that a forward pass stays within the budget, or has a single completion.

    A group is split only if it does not fit by itself, since every piece runs the prompt again.
    """
    lengths = rollouts.read_lengths()
    pieces, sizes = [], []
    for index, rows in rollouts.groups().items():
        prompt = len(rollouts.prompts[index])
        once, each = (prompt, 0) if share_prefix else (0, prompt)
        costs = [each + lengths[row] for row in rows]
        for run in fill_batches(costs, budget - once):
            pieces.append(rows[run.start : run.stop])
            sizes.append(once + sum(costs[run.start : run.stop]))
    return [[row for index in run for row in pieces[index]] for run in fill_batches(sizes, budget)]
