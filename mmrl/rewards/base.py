"""The base class of rewards, and the completion that they score."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmrl.records.episode import Episode
from mmrl.records.sample import Sample
from mmrl.rewards.runtime.async_calls import call_each, is_async
from mmrl.rewards.score import Score
from mmrl.utils.arguments import KeepsArguments
from mmrl.utils.errors import require


@dataclass
class Completion:
    """One completion, as a reward sees it.

    Attributes:
        text: ``prefill``, then the decoded completion. Of special tokens it has only tags, such as ``<think>``.
        sample: The record that its prompt came from.
        ids: The sampled token ids.
        prompt: The prompt, after the chat template, up to where ``text`` starts.
        truncated: Whether it reached the length limit without an EOS token.
        max_new_tokens: That limit.
        group: The same for all completions of one prompt in this batch.
        step: How many updates the run has done.
        progress: The share of the run's updates that are done. 0 if the run has no set length.
        original_size: The width and height of the prompt's first image or video, upright.
        resized_size: Its width and height as the model saw it. None if it was split into tiles, or is not known.
        thumbnails: A small JPEG of each image, and of a few frames of each video.
        prefill: The start of ``text`` that was not sampled: a ``<think>`` that the template opened, and any prefix.
        episode: With tools, all its turns. Then ``text`` is the last alone, and is empty if that gave no answer.
    """

    text: str
    sample: Sample
    ids: list[int] = field(default_factory=list)
    prompt: str = ""
    truncated: bool = False
    max_new_tokens: int | None = None
    group: int = 0
    step: int = 0
    progress: float = 0.0
    original_size: tuple[int, int] | None = None
    resized_size: tuple[int, int] | None = None
    thumbnails: list[bytes] = field(default_factory=list, repr=False)
    prefill: str = ""
    episode: Episode | None = None

    def _without_media(self) -> "Completion":
        return replace(self, sample=replace(self.sample, images=[], videos=[]), thumbnails=[])


class Reward(KeepsArguments):
    """Override ``score`` to score one completion at a time, sync or async, or ``__call__`` to score a batch.

    Args:
        weight: A completion's reward is the sum of each score times its weight.
        name: Its key in the logs. The default comes from the class: ``ExactAnswer`` is ``exact_answer``.
        timeout: Seconds for one completion. Above 0, a copy of the reward runs in a subprocess that can be killed.

    Attributes:
        judges_answer: Whether a score of 1 means that the final answer is right, so that pass@k can use it.
        scores_tokens: Whether it may score spans or tokens. A credit rule that needs them rejects a run without any.
    """

    judges_answer = True
    scores_tokens = True
    _has_total = True
    _needs_episodes = False
    _scores_each_alone = False  # though it takes a batch

    def __init__(self, weight: float = 1.0, name: str | None = None, timeout: float = 0.0) -> None:
        require(math.isfinite(weight), f"A reward's weight must be a finite number, got {weight}.")
        require(0 <= timeout < 1e6, f"A reward's timeout must be in seconds, or 0 for no limit, got {timeout}.")
        self.weight = weight
        self._timeout = timeout
        self.name = name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def score(self, completion: Completion) -> float | Score | None:
        """The score of one completion, or None if this reward does not apply to it."""
        raise NotImplementedError(f"{type(self).__name__} must define score or __call__")

    def __call__(self, completions: Sequence[Completion]) -> Sequence[Any]:
        """One score, or None, for each completion."""
        return call_each(self.score, completions)

    def take_counts(self) -> dict[str, float]:
        """Counts to log, such as timeouts, since the last call."""
        return {}

    def close(self) -> None:
        """Release any process or connection. The reward may be used again afterwards."""

    def _load(self) -> None:
        """Import and check a user's code, in the process that will run it."""

    def _takes_batch(self) -> bool:
        """Whether it must be called with a whole batch."""
        return type(self).__call__ is not Reward.__call__ or is_async(self.score)

    def _may_compare(self) -> bool:
        """Whether a score may depend on the other completions of the call."""
        return self._takes_batch() and type(self).__call__ is not Reward.__call__ and not self._scores_each_alone

    def _always_applies(self) -> bool:
        """Whether None from it means that it failed, so that the completion's worth is not known."""
        return False

    def _reads_media(self) -> bool:
        """Whether the media are worth copying to its subprocess."""
        return True
