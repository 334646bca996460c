"""The one record that carries sampled completions from the sampler to the loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mmrl.records.episode import Episode
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.utils.devices import upload
from mmrl.utils.tally import Tally


@dataclass
class Sampling:
    """How completions are sampled. Every later pass scores them under the same distribution.

    Attributes:
        group_size: Completions per prompt.
        temperature: Divides the logits. 0 is greedy, and scores at 1.
        max_new_tokens: A completion is truncated at this length.
        min_new_tokens: EOS tokens are banned until a completion is this long.
        seed: Together with the record and the completion's number, this fixes every random choice.
        recorded: Whether a dataset gave the completions. Then no token is banned in scoring them.
        observation_tokens: With tools, the most tokens that an episode reads between its turns.
        observation_media: And the most images and videos.
    """

    group_size: int = 1
    temperature: float = 1.0
    max_new_tokens: int = 512
    min_new_tokens: int = 0
    seed: int = 0
    recorded: bool = False
    observation_tokens: int = 0
    observation_media: int = 0


# The fields that hold an object for each row, or else are empty, and what stands in for a row that has none.
_PER_ROW: dict[str, Any] = {"texts": "", "inserts": (), "episodes": None, "kinds": ""}


def _unset() -> Tensor:
    return torch.empty(0)


@dataclass(kw_only=True)
class Rollouts:
    """Completions, one to a row and padded on the right, with all that is known of them so far.

    Per-token values are float32, carry no gradient, and are 0 on padding.

    Attributes:
        prompts: The prompts.
        group: For each completion, the index of its prompt.
        completion_ids: The sampled ids, the EOS token included.
        completion_mask: True on a completion's tokens.
        sampled: The same, but False on the tokens that a source gave, such as a hint.
        loss_mask: True on the tokens that the loss covers.
        truncated: Whether the completion was truncated at the length limit.
        texts: The decoded completions, without special tokens.
        sampling: How the completions were sampled.
        inserts: For each completion, the observations between its turns, which only a pass of the model splices in.
        episodes: With tools or an environment, what happened in each completion. Otherwise None for each.
        kinds: For each completion, how a source made it, such as "noisy". Empty for a plain one.
        rescored: Whether the policy did not sample it, after its prompt. One pass then replaces its log-probs.
        counted: Whether its reward enters its group's mean and standard deviation.
        trained: Whether it is kept once the advantages are set.
        version: How many updates the weights that sampled it had had.
        sampler_logp: Log-prob of each token, as the sampler gave it.
        old_logp: The same under the policy before it learns from these completions.
        rewards: Each reward by name, unweighted. NaN where it does not apply.
        reward: Their weighted sum. NaN where none applies.
        token_rewards: For each reward that scored spans or tokens, by its name, what each token got.
        accuracy: The score of the reward that judges the answer, or else ``reward``.
        correct: Whether the completion counts as correct, as in pass@k.
        advantage: One advantage for each completion.
        token_advantage: One for each token. It starts as ``advantage``, and each credit rule replaces it.
        signals: Per-token measures by name.
        step: How many updates the run has done.
        progress: The share of the run's updates that are done. 0 if the run has no set length.
        first_update: Whether the policy has yet to learn from these completions.
    """

    prompts: list[Prompt]
    group: Int[Tensor, "batch"]
    completion_ids: Int[Tensor, "batch token"]
    completion_mask: Bool[Tensor, "batch token"]
    loss_mask: Bool[Tensor, "batch token"] = field(default_factory=_unset)
    truncated: Bool[Tensor, "batch"] = field(default_factory=_unset)
    texts: list[str] = field(default_factory=list)
    sampling: Sampling = field(default_factory=Sampling)
    inserts: list[tuple[Insert, ...]] = field(default_factory=list)
    episodes: list[Episode | None] = field(default_factory=list)
    sampled: Bool[Tensor, "batch token"] = field(default_factory=_unset)
    kinds: list[str] = field(default_factory=list)
    rescored: Bool[Tensor, "batch"] = field(default_factory=_unset)
    counted: Bool[Tensor, "batch"] = field(default_factory=_unset)
    trained: Bool[Tensor, "batch"] = field(default_factory=_unset)
    version: Int[Tensor, "batch"] = field(default_factory=_unset)
    sampler_logp: Float[Tensor, "batch token"] = field(default_factory=_unset)
    old_logp: Float[Tensor, "batch token"] = field(default_factory=_unset)
    rewards: dict[str, Float[Tensor, "batch"]] = field(default_factory=dict)
    reward: Float[Tensor, "batch"] = field(default_factory=_unset)
    token_rewards: dict[str, Float[Tensor, "batch token"]] = field(default_factory=dict)
    accuracy: Float[Tensor, "batch"] = field(default_factory=_unset)
    correct: Bool[Tensor, "batch"] = field(default_factory=_unset)
    advantage: Float[Tensor, "batch"] = field(default_factory=_unset)
    token_advantage: Float[Tensor, "batch token"] = field(default_factory=_unset)
    signals: dict[str, Float[Tensor, "batch token"]] = field(default_factory=dict)
    step: int = 0
    progress: float = 0.0
    first_update: bool = True
    _rewarded: Bool[Tensor, "batch"] = field(default_factory=_unset, repr=False)
    _tally: Tally = field(default_factory=Tally, repr=False)

    def __post_init__(self) -> None:
        blank = torch.zeros_like(self.completion_mask, dtype=torch.float32)
        per_row = blank.new_zeros(len(self))
        for name, nothing in _PER_ROW.items():
            own = getattr(self, name)
            setattr(self, name, own if any(own) or len(own) == len(self) else [nothing] * len(self))
        for name, default in [
            ("loss_mask", self.completion_mask),
            ("truncated", per_row.bool()),
            ("rescored", per_row.bool()),
            ("counted", ~per_row.bool()),
            ("trained", ~per_row.bool()),
            ("version", per_row.long()),
            ("_rewarded", per_row.bool()),
            ("correct", per_row.bool()),
            ("sampler_logp", blank),
            ("old_logp", blank),
            ("reward", per_row),
            ("accuracy", per_row),
            ("advantage", per_row),
        ]:
            if getattr(self, name).shape == (0,):
                setattr(self, name, default.clone())
        if self.sampled.shape != self.completion_mask.shape:  # also after `replace` has changed the width
            self.sampled = self.completion_mask.clone()
        if self.token_advantage.shape == (0,):
            self.set_advantage(self.advantage)

    @classmethod
    def empty(cls, sampling: Sampling, device: torch.device) -> "Rollouts":
        """No completions, as a rank has when all its records were skipped."""
        ids = torch.zeros(0, 1, dtype=torch.long, device=device)
        return cls(prompts=[], group=ids[:, 0], completion_ids=ids, completion_mask=ids.bool(), sampling=sampling)

    def __len__(self) -> int:
        return len(self.group)

    @property
    def lengths(self) -> Int[Tensor, "batch"]:
        """How many tokens each completion has."""
        return self.completion_mask.sum(dim=1)

    @property
    def turn(self) -> Int[Tensor, "batch token"]:
        """Each token's turn, counted from 0. Padding has the last turn's."""
        starts = torch.zeros(self.completion_mask.shape, dtype=torch.long)
        for row, inserts in enumerate(self.inserts):
            for insert in inserts:
                starts[row, insert.at] = insert.at > 0
        return upload(starts.cumsum(dim=1), self.group.device)

    def read_lengths(self) -> list[int]:
        """For each completion, the tokens that a pass runs after the prompt: its own and its observations'."""
        pairs = zip(self.lengths.tolist(), self.inserts, strict=True)
        return [length + sum(len(insert.context) for insert in inserts) for length, inserts in pairs]

    @property
    def has_media(self) -> Bool[Tensor, "batch"]:
        """False for a completion that has read text alone."""
        flags = [bool(prompt.vision_mask.any()) for prompt in self.prompts]
        found = torch.tensor(flags, dtype=torch.bool, device=self.group.device)[self.group]
        if any(self.inserts):
            found |= found.new_tensor([any(each.context.media for each in own) for own in self.inserts])
        return found

    def log(self, name: str, values: Float[Tensor, "*shape"] | float) -> None:
        """Log ``train/<name>``: the mean of all the values given for it in this step, on all ranks."""
        self._tally.mean(f"train/{name}", values)

    def set_advantage(self, advantage: Float[Tensor, "batch"]) -> None:
        """Set each completion's advantage, and give it to every one of its tokens."""
        self.advantage = advantage
        self.token_advantage = advantage[:, None] * self.completion_mask

    def groups(self) -> dict[int, list[int]]:
        """The rows of each prompt, by the prompt's index."""
        rows: dict[int, list[int]] = {}
        for row, prompt in enumerate(self.group.tolist()):
            rows.setdefault(prompt, []).append(row)
        return rows

    def select(self, rows: Sequence[int]) -> "Rollouts":
        """A copy with these rows alone. ``prompts`` stays whole, so ``group`` keeps its meaning."""
        index = torch.tensor(rows, dtype=torch.long, device=self.group.device)
        listed = {name: [getattr(self, name)[row] for row in rows] for name in _PER_ROW}
        return self._map(lambda values: values[index], **listed)

    def to(self, device: torch.device | str) -> "Rollouts":
        """The same completions on another device."""
        return self._map(lambda values: values.to(device))

    def _map(self, change: Callable[[Tensor], Tensor], **changes: Any) -> "Rollouts":
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                changes[name] = change(value)
            elif isinstance(value, dict):
                changes[name] = {key: change(tensor) for key, tensor in value.items()}
        return replace(self, **changes)


