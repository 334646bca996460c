"""The few completions that a report keeps of a step, as plain values that a checkpoint can hold."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from mmrl.pages.tokens import token_texts
from mmrl.pages.writing import data_uris
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.records.rollouts import Rollouts
from mmrl.signals.teacher import teacher_gap

Excerpt = dict[str, Any]

MOST_COMPLETIONS = 4
MOST_TOKENS = 1000
_MOST_MEDIA = 3
_MOST_CHARACTERS = 1500


def of_training(rollouts: Rollouts, tokenizer: Any, count: int) -> list[Excerpt]:
    """Some groups. Those with images on this rank come first, and of them those that have credit to show."""
    credited = rollouts.token_advantage.any(dim=1).tolist()
    groups = rollouts.groups()
    order = sorted(groups, key=lambda i: (rollouts.prompts[i].remote, not any(credited[row] for row in groups[i])))
    return [_group(rollouts, index, groups[index], tokenizer, True) for index in order[:count]]


def of_evaluation(rollouts: Rollouts, tokenizer: Any, count: int) -> list[Excerpt]:
    """The first groups, which are the same at each validation."""
    groups = list(rollouts.groups().items())[:count]
    return [_group(rollouts, index, rows, tokenizer, False) for index, rows in groups]


def of_prediction(prompt: Prompt, completions: Sequence[str]) -> Excerpt:
    """Completions that come as text alone."""
    shown = [{"text": _shortened(text)} for text in completions[:MOST_COMPLETIONS]]
    return _question(prompt) | {"answers": shown, "sampled": len(completions)}


def _question(prompt: Prompt) -> Excerpt:
    sample = prompt.sample
    return {
        "id": _shortened(str(sample.id)),
        "question": _shortened(sample.question),
        "reference": None if sample.answer is None else _shortened(str(sample.answer)),
        "pictures": [image for preview in prompt.previews[:_MOST_MEDIA] for image in data_uris(preview)],
        "more_media": len(sample.images) + len(sample.videos) - len(prompt.previews[:_MOST_MEDIA]),
    }


def _group(rollouts: Rollouts, index: int, rows: list[int], tokenizer: Any, credited: bool) -> Excerpt:
    """Distinct completions, spread from the best to the worst."""
    rewards = rollouts.reward.nan_to_num(-float("inf")).tolist()
    alike: dict[tuple[Any, ...], list[int]] = {}
    for row in sorted(rows, key=lambda row: -rewards[row]):
        alike.setdefault((rollouts.texts[row], rewards[row], *(each.key for each in rollouts.inserts[row])), []).append(
            row
        )
    kinds = list(alike.values())
    places = sorted({round(place * (len(kinds) - 1) / (MOST_COMPLETIONS - 1)) for place in range(MOST_COMPLETIONS)})
    shown = [_completion(rollouts, kinds[i][0], tokenizer, credited) | {"times": len(kinds[i])} for i in places]
    return _question(rollouts.prompts[index]) | {"answers": shown, "sampled": len(rows)}


def _completion(rollouts: Rollouts, row: int, tokenizer: Any, credited: bool) -> dict[str, Any]:
    length = int(rollouts.lengths[row])
    tokens, special = token_texts(tokenizer, rollouts.completion_ids[row, :length].tolist())
    left_out, half = max(0, length - MOST_TOKENS), MOST_TOKENS // 2
    kept = [place for place in range(length) if not half <= place < half + left_out]
    per_token = {"entropy": rollouts.signals.get("entropy"), "dependence": rollouts.signals.get("tool_dependence")}
    episode, inserts = rollouts.episodes[row], rollouts.inserts[row]
    if credited:
        per_token |= {"credit": rollouts.token_advantage * rollouts.loss_mask, "learns": rollouts.loss_mask}
        if "teacher_logp" in rollouts.signals and rollouts.signals["teacher_mask"][row].any():
            per_token["gap"] = teacher_gap(rollouts)
    return {
        "tokens": [tokens[place] for place in kept],
        "special": [kept.index(place) for place in special if not half <= place < half + left_out],
        "left_out": left_out,
        "observations": [_observation(each, bisect_left(kept, each.at), tokenizer) for each in inserts],
        "kind": rollouts.kinds[row],
        "end": episode and episode.end,
        "truncated": bool(rollouts.truncated[row]),
        "reward": rollouts.reward[row].item(),
        "advantage": rollouts.advantage[row].item() if credited else None,
        **{name: values[row, kept].tolist() for name, values in per_token.items() if values is not None},
    }


def _observation(insert: Insert, at: int, tokenizer: Any) -> dict[str, Any]:
    context = insert.context
    ids = context.ids[slice(*insert.content)] if insert.at else context.ids
    text = _shortened(tokenizer.decode(ids.tolist(), skip_special_tokens=True).strip())
    pictures = [image for preview in context.previews[:_MOST_MEDIA] for image in data_uris(preview)]
    return {
        "at": at,
        "text": text,
        "pictures": pictures,
        "more_media": len(context.media) - len(context.previews[:_MOST_MEDIA]),
    }


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
