"""Branches that the native sampler decodes together, through the prefixes that they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch

from mmrl.policy.paths.branching import BranchDecoder
from mmrl.policy.paths.packing import fill_batches
from mmrl.policy.paths.stems import Stem, StemCache
from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.samplers.branches import Branch
from mmrl.samplers.decode_batch import TOKENS_BETWEEN_SYNCS, Choice
from mmrl.samplers.stepped_rows import SteppedRows
from mmrl.samplers.turns import Turn
from mmrl.utils.devices import upload
from mmrl.utils.seeds import generator


class Row(NamedTuple):
    """A completion to sample.

    Attributes:
        number: Its place in the result.
        start: Its given ids. The last is its first input, so that branches which differ in that alone share a stem.
        tokens: The most that it may sample.
        stream: Its random numbers are those of this prompt seed and place in a group.
    """

    number: int
    start: Sequence[int]
    tokens: int
    stream: tuple[int, int]


@dataclass
class Tree:
    """A prompt, and the ids of some of its stems, each with its rows."""

    prompt: Prompt
    stems: list[tuple[tuple[int, ...], list[Row]]] = field(default_factory=list)


def trees_of(branches: Sequence[Branch], sampling: Sampling, eos_ids: Sequence[int]) -> list[Tree]:
    """The branches that have something to sample, on the fewest stems."""
    prompts, rows, first = {id(each.prompt): each.prompt for each in branches}, dict[int, list[Row]](), 0
    for branch in branches:
        if rest := branch.rest(sampling, eos_ids):
            seed, own = branch.reseeded().seed, rows.setdefault(id(branch.prompt), [])
            own += [Row(first + n, branch.start, rest.max_new_tokens, (seed, n)) for n in range(branch.count)]
        first += branch.count
    trees = [Tree(prompts[key]) for key in rows]
    for tree, own in zip(trees, rows.values(), strict=True):
        # Sorted, whatever is a prefix of another start comes just before one that it is a prefix of.
        for ids, alike in groupby(sorted(own, key=_shared, reverse=True), _shared):
            if not tree.stems or tree.stems[-1][0][: len(ids)] != ids:
                tree.stems.append((ids, []))
            tree.stems[-1][1].extend(alike)
    return trees


def _shared(row: Row) -> tuple[int, ...]:
    return tuple(row.start[:-1])


def slots_of(trees: Sequence[Tree]) -> tuple[int, int, int]:
    """Bounds on the slots of any batch: those of one prompt, each row's share of what else is shared, and its own."""
    prompt, stem = max(len(tree.prompt) for tree in trees), max(len(ids) for tree in trees for ids, _ in tree.stems)
    fewest = min(sum(len(rows) for _, rows in tree.stems) for tree in trees)
    own = max(row.tokens for tree in trees for _, rows in tree.stems for row in rows) + 1
    return prompt, stem + prompt // fewest + 1, own


def batches_of(trees: Sequence[Tree], most: int) -> Iterator[Sequence[Tree]]:
    """Trees whose keys are held together: as many as have ``most`` rows, or else one, with at most that many stems."""
    pieces = [Tree(each.prompt, each.stems[n : n + most]) for each in trees for n in range(0, len(each.stems), most)]
    for run in fill_batches([sum(len(rows) for _, rows in each.stems) for each in pieces], most):
        yield pieces[run.start : run.stop]


def grow(
    policy: Policy, trees: Sequence[Tree], sampling: Sampling, most: int, choose: Choice, way: tuple[bool, bool]
) -> dict[int, Turn]:
    """What each row samples. The prompts and the stems run once, and then the rows in batches of at most ``most``."""
    stems = [(Stem(index, ids), rows) for index, tree in enumerate(trees) for ids, rows in tree.stems]
    shared = policy.stem_cache([tree.prompt for tree in trees], [stem for stem, _ in stems])
    rows = [(number, row) for number, (_, own) in enumerate(stems) for row in own]
    count, found = -(-len(rows) // most), dict[int, Turn]()
    for part in range(count):
        own = rows[len(rows) * part // count : len(rows) * (part + 1) // count]
        found |= BranchBatch(policy, shared, own, sampling, choose, *way).run()
    return found


class BranchBatch(SteppedRows):
    """Rows, each with the index of its stem. Their places count from the first token of the start."""

    decoder: BranchDecoder

    def __init__(
        self,
        policy: Policy,
        shared: StemCache,
        rows: Sequence[tuple[int, Row]],
        sampling: Sampling,
        choose: Choice,
        compiled: bool,
        replayed: bool,
    ) -> None:
        self.branches = own = [row for _, row in rows]
        uniform = torch.zeros(len(own), sampling.max_new_tokens, dtype=torch.float32)
        for numbers, row in zip(uniform, own, strict=True):
            numbers[len(row.start) :][: row.tokens].uniform_(generator=generator(sampling.seed, *row.stream))
        super().__init__(policy, uniform, sampling, choose, compiled, replayed)
        cuts, tokens = [max(0, len(row.start) - 1) for row in own], max(row.tokens for row in own)
        self.decoder = BranchDecoder(shared, [stem for stem, _ in rows], cuts, tokens, self.compiled)
        self.starts = {place: len(row.start) for place, row in enumerate(own)}
        state = [(len(row.start), len(row.start) + row.tokens, row.start[-1] if row.start else 0) for row in own]
        self.lengths, self.limits, self.tokens = upload(torch.tensor(state).T.contiguous(), self.device)
        self.going.fill_(True)
        if bare := [place for place, row in enumerate(own) if not row.start]:
            index = upload(torch.tensor(bare), self.device)
            self._extend(index, self.decoder.logits[index], self.going[index])

    def run(self) -> dict[int, Turn]:
        """By the rows' numbers."""
        found, steps = {}, min(TOKENS_BETWEEN_SYNCS, max(row.tokens for row in self.branches))
        while self.busy:
            for place, turn in self.advance(steps).items():
                self.end(place)
                found[self.branches[place].number] = turn
        return found
