"""No-grad forward passes that return last hidden states or attention. FSDP weights must be gathered."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mmrl.policy.paths.attention import Keys, Queries
from mmrl.policy.paths.base import Group, groups_of
from mmrl.policy.paths.packed import SharedPrefixPath
from mmrl.policy.paths.packing import pack
from mmrl.policy.paths.padded import PaddedBatch, PaddedPath
from mmrl.policy.paths.plain import PlainPath
from mmrl.policy.policy import Policy
from mmrl.records.insert import Tail
from mmrl.records.rollouts import Rollouts
from mmrl.utils.devices import upload
from mmrl.utils.errors import ConfigError, require

# The most attention scores that exist at once, over the heads of one layer.
BLOCK_SCORES = 2**25
_BLOCK_QUERIES = 512


def in_float32(device: torch.device) -> torch.autocast:
    """Disable autocast."""
    return torch.autocast(device.type, enabled=False)


@dataclass
class Trace:
    """The last hidden states of one completion.

    Attributes:
        row: The completion's row in the rollouts.
        hidden: The LM head's input, from the prompt's last token to the completion's. Position t predicts token t.
        states: What ``policy.path.project`` turns into each token's logits.
    """

    row: int
    hidden: Float[Tensor, "token+1 dim"]
    states: Float[Tensor, "token width"]


@torch.no_grad()
def traces(policy: Policy, rollouts: Rollouts, rows: Sequence[int]) -> Iterator[Trace]:
    """A trace for each non-empty completion, one micro-batch at a time."""
    path = policy.path
    for members, groups in _micro_batches(policy, rollouts, rows):
        if isinstance(path, SharedPrefixPath):
            packed = pack(groups, feed_last_token=True, device=policy.device)
            pieces = iter(policy(partial(path.run_row, packed, None)).split(packed.forest.lengths))
            for own, group in zip(members, groups, strict=True):
                last_of_prompt = next(pieces)[-1:]
                for row, tail in zip(own, group.tails, strict=True):
                    hidden = _of_completion(torch.cat([last_of_prompt, next(pieces)]), tail)
                    yield Trace(row, hidden, hidden[:-1])
        elif isinstance(path, PaddedPath):
            batch = PaddedBatch.of(groups)
            states = policy(partial(path.run_batch, batch, None)).flatten(0, 1)
            for row, start, group in zip(chain(*members), batch.starts[1::2], batch.groups, strict=True):
                hidden = _of_completion(states[start - 1 : start + len(group.tails[0])], group.tails[0])
                yield Trace(row, hidden, hidden[:-1])
        else:
            for own, group in zip(members, groups, strict=True):
                for row, alone in zip(own, group.apart(), strict=True):
                    yield _plain_trace(policy, row, alone)


def _of_completion(hidden: Float[Tensor, "read+1 dim"], tail: Tail) -> Float[Tensor, "token+1 dim"]:
    """Without the states within observations."""
    return hidden[upload(pad(tail.places, (0, 1), value=len(tail)), hidden.device)] if tail.contexts else hidden


def _plain_trace(policy: Policy, row: int, group: Group) -> Trace:
    assert isinstance(policy.path, PlainPath)
    seen: list[Tensor] = []
    with policy.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        logits, _ = policy(partial(policy.path.states, [group], False))
    return Trace(row, seen[0][0, -len(logits) - 1 :], logits)


@dataclass
class Attention:
    """A segment's attention weights, averaged over heads and some layers.

    Fused kernels return no weights, so they are recomputed from queries and keys, a few rows at a time.

    Attributes:
        queries: For each layer, those of the segment.
        keys: For each layer, those of the segments that it attends to. Its own come last.
        scale: The softmax scale.
    """

    queries: list[Float[Tensor, "query head dim"]]
    keys: list[list[Float[Tensor, "key kv_head dim"]]]
    scale: float

    def __len__(self) -> int:
        return len(self.queries[0])

    def blocks(self, backwards: bool = False) -> Iterator[Float[Tensor, "query key"]]:
        """The map's rows, in order. A block ends with its last query's key, so its width tells where it lies."""
        keys = [torch.cat(pieces) for pieces in self.keys]
        before, (_, heads, _) = len(keys[0]) - len(self), self.queries[0].shape
        size = max(1, min(_BLOCK_QUERIES, BLOCK_SCORES // (heads * len(keys[0]))))
        for start in range(0, len(self), size)[:: -1 if backwards else 1]:
            stop = min(start + size, len(self))
            layers = (self._mean(q[start:stop], k[: before + stop]) for q, k in zip(self.queries, keys, strict=True))
            yield sum(layers, next(layers)) / len(keys)

    def _mean(self, query: Tensor, key: Tensor) -> Float[Tensor, "query key"]:
        with in_float32(query.device):
            grouped = self.scale * query.float().unflatten(1, (key.shape[1], -1))
            scores = torch.einsum("qhrd,khd->hrqk", grouped, key.float())
        ahead = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).triu(1)
        scores[..., -len(query) :].masked_fill_(ahead, -torch.inf)
        return scores.softmax(dim=-1).mean(dim=(0, 1))


@torch.no_grad()
def attentions(
    policy: Policy, rollouts: Rollouts, rows: Sequence[int], layers: Collection[int]
) -> Iterator[tuple[Attention, dict[int, Attention]]]:
    """A prompt's attention, and by row that of its non-empty completions. A large group comes in parts.

    Only these layers' queries and keys are kept, for one micro-batch.
    """
    if not isinstance(policy.path, SharedPrefixPath):
        raise ConfigError(f"Attention can be read on the shared-prefix path alone, not on the {policy.path_name} path.")
    require(not any(rollouts.inserts), "Attention cannot be read in episodes of several turns. Use another rule.")
    for members, groups in _micro_batches(policy, rollouts, rows):
        packed = pack(groups, feed_last_token=True, device=policy.device)
        watcher = _Watcher(packed.forest.lengths, layers)
        policy(partial(policy.path.run_row, packed, None, watcher))
        first = 0
        for own in members:
            yield watcher.of(first), {row: watcher.of(first, first + number) for number, row in enumerate(own, 1)}
            first += 1 + len(own)


class _Watcher:
    def __init__(self, runs: list[int], layers: Collection[int]) -> None:
        self.runs = runs
        self.layers = layers
        self.seen: list[Any] = []
        self.scale = 1.0

    def __call__(self, layer: int, query: Queries, key: Keys, value: Keys, scale: float) -> None:
        if layer in self.layers:
            self.seen.append([query.split(self.runs), key.split(self.runs)])
            self.scale = scale

    def of(self, *runs: int) -> Attention:
        """The attention of the last of these segments over all of them."""
        queries = [query[runs[-1]] for query, _ in self.seen]
        return Attention(queries, [[key[run] for run in runs] for _, key in self.seen], self.scale)


def _micro_batches(
    policy: Policy, rollouts: Rollouts, rows: Sequence[int]
) -> Iterator[tuple[list[list[int]], list[Group]]]:
    """For each micro-batch, the rows of each of its groups, and those groups."""
    lengths, group = rollouts.lengths.tolist(), rollouts.group.tolist()
    rows = [row for row in rows if lengths[row]]
    for batch in policy.micro_batches(rollouts.select(rows)):
        members: dict[int, list[int]] = {}
        for row in (rows[number] for number in batch):
            members.setdefault(group[row], []).append(row)
        yield list(members.values()), groups_of(rollouts, members)
