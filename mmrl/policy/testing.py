"""Checks a family's adapter against the model's own forward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from mmrl.policy.adapters import Adapter
from mmrl.policy.loading import load_adapter, load_policy
from mmrl.policy.policy import SIMILARITY, Policy, PolicyOptions
from mmrl.records.clip import Clip
from mmrl.records.rollouts import Rollouts, Sampling
from mmrl.records.sample import Sample

__all__ = ["check_adapter"]

_LENGTHS = (6, 1, 4)


def check_adapter(
    model_name: str, processor_kwargs: dict[str, Any] | None = None, tolerance: float = 1e-4
) -> dict[str, float]:
    """Raise an ``AssertionError`` unless the path that this model gets agrees with the plain path.

    It runs on the CPU in float32 and holds two copies of the model with their gradients, so give it a tiny one. The
    prompts have unequal lengths, with no image, one and two, and a video if the processor reads video.

    Args:
        model_name: A model's folder or Hub id. Its adapter must be in ``ADAPTERS``.
        processor_kwargs: Settings for its processor.
        tolerance: The largest error that passes: absolute for log-probs and similarity, and relative for gradients.

    Returns:
        The error that each comparison found.
    """
    adapter = load_adapter(model_name, processor_kwargs)
    fast = load_policy(model_name, adapter, PolicyOptions(freeze_vision=False), torch.float32)
    if fast.path_name == "plain":
        raise AssertionError(f"{adapter.config.model_type} models take the plain path. Add the adapter to ADAPTERS.")
    plain = load_policy(model_name, adapter, PolicyOptions(freeze_vision=False, share_prefix=False), torch.float32)
    rollouts = _rollouts(adapter, _samples(adapter))
    (logp, similarity, gradients), (own_logp, own_similarity, own_gradients) = (
        _scored(policy, rollouts) for policy in (fast, plain)
    )
    errors = {"log-probs": _gap(logp, own_logp), "visual similarity": _gap(similarity, own_similarity)}
    for part, expected in own_gradients.items():
        errors[f"gradient of the {part}"] = float((gradients[part] - expected).norm() / expected.norm())
    # The last of each group stays, while those ahead of it get other tokens.
    kept = torch.arange(len(rollouts)) % len(_LENGTHS) == len(_LENGTHS) - 1
    others = replace(
        rollouts, completion_ids=rollouts.completion_ids.where(kept[:, None], rollouts.completion_ids[0, 0])
    )
    errors["independence from siblings"] = _gap(fast.measure(others).logp[kept], logp[kept])
    errors["decoding"] = _gap(_decoded(fast, rollouts) * rollouts.completion_mask, own_logp)
    if adapter.reads_media:
        errors["the processor's own inputs"] = _processor_error(plain, rollouts, own_logp)
    if failed := [f"{name} ({error:.2g})" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(
            f"{type(adapter).__name__}, on the {fast.path_name} path, is off by more than {tolerance} in: "
            f"{', '.join(failed)}."
        )
    return errors


def _samples(adapter: Adapter) -> list[Sample]:
    random = np.random.default_rng(0)

    def pixels(*shape: int) -> np.ndarray:
        return random.integers(0, 256, (*shape, 3), dtype=np.uint8)

    def sample(text: str, images: Sequence[Image.Image] = (), clips: Sequence[Clip] = ()) -> Sample:
        marks = [{"type": "image"}] * len(images) + [{"type": "video"}] * len(clips)
        content = [*marks[:1], {"type": "text", "text": text}, *marks[1:]]
        return Sample([{"role": "user", "content": content}], list(images), list(clips))

    samples = [sample("Name a colour."), sample("Which number comes after seven, and which before it?")]
    if adapter.reads_media:
        wide, tall, square = (Image.fromarray(pixels(*shape)) for shape in [(56, 84), (112, 56), (64, 64)])
        samples[:1] = [sample("What is this?", [wide]), sample("Compare them.", [tall, square])]
        if getattr(adapter.processor, "video_processor", None) is not None:
            samples.append(sample("What happens?", clips=[Clip(pixels(4, 64, 96), [0, 0.5, 1, 1.5])]))
            samples.append(sample("Is this in it?", [wide], [Clip(pixels(3, 64, 64), [0, 1.3, 2.6])]))
    return samples


def _rollouts(adapter: Adapter, samples: Sequence[Sample]) -> Rollouts:
    words = torch.tensor(
        adapter.tokenizer.encode("the quick brown fox jumps over a lazy dog", add_special_tokens=False)
    )
    lengths = torch.tensor(_LENGTHS).repeat(len(samples))
    chosen = torch.randint(len(words), (len(lengths), max(_LENGTHS)), generator=torch.Generator().manual_seed(0))
    return Rollouts(
        prompts=[adapter.prepare(each, each.images, each.videos) for each in samples],
        group=torch.arange(len(samples)).repeat_interleave(len(_LENGTHS)),
        completion_ids=words[chosen],
        completion_mask=torch.arange(max(_LENGTHS)) < lengths[:, None],
        sampling=Sampling(group_size=len(_LENGTHS), max_new_tokens=max(_LENGTHS)),
    )


def _scored(policy: Policy, rollouts: Rollouts) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Log-probs, similarity and gradients. The vision encoder's is apart, or the language model's could drown it."""
    scores = policy.score(rollouts, [SIMILARITY])
    (scores.logp * torch.randn(scores.logp.shape, generator=torch.Generator().manual_seed(1))).sum().backward()
    language = {*policy.model.get_decoder().parameters(), *policy.model.get_output_embeddings().parameters()}
    parts: dict[str, list[Tensor]] = {}
    for weight in policy.parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        parts.setdefault("language model" if weight in language else "vision encoder", []).append(gradient.flatten())
    return scores.logp.detach(), scores.signals[SIMILARITY], {name: torch.cat(each) for name, each in parts.items()}


@torch.no_grad()
def _decoded(policy: Policy, rollouts: Rollouts) -> Float[Tensor, "batch token"]:
    """The log-probs that a sampler would see on its way through these completions."""
    decoder = policy.decoder(rollouts.prompts, rollouts.sampling, similarity=False)
    logits, live, columns = decoder.logits, torch.ones(len(rollouts), dtype=torch.bool), []
    for tokens in rollouts.completion_ids.T:
        columns.append(policy.vocabulary(logits, live, 1.0).gather(1, tokens[:, None]))
        logits, _ = decoder.feed(tokens, live)
    return torch.cat(columns, dim=1)


def _processor_error(plain: Policy, rollouts: Rollouts, logp: Float[Tensor, "batch token"]) -> float:
    """The gap to a model with no adapter. Videos are left out: an adapter may resize and time them its own way."""
    bare = Adapter(plain.adapter.processor, plain.adapter.config, plain.adapter.processor_kwargs)
    rows = [own[0] for index, own in rollouts.groups().items() if not rollouts.prompts[index].sample.videos]
    prompts = [p if p.sample.videos else bare.prepare(p.sample, p.sample.images) for p in rollouts.prompts]
    found = Policy(plain.model, bare, plain.options).measure(replace(rollouts, prompts=prompts).select(rows))
    return _gap(found.logp, logp[rows])


def _gap(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max())
