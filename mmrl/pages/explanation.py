"""What ``mmrl explain`` measures of one answer, and its page."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mmrl.credit import PEPOCredit, PGPOCredit, TokenCredit, VideoKTRCredit, VPPOCredit
from mmrl.pages.tokens import token_texts
from mmrl.pages.writing import pictures, render
from mmrl.policy.adapters import FamilyAdapter
from mmrl.policy.policy import LOGP, PASS_SIGNALS, Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.thumbnails import Preview
from mmrl.samplers import NativeSampler
from mmrl.signals import BlackenedPatches, Models, ShuffledFrames, ViewLogp
from mmrl.signals.builtin import measure, resolve
from mmrl.utils.errors import require
from mmrl.utils.formats import FORMAT_VERSION
from mmrl.utils.seeds import derive_seed

# One shuffle may leave in place the very frame that was asked about. Five are all that three frames have.
_ORDERS = 5
# Rounding must not be stretched to full colour, so the darkest shade stands for at least this many nats.
_LEAST_SCALE = 0.05
_SIGNALS = {
    "entropy": ("Entropy", "How unsure the model was"),
    "visual": ("Visual dependence", "Less likely if the picture is black"),
    "temporal": ("Temporal dependence", "Less likely if frames are shuffled"),
}
_METHODS = {
    "PEPO": "Hidden states like the picture's",
    "VideoKTR": "Top 20% on any of three scores",
    "VPPO": "Top 40% when patches go black",
    "PGPO": "More if hiding the picture matters",
}


@dataclass
class Explanation:
    """One answer, token by token.

    Attributes:
        prompt: What was asked.
        tokens: The text of each token.
        special: The places of the tokens that write nothing, and are given by name.
        truncated: Whether the answer was cut off at the length limit.
        signals: Entropy and the two dependences, in nats. None where the model's media cannot be altered.
        credit: For each method that the model allows, what a token gets if the answer's advantage is 1.
    """

    prompt: Prompt
    tokens: list[str]
    special: list[int]
    truncated: bool
    signals: dict[str, list[float] | None]
    credit: dict[str, list[float]]

    def as_json(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "signals": self.signals, "credit": self.credit, "format_version": FORMAT_VERSION}

    def as_page(self, model_name: str, given: bool) -> str:
        """The HTML. ``given`` says that the answer is the user's, and not the model's."""
        signals = [self._row(*_SIGNALS[name], name, values) for name, values in self.signals.items()]
        credit = [self._row(name, about, "credit", self.credit.get(name)) for name, about in _METHODS.items()]
        sample = self.prompt.sample
        # A prompt's own previews leave frames out, and here there is room for all.
        frames = [
            pictures(Preview.of(Image.fromarray(frame)))[0] | {"time": time}
            for clip in sample.videos
            for frame, time in zip(clip.frames, clip.times, strict=True)
        ]
        return render(
            "explain.html",
            answer=self,
            model_name=model_name,
            given=given,
            pictures=frames or [picture for preview in self.prompt.previews for picture in pictures(preview)],
            sections={"What each token depends on": signals, "Where each method puts the credit": credit},
        )

    def _row(self, title: str, about: str, kind: str, values: list[float] | None) -> dict[str, Any]:
        note = ""
        if values is None:
            note = "Not measured: mmrl cannot alter the media of this model family."
        elif kind == "temporal" and not self.prompt.has_order:
            note = f"0 throughout: {'the frames are all alike' if self.prompt.sample.videos else 'there is no clip'}."
        low, high = 0.0, max([_LEAST_SCALE, *(values or [])])
        if kind == "credit" and values and min(values) < high:
            low = min(values)  # PEPO's weights are all near 1, and would look alike on a scale from 0
        return {"title": title, "about": about, "kind": kind, "numbers": values, "low": low, "high": high, "note": note}


def completion_ids(adapter: Any, completion: str) -> list[int]:
    """A given answer's tokens, with no end token added."""
    for token in adapter.control_tokens:
        require(token not in completion, f"--completion holds {token}, which this model keeps for media. Take it out.")
    ids = adapter.tokenizer.encode(completion, add_special_tokens=False)
    require(bool(ids), "--completion is empty. Give an answer, or leave the option out to have the model write one.")
    return ids


def given_completion(policy: Policy, prompt: Prompt, ids: list[int], sampling: Sampling) -> Rollouts:
    """These tokens as if they had been sampled, with what one pass measures of them."""
    row = torch.tensor([ids], device=policy.device)
    mask = torch.ones_like(row, dtype=torch.bool)
    answer = Rollouts(
        prompts=[prompt], group=row.new_zeros(1), completion_ids=row, completion_mask=mask, sampling=sampling
    )
    answer.signals = policy.measure(answer, PASS_SIGNALS).signals
    return answer


def visual_dependence(policy: Policy, answer: Rollouts) -> Float[Tensor, "batch token"]:
    """The fall in log-probability when every image and frame is black.

    Hiding the vision tokens would also count the words that only need there to be a picture, such as "image".
    """
    return answer.signals[LOGP] - ViewLogp(BlackenedPatches(1.0))(answer, Models(policy))


def temporal_dependence(policy: Policy, answer: Rollouts) -> Float[Tensor, "batch token"]:
    """The fall in log-probability when the frames are shuffled, as a mean over a few different orders."""
    view = ShuffledFrames()
    seeds: dict[tuple[tuple[bytes, ...], ...], int] = {}
    for number in range(20 * _ORDERS):  # a short clip may have fewer
        seed = derive_seed(answer.sampling.seed, number)
        seeds.setdefault(tuple(medium.digests for medium in view.prompt_of(answer.prompts[0], seed).media), seed)
        if len(seeds) == _ORDERS:
            break
    reseeded = [replace(answer, sampling=replace(answer.sampling, seed=seed)) for seed in seeds.values()]
    return torch.stack([answer.signals[LOGP] - ViewLogp(view)(each, Models(policy)) for each in reseeded]).mean(dim=0)


def explain(policy: Policy, prompt: Prompt, sampling: Sampling, ids: list[int] | None = None) -> Explanation:
    """Measure these tokens, or else the model's own answer, with the views and rules that training uses."""
    if ids is None:
        answer = NativeSampler()(policy, [prompt], sampling, PASS_SIGNALS)
    else:
        answer = given_completion(policy, prompt, ids, sampling)
    answer.set_advantage(torch.ones_like(answer.advantage))
    answer.progress = 1.0  # PEPO phases its weights in over a run
    signals = {"entropy": answer.signals["entropy"][0].tolist(), "visual": None, "temporal": None}
    rules: list[TokenCredit] = [PEPOCredit()]
    if isinstance(policy.adapter, FamilyAdapter):
        signals["visual"] = visual_dependence(policy, answer)[0].tolist()
        signals["temporal"] = temporal_dependence(policy, answer)[0].tolist()
        rules += [VideoKTRCredit(), VPPOCredit(), PGPOCredit()]
    measure(resolve(need for rule in rules for need in rule.needs).values(), answer, Models(policy))
    # Each rule gets a copy, since one may narrow the loss mask.
    credit = {type(rule).__name__.removesuffix("Credit"): rule(answer.select([0]))[0].tolist() for rule in rules}
    tokens, special = token_texts(policy.adapter.tokenizer, answer.completion_ids[0].tolist())
    return Explanation(prompt, tokens, special, bool(answer.truncated[0]), signals, credit)
