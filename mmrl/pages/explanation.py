"""What ``mmrl explain`` measures of one completion, and its page."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mmrl.credit import PEPOCredit, PGPOCredit, TokenCredit, VideoKTRCredit, VPPOCredit
from mmrl.pages.tokens import token_texts
from mmrl.pages.writing import data_uris, render
from mmrl.policy.policy import LOGP, PASS_SIGNALS, Policy
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.thumbnails import Preview
from mmrl.samplers import NativeSampler
from mmrl.scaling.ranks import Ranks
from mmrl.signals import BlackenedPatches, Models, ShuffledFrames, ViewLogp
from mmrl.signals.builtin import measure, resolve
from mmrl.signals.teacher import has_teacher, teacher_gap
from mmrl.teachers.roster import Roster
from mmrl.utils.errors import require
from mmrl.utils.formats import FORMAT_VERSION
from mmrl.utils.seeds import derive_seed

# One shuffle may leave in place the very frame that was asked about. Five are all that three frames have.
_ORDERS = 5
# Rounding must not be stretched to full colour, so the darkest shade stands for at least this many nats.
_LEAST_SCALE = 0.05
_SIGNALS = {
    "entropy": ("Entropy", "How unsure the model was"),
    "visual": ("Visual dependence", "Less likely if the image is black"),
    "temporal": ("Temporal dependence", "Less likely if frames are shuffled"),
    "teacher": ("Teacher gap", "Likelier to the teacher, or less so"),
}
_METHODS = {
    "PEPO": "Hidden states like the image's",
    "VideoKTR": "Top 20% on any of three scores",
    "VPPO": "Top 40% when patches go black",
    "PGPO": "More if hiding the image matters",
}


@dataclass
class Explanation:
    """One completion, token by token.

    Attributes:
        prompt: What was asked.
        tokens: The text of each token.
        special: The indices of the tokens that write nothing, and are given by name.
        truncated: Whether the completion was truncated at the length limit.
        signals: Entropy and the two dependences, in nats. None where the model's media cannot be altered. With a
            teacher, also its gap.
        credit: For each method that the model allows, what a token gets if the completion's advantage is 1.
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
        """The HTML. ``given`` says that the completion is the user's, and not the model's."""
        signals = [self._row(*_SIGNALS[name], name, values) for name, values in self.signals.items()]
        credit = [self._row(name, about, "credit", self.credit.get(name)) for name, about in _METHODS.items()]
        sample = self.prompt.sample
        # A prompt's own previews leave frames out, and here there is room for all.
        frames = [
            data_uris(Preview.of(Image.fromarray(frame)))[0] | {"time": time}
            for clip in sample.videos
            for frame, time in zip(clip.frames, clip.times, strict=True)
        ]
        return render(
            "explain.html",
            completion=self,
            model_name=model_name,
            given=given,
            images=frames or [image for preview in self.prompt.previews for image in data_uris(preview)],
            sections={"What each token depends on": signals, "Where each method puts the credit": credit},
        )

    def _row(self, title: str, about: str, kind: str, values: list[float] | None) -> dict[str, Any]:
        note = ""
        if values is None:
            note = "Not measured: this model reads text alone."
        elif kind == "temporal" and not self.prompt.has_order:
            note = f"0 throughout: {'the frames are all alike' if self.prompt.sample.videos else 'there is no video'}."
        low, high = 0.0, max([_LEAST_SCALE, *(values or [])])
        if kind == "teacher" and values:
            high = max(high, -min(values))
            low = -high
        if kind == "credit" and values and min(values) < high:
            low = min(values)  # PEPO's weights are all near 1, and would look alike on a scale from 0
        return {"title": title, "about": about, "kind": kind, "numbers": values, "low": low, "high": high, "note": note}


