"""LATR's tree: greedy branches that fork where two tokens are close, and are pruned if they then say the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from mmrl.policy.paths.decoding import PackedDecoder
from mmrl.policy.policy import Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Sampling
from mmrl.utils.devices import upload
from mmrl.utils.internal_errors import needed

# The likeliest token and the next, and their probabilities.
TopTwo = tuple[Sequence[int], Sequence[float]]


@dataclass(frozen=True)
class Forking:
    """The settings of ``LATR``, which describes them, and the model's EOS ids and mathematical tokens."""

    min_probability: float
    max_gap: float
    windows: Sequence[int]
    min_distance: float
    ends: Sequence[int]
    is_maths: Callable[[int], bool]


@dataclass(eq=False)
class _Twig:
    ids: list[int] = field(default_factory=list)
    parent: "_Twig | None" = None
    fork: int = 0  # where it left its parent
    removed: bool = False


class Tree:
    """One prompt's branches, each in a slot of its own. The first is never removed."""

    def __init__(self, size: int, forking: Forking) -> None:
        self.forking = forking
        self.slots: list[_Twig | None] = [_Twig(), *[None] * (size - 1)]

    @property
    def branches(self) -> list[list[int]]:
        return [twig.ids for twig in self.slots if twig]

    @property
    def done(self) -> bool:
        """Whether all branches have ended, or fill the group and have passed their checks."""
        going, last = [twig for twig in self.slots if twig and not self._ended(twig)], max(self.forking.windows)
        checked = all(twig.parent is None or len(twig.ids) - twig.fork >= last for twig in going)
        return not going or (all(self.slots) and checked)

    def grow(self, tops: Sequence[TopTwo]) -> list[tuple[int, int]]:
        """Add a token to each branch, from its slot's entry. Returns each new branch's parent's slot and its own."""
        rules, forks = self.forking, []
        going = [(slot, twig) for slot, twig in enumerate(self.slots) if twig and not self._ended(twig)]
        for slot, twig in sorted(going, key=lambda each: -tops[each[0]][1][1]):  # the likeliest forks get the room
            (first, second), (p_first, p_second) = tops[slot]
            if p_second > rules.min_probability and p_first - p_second < rules.max_gap and not all(self.slots):
                forks.append((slot, self.slots.index(None)))
                self.slots[forks[-1][1]] = _Twig([*twig.ids, second], twig, len(twig.ids))
            twig.ids.append(first)
        for twig in sorted(filter(None, self.slots), key=lambda twig: twig.fork if twig.parent else -1):
            twig.removed = bool(twig.parent and (twig.parent.removed or self._repeats(twig, twig.parent)))
        self.slots = [None if twig is None or twig.removed else twig for twig in self.slots]
        return forks

    def _repeats(self, twig: _Twig, parent: _Twig) -> bool:
        with needed("rapidfuzz", "LATR"):
            from rapidfuzz.distance import Levenshtein

        rules, own, other = self.forking, twig.ids[twig.fork :], parent.ids[twig.fork :]
        if len(own) not in rules.windows or self._ended(twig) or self._ended(parent) or rules.is_maths(other[0]):
            return False
        return Levenshtein.distance(own, other) < rules.min_distance * len(own)

    def _ended(self, twig: _Twig) -> bool:
        return bool(twig.ids) and twig.ids[-1] in self.forking.ends


@torch.no_grad()
def grow_trees(policy: Policy, prompts: Sequence[Prompt], sampling: Sampling, forking: Forking) -> list[Tree]:
    """A tree of up to ``group_size`` branches for each prompt, on the packed path. The host waits at each token."""
    size, device = sampling.group_size, policy.device
    trees, decoder = [Tree(size, forking) for _ in prompts], policy.decoder(prompts, sampling, similarity=False)
    assert isinstance(decoder, PackedDecoder)
    logits, growing = decoder.logits, list(range(len(prompts)))
    for length in range(sampling.max_new_tokens):
        may_end = torch.full([1], length >= sampling.min_new_tokens, device=device)
        best = policy.vocabulary(logits, may_end, sampling.temperature, overwrite=True).topk(2)
        tops = list(zip(best.indices.tolist(), best.values.exp().tolist(), strict=True))
        forks = [
            (number * size + parent, number * size + child)
            for place, number in enumerate(growing)
            for parent, child in trees[number].grow(tops[place * size : (place + 1) * size])
        ]
        before, growing = growing, [number for number in growing if not trees[number].done]
        if not growing or length + 1 == sampling.max_new_tokens:
            break
        if forks:
            decoder.cache.fork(*upload(torch.tensor(forks).T, device))
        if growing != before:
            decoder.keep(torch.tensor([number * size + slot for number in growing for slot in range(size)]))
        tokens = upload(torch.tensor([t.ids[-1] if t else 0 for n in growing for t in trees[n].slots]), device)
        logits, _ = decoder.feed(tokens, torch.ones_like(tokens, dtype=torch.bool))
    return trees
