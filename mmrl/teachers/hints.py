"""Text that the teacher alone reads. It follows the question, so the media need not be prepared again."""

import os
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self

import torch
from jinja2 import StrictUndefined, TemplateSyntaxError, UndefinedError, meta
from jinja2.sandbox import SandboxedEnvironment
from torch.nn.functional import pad

from mmrl.policy.adapters import Adapter
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Sample
from mmrl.rewards.base import Completion
from mmrl.rewards.extract import given_answer
from mmrl.rewards.runtime.loading import UserFunction
from mmrl.utils.errors import ConfigError, MMRLError, RecordError, brief, require
from mmrl.utils.seeds import derive_seed

_JINJA = SandboxedEnvironment(undefined=StrictUndefined)
_OF_COMPLETIONS = {"completion", "sibling"}


class Hint:
    """Makes that text from a template or a function. A completion for which it gives none has no teacher."""

    def __init__(self, template: str | None, function: Any) -> None:
        require(not (template and function), "hint and hint_function both give the teacher's hint. Set one of them.")
        self.template = template
        self.function = UserFunction(function, "hint", "the teacher's hint_function") if function else None
        self.wrong_sibling: int | None = None
        self.turn: int | str = "episode"
        self._written: dict[Any, Any] = {}  # shared with its copies, so that the function runs once for a completion
        try:
            self.variables = meta.find_undeclared_variables(_JINJA.parse(template or ""))
        except TemplateSyntaxError as error:
            raise ConfigError(f"The teacher's hint is not valid Jinja ({brief(error)}). Correct it.") from error

    @property
    def reads_sibling(self) -> bool:
        return "sibling" in self.variables

    def with_wrong_sibling(self, number: int) -> Self:
        """The same template, in which ``sibling`` is one of the group's incorrect completions, counted from 0."""
        other = copy(self)
        other.wrong_sibling = number
        return other

    def for_turn(self, number: int) -> Self:
        """The same function, of whose dict it takes this turn's entry."""
        other = copy(self)
        other.turn = number
        return other

    def applies_to(self, sample: Sample) -> bool:
        """Whether the record has all that the template reads."""
        return not self.template or self._render(sample, dict.fromkeys(_OF_COMPLETIONS, "text")) is not None

    def __call__(self, group: Sequence[Completion], correct: Sequence[bool], seed: int) -> list[str | None]:
        """The text for each completion of one prompt."""
        if self.function:
            if self.turn == "episode":
                if self._written.get("step") != group[0].step:
                    self._written.clear()
                self._written |= {"step": group[0].step, seed: [self._called(each) for each in group]}
            return [(each.get(self.turn) or "").strip() or None for each in self._written[seed]]
        if not self.variables & _OF_COMPLETIONS:
            return [self._render(group[0].sample, {})] * len(group)
        # One order for the whole group, so that most completions get the same sibling, and share a pass over it.
        others = sorted(self._candidates(group, correct), key=lambda text: derive_seed(seed, text))
        texts = []
        for each in group:
            siblings = [text for text in others if text != each.text or sum(c.text == text for c in group) > 1]
            sibling = siblings[self.wrong_sibling or 0 :][:1]
            text = self._render(each.sample, {"completion": each.text, "sibling": "".join(sibling)})
            # What a template falls back on, such as the solution, stands for a right sibling alone.
            texts.append(text if sibling or self.wrong_sibling is None else None)
        return texts

    def _candidates(self, group: Sequence[Completion], correct: Sequence[bool]) -> set[str]:
        if self.wrong_sibling is None:
            return {each.text for each, right in zip(group, correct, strict=True) if right}
        wrong = [each for each, right in zip(group, correct, strict=True) if not right]
        return {each.text for each in wrong if not each.truncated and given_answer(each).strip()}

    def _render(self, sample: Sample, own: dict[str, str]) -> str | None:
        response = sample.responses[0].text if sample.responses else None
        values = {"question": sample.question, "response": response} | sample.columns | {"answer": sample.answer} | own
        given = {name: values[name] for name in self.variables & values.keys() if not _is_empty(values[name])}
        try:
            with suppress(UndefinedError):
                return _JINJA.from_string(self.template or "").render(given).strip() or None
        except Exception as error:
            raise ConfigError(f"{sample.where}: the teacher's hint failed ({brief(error)}). Correct it.") from error
        return None

    def _called(self, completion: Completion) -> dict[int | str, str | None]:
        assert self.function is not None
        function, where = self.function.load()[0], f"{completion.sample.where}: the hint {self.function.name}"
        try:
            text = function(completion)
        except Exception as error:
            raise MMRLError(f"{where} raised {brief(error)}. Fix the function.") from error
        texts = text if isinstance(text, dict) else {"episode": text}
        for each in texts.values():
            require(
                each is None or isinstance(each, str), f"{where} gave a {type(each).__name__}. Return text, or None."
            )
        return texts


def _is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str | list) and not len(value))


def with_hint(prompt: Prompt, hint: str, adapter: Adapter) -> Prompt:
    """The prompt with this text at the end of its last question."""
    for token in adapter.control_tokens:
        hint = hint.replace(token, "")
    messages = list(prompt.sample.messages)
    begun = messages[-1]["role"] == "assistant"
    asked = messages[-1 - begun]
    content = list(asked["content"])
    # In one part with the question, since some templates trim each part.
    question = content.pop()["text"] if content and content[-1]["type"] == "text" else ""
    messages[-1 - begun] = {**asked, "content": [*content, {"type": "text", "text": f"{question}\n\n{hint}"}]}
    text = adapter.render_prompt(replace(prompt.sample, messages=messages))
    old, new = adapter.tokenizer([prompt.text, text], add_special_tokens=False)["input_ids"]
    same = len(os.path.commonprefix([old, new]))  # noqa: RUF071 (ids, not paths)
    kept = len(prompt) - len(old[same:])
    if prompt.ids[kept:].tolist() != old[same:] or prompt.vision_mask[kept:].any():
        raise RecordError(f"{prompt.sample.where}: the chat template puts a hint ahead of the media. Use no hint.")
    tail = torch.tensor(new[same:], dtype=torch.long)
    positions = int(prompt.positions[:, :kept].max()) + 1 + torch.arange(len(tail))
    return replace(
        prompt,
        sample=replace(prompt.sample, messages=messages),
        text=text,
        ids=torch.cat([prompt.ids[:kept], tail]),
        vision_mask=pad(prompt.vision_mask[:kept], (0, len(tail))),
        positions=torch.cat([prompt.positions[:, :kept], positions.expand(len(prompt.positions), -1)], dim=1),
    )