def completion_ids(adapter: Any, completion: str) -> list[int]:
    """A given completion's tokens, with no EOS token added."""
    for token in adapter.control_tokens:
        require(token not in completion, f"--completion holds {token}, a reserved media token. Take it out.")
    ids = adapter.tokenizer.encode(completion, add_special_tokens=False)
    require(bool(ids), "--completion is empty. Give a text, or leave the option out to have the model write one.")
    return ids


def given_completion(policy: Policy, prompt: Prompt, ids: list[int], sampling: Sampling) -> Rollouts:
    """These tokens as if they had been sampled, with what one pass measures of them."""
    row = torch.tensor([ids], device=policy.device)
    mask = torch.ones_like(row, dtype=torch.bool)
    completion = Rollouts(
        prompts=[prompt], group=row.new_zeros(1), completion_ids=row, completion_mask=mask, sampling=sampling
    )
    completion.signals = policy.measure(completion, PASS_SIGNALS).signals
    return completion


def visual_dependence(policy: Policy, completion: Rollouts) -> Float[Tensor, "batch token"]:
    """The fall in log-prob when every image and frame is black.

    Hiding the vision tokens would also count the words that only need an image to be present, such as "image".
    """
    return completion.signals[LOGP] - ViewLogp(BlackenedPatches(1.0))(completion, Models(policy))


def temporal_dependence(policy: Policy, completion: Rollouts) -> Float[Tensor, "batch token"]:
    """The fall in log-prob when the frames are shuffled, as a mean over a few different orders."""
    view = ShuffledFrames()
    seeds: dict[tuple[tuple[bytes, ...], ...], int] = {}
    for number in range(20 * _ORDERS):  # a short video may have fewer
        seed = derive_seed(completion.sampling.seed, number)
        seeds.setdefault(tuple(medium.digests for medium in view.prompt_of(completion.prompts[0], seed).media), seed)
        if len(seeds) == _ORDERS:
            break
    reseeded = [replace(completion, sampling=replace(completion.sampling, seed=seed)) for seed in seeds.values()]
    return torch.stack([completion.signals[LOGP] - ViewLogp(view)(each, Models(policy)) for each in reseeded]).mean(0)


def _teacher_gap(policy: Policy, completion: Rollouts, teachers: Roster) -> Float[Tensor, "batch token"]:
    teachers.score(completion, policy, Ranks(), lambda _: nullcontext(policy))
    require(
        bool(has_teacher(completion).any()),
        "The teacher did not score the completion. Shorten its hint, or make the media smaller.",
    )
    return teacher_gap(completion)


def explain(
    policy: Policy, prompt: Prompt, sampling: Sampling, ids: list[int] | None = None, teachers: Roster | None = None
) -> Explanation:
    """Measure these tokens, or else the model's own completion, with the views and rules that training uses."""
    if ids is None:
        completion = NativeSampler()(policy, [prompt], sampling, PASS_SIGNALS)
    else:
        completion = given_completion(policy, prompt, ids, sampling)
    completion.set_advantage(torch.ones_like(completion.advantage))
    completion.progress = 1.0  # PEPO phases its weights in over a run
    signals = {"entropy": completion.signals["entropy"][0].tolist(), "visual": None, "temporal": None}
    rules: list[TokenCredit] = [PEPOCredit()]
    if policy.adapter.reads_media:
        signals["visual"] = visual_dependence(policy, completion)[0].tolist()
        signals["temporal"] = temporal_dependence(policy, completion)[0].tolist()
        rules += [VideoKTRCredit(), VPPOCredit(), PGPOCredit()]
    if teachers:
        signals["teacher"] = _teacher_gap(policy, completion, teachers)[0].tolist()
    measure(resolve(need for rule in rules for need in rule.needs).values(), completion, Models(policy))
    # Each rule gets a copy, since one may narrow the loss mask.
    credit = {type(rule).__name__.removesuffix("Credit"): rule(completion.select([0]))[0].tolist() for rule in rules}
    tokens, special = token_texts(policy.adapter.tokenizer, completion.completion_ids[0].tolist())
    return Explanation(prompt, tokens, special, bool(completion.truncated[0]), signals, credit)