def concatenate(parts: Sequence[Rollouts]) -> Rollouts:
    """The completions of all the parts, with only the prompts that have any. The first part gives the settings."""
    parts = [part for part in parts if len(part)] or parts[:1]
    width = max(part.completion_ids.shape[1] for part in parts)

    def stack(tensors: list[Tensor | None], missing: float = 0) -> Tensor:
        like = next(tensor for tensor in tensors if tensor is not None)
        shape = (width, *like.shape[2:]) if like.ndim > 1 else ()
        padded = [like.new_full((len(part), *shape), missing) for part in parts]
        for rows, tensor in zip(padded, tensors, strict=True):
            if tensor is not None:
                rows[tuple(map(slice, tensor.shape))] = tensor
        return torch.cat(padded)

    changes: dict[str, Any] = {}
    for name, value in vars(parts[0]).items():
        values = [getattr(part, name) for part in parts]
        if isinstance(value, Tensor):
            changes[name] = stack(values)
        elif isinstance(value, dict):
            keys = dict.fromkeys(key for each in values for key in each)
            missing = torch.nan if name == "rewards" else 0
            changes[name] = {key: stack([each.get(key) for each in values], missing) for key in keys}
    prompts: list[Prompt] = []
    groups = []
    for part in parts:
        used, group = part.group.unique(return_inverse=True)
        groups.append(group + len(prompts))
        prompts += [part.prompts[index] for index in used.tolist()]
    changes |= {"prompts": prompts, "group": torch.cat(groups)}
    changes |= {name: [each for part in parts for each in getattr(part, name)] for name in _PER_ROW}
    return replace(parts[0], **changes)
