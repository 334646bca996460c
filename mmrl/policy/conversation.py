"""How one model's chat template lists tools, and writes what comes between two of the model's turns."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from PIL.Image import Image

from mmrl.policy.adapters import Adapter
from mmrl.policy.adapters.base import with_time_notes
from mmrl.records.clip import Clip
from mmrl.records.insert import Insert
from mmrl.records.prompt import Prompt
from mmrl.records.sample import Message, Sample
from mmrl.utils.errors import RecordError, brief, require

Schema = dict[str, Any]

_MARK, _OTHER_MARK = "mmrl7mark", "mmrl7other"
_HERMES = (
    "You can call these tools:\n<tools>\n{}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": NAME, "arguments": ARGUMENTS}}\n</tool_call>'
)
_PROBE = {"name": _MARK, "description": "-", "parameters": {"type": "object", "properties": {}}}


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": [text_part(text)]}


class Conversation:
    """It holds no tool, so loader workers can use it.

    Args:
        adapter: The model's.
        schemas: Those of the tools on offer, by the name of a record's environment, or under None for all records.
    """

    def __init__(self, adapter: Adapter, schemas: Mapping[str | None, Sequence[Schema]]) -> None:
        self.adapter = adapter
        self.schemas = schemas

    def environment_of(self, sample: Sample) -> str | None:
        """The key of its schemas. TRL and DeepEyes each have a column for it."""
        name = sample.columns.get("environment") or sample.columns.get("env_name") or None
        if list(self.schemas) == [None]:
            return None
        if name is None:
            if self.schemas.get(None) or sample.columns.keys() & {"environment", "env_name"}:
                return None
            raise RecordError(
                f"{sample.where}: it names no environment. Give it an `environment` column, with one of "
                f"{', '.join(filter(None, self.schemas))}."
            )
        if str(name) not in self.schemas:
            raise RecordError(
                f"{sample.where}: its environment is {name!r:.80}. Make it one of "
                f"{', '.join(filter(None, self.schemas))}, or add it to --model.environment_factory."
            )
        return str(name)

    def tools_of(self, sample: Sample) -> list[Schema]:
        """Those on offer for this record. verl's records may choose among them, and DeepEyes' have none by name."""
        if sample.columns.get("env_name") == "":
            return []
        extra = sample.columns.get("extra_info")
        chosen = extra.get("tool_selection") if isinstance(extra, Mapping) else None
        schemas = self.schemas[self.environment_of(sample)]
        return [each for each in schemas if not chosen or each["function"]["name"] in chosen]

    def with_tools(self, sample: Sample) -> Sample:
        """The sample with its tools listed, unless its own system prompt names them all."""
        schemas, messages = self.tools_of(sample), list(sample.messages)
        has_system = messages[0]["role"] == "system"
        system = "".join(part.get("text", "") for part in messages[0]["content"]) if has_system else ""
        if all(re.search(rf"(?<!\w){re.escape(each['function']['name'])}(?!\w)", system, re.ASCII) for each in schemas):
            return sample
        if self._lists_tools:
            return replace(sample, tools=schemas)
        listed = _HERMES.format("\n".join(json.dumps(each, ensure_ascii=False) for each in schemas))
        media = [part for part in messages[0]["content"] if part["type"] != "text"] if has_system else []
        first = {"role": "system", "content": [*media, text_part(f"{system}\n\n{listed}".lstrip())]}
        return replace(sample, messages=[first, *messages[has_system:]])

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template writes their schemas, and asks for calls between the tags that are parsed."""
        with suppress(Exception):
            text = self.adapter.render([_said("user", "?")], tools=[{"type": "function", "function": _PROBE}])
            return _MARK in text and "<tool_call>" in text
        return False

    @cached_property
    def _takes_results(self) -> bool:
        """Whether it writes a message of the role ``tool`` whole. Some lose its images."""
        parts = [{"type": "image"}] * self.adapter.reads_media + [text_part(_OTHER_MARK)]
        with suppress(Exception):
            text = self._after_turn([{"role": "tool", "content": parts}])
            return self._lists_tools and _OTHER_MARK in text and "'type'" not in text and self._image in text
        return False

    @cached_property
    def _image(self) -> str:
        """What stands for an image, before it is expanded."""
        if not self.adapter.reads_media:
            return ""
        parts = [text_part(_MARK), {"type": "image"}, text_part(_OTHER_MARK)]
        between = self.adapter.render([{"role": "user", "content": parts}]).partition(_MARK)[2]
        return between.partition(_OTHER_MARK)[0].strip() or str(self.adapter.processor.image_token)

    @cached_property
    def _reserved(self) -> list[str]:
        """The tokens that would end a turn, open one or stand for a medium."""
        special = [each.content for each in self.adapter.tokenizer.added_tokens_decoder.values() if each.special]
        return sorted({*special, *self.adapter.control_tokens} - {""}, key=len, reverse=True)

    def _after_turn(self, messages: Sequence[Message]) -> str:
        """The model has sampled the turn's end token."""
        return self._seam(messages)[1]

    def end_before(self, messages: Sequence[Message]) -> str | None:
        """The token that ends the turn before these messages. GLM's names the role that comes next."""
        return self._seam(self._as_written(messages))[0]

    def _seam(self, messages: Sequence[Message]) -> tuple[str | None, str]:
        """From a dummy chat, so that no history is rendered again."""
        dummy = [_said("user", "?"), _said("assistant", _MARK)]
        try:
            _, found, text = self.adapter.render([*dummy, *messages], add_generation_prompt=True).partition(_MARK)
        except TemplateError as error:
            roles = ", ".join(each["role"] for each in messages)
            raise RecordError(
                f"the chat template refuses messages of {roles} after the model's turn ({brief(error)}). Make them one."
            ) from error
        require(bool(found), "The chat template drops earlier assistant turns, so it cannot hold an episode.")
        added = sorted(self.adapter.tokenizer.get_added_vocab(), key=len, reverse=True)
        end = next((token for token in added if token.strip() and text.lstrip().startswith(token)), None)
        return end, text.lstrip().removeprefix(end) if end else text

    def _as_written(self, messages: Sequence[Message]) -> list[Message]:
        """Where the template has no role for results, they go in one user turn, in Hermes' tags."""
        written: list[Message] = []
        joins = False
        for message in messages:
            content = [text_part(self._escaped(p["text"])) if "text" in p else p for p in message["content"]]
            if message["role"] != "tool" or self._takes_results:
                written.append({**message, "content": content})
                joins = False
                continue
            before = [*written.pop()["content"], text_part("\n")] if joins else []
            parts = [*before, text_part("<tool_response>\n"), *content, text_part("\n</tool_response>")]
            written.append({"role": "user", "content": _merged(parts)})
            joins = True
        return written

    def _escaped(self, text: str) -> str:
        for token in self._reserved:
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text.encode(errors="replace").decode()

    def observation(
        self,
        messages: Sequence[Message],
        images: Sequence[Image],
        clips: Sequence[Clip],
        of: Prompt,
        options: Sequence[dict[str, Any]] = (),
    ) -> Insert:
        """These messages, and the opening of the model's next turn.

        An image without ``options`` of its own keeps to the ``max_pixels`` of the prompt's first.
        """
        written = self._as_written(messages)
        if not self.adapter.writes_times:
            written = with_time_notes(Sample(written), clips).messages
        return self._insert(self._after_turn(written), written, images, clips, of, options)

    def markup(self, text: str, images: Sequence[Image], of: Prompt) -> Insert:
        """Text that has the chat's markup already, and an ``<image>`` for each image."""
        if (marks := text.count("<image>")) != len(images):
            raise RecordError(f"the observation has {marks} <image> mark(s) and {len(images)} image(s).")
        messages = [{"role": "user", "content": [{"type": "image"}] * len(images) + [text_part("")]}]
        return self._insert(text.replace("<image>", self._image), messages, images, [], of)

    def opening(
        self, prompt: Prompt, parts: Sequence[dict[str, str]], images: Sequence[Image], clips: Sequence[Clip]
    ) -> tuple[Prompt, Insert]:
        """The prompt up to the end of its last message's text, and the rest of it with these parts added there."""

        def extended(more: Sequence[dict[str, str]]) -> str:
            *earlier, last = prompt.sample.messages
            messages = [*earlier, {**last, "content": _merged([*last["content"], *more])}]
            return self.adapter.render_prompt(replace(prompt.sample, messages=messages))

        parts = self._as_written([{"role": "user", "content": parts}])[0]["content"]
        before, text = extended([text_part(_MARK)]).partition(_MARK)[0].rstrip(), extended(parts)
        if not text.startswith(before):
            raise RecordError("the chat template moves the media of what reset gave. Have it give text alone.")
        whole, head = self.adapter.tokenizer([prompt.text, before], add_special_tokens=False)["input_ids"]
        same = len(os.path.commonprefix([whole, head]))  # noqa: RUF071 (ids, not paths)
        text = self.adapter.tokenizer.decode(head[same:]) + text.removeprefix(before)
        sample = Sample([{"role": "user", "content": parts}], list(images), list(clips), origin=prompt.sample.where)
        kept = len(prompt) - len(whole[same:])
        shared = replace(
            prompt, ids=prompt.ids[:kept], vision_mask=prompt.vision_mask[:kept], positions=prompt.positions[:, :kept]
        )
        return shared, Insert(0, prepare_context(self.adapter, sample, text, prompt))

    def _insert(
        self,
        text: str,
        messages: list[Message],
        images: Sequence[Image],
        clips: Sequence[Clip],
        of: Prompt,
        options: Sequence[dict[str, Any]] = (),
    ) -> Insert:
        limit = {key: each for key, each in of.sample.image_options.get(0, {}).items() if key == "max_pixels"}
        sizes = {index: each or limit for index, each in enumerate(options or [{}] * len(images)) if each or limit}
        sample = Sample(messages, list(images), list(clips), origin=of.sample.where, image_options=sizes)
        context = prepare_context(self.adapter, sample, text, of)
        ids, frame = context.ids.tolist(), self._frame(messages[0]["role"], "<tool_response>" in text)
        start = len(os.path.commonprefix([ids, frame]))  # noqa: RUF071 (ids, not paths)
        stop = len(ids) - len(os.path.commonprefix([ids[start:][::-1], frame[start:][::-1]]))  # noqa: RUF071
        return Insert(0, context, (start, stop))

    def _frame(self, role: str, is_result: bool) -> list[int]:
        """The ids of an observation that says nothing."""
        text = self._after_turn(self._as_written([_said("tool" if is_result else role, "")]))
        tokenizer = self.adapter.tokenizer
        return tokenizer(tokenizer.eos_token + text, add_special_tokens=False)["input_ids"][1:]


def prepare_context(adapter: Adapter, sample: Sample, text: str, of: Prompt) -> Prompt:
    """Tokenised after an end token, as it will stand. By itself it might gain a BOS token or a leading space."""
    tokenizer = adapter.tokenizer
    whole = adapter.prepare(sample, sample.images, sample.videos, of.readers.qwen_vl_utils, tokenizer.eos_token + text)
    start = whole.ids.tolist().index(tokenizer.eos_token_id) + 1
    ids, vision_mask, positions = whole.ids[start:], whole.vision_mask[start:], whole.positions[:, start:] - start
    return replace(whole, text=text, ids=ids, vision_mask=vision_mask, positions=positions)


def _merged(parts: list[dict[str, str]]) -> list[dict[str, str]]:
    """Some templates trim each part, or put a line break between two."""
    merged: list[dict[str, str]] = []
    for part in parts:
        merged.append(
            text_part(merged.pop()["text"] + part["text"])
            if merged and "text" in part and "text" in merged[-1]
            else part
        )
    return merged
