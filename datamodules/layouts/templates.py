"""A system prompt and a template, added to every record."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template
from jinja2.sandbox import SandboxedEnvironment

from mmrl.records.sample import Sample
from mmrl.utils.errors import ConfigError, brief, require

from .chat import split_at_marks

_EXAMPLE = "It is Jinja, with the prompt as `content`: '{{ content }} Answer with one word.'"
# A template sees no other column, so that it cannot show the model the answer.
_COLUMNS = ("problem_type", "data_source")
_TAG = re.compile("<(?=(?:image|video)>)")
_HIDDEN = "\ufdd0"  # Unicode keeps it for a program's own use


@cache
def _compile(template: str) -> Template:
    return SandboxedEnvironment(undefined=StrictUndefined).from_string(template)


@dataclass
class PromptFormatter:
    """Applies the system prompt and the prompt template to a sample."""

    system_prompt: str | None
    template: str | None

    def __post_init__(self) -> None:
        if self.template is None:
            return
        if re.fullmatch(r"[^{\n]+\.(jinja2?|j2|txt)", self.template):
            try:
                self.template = Path(self.template).expanduser().read_text("utf-8-sig").strip()
            except (OSError, ValueError) as error:
                raise ConfigError(f"prompt_template cannot be read ({brief(error)}). Correct its path.") from error
        kept = "<the prompt>" in self._render("<the prompt>", {})
        require(kept, f"prompt_template leaves the record's prompt out. {_EXAMPLE}")

    def _render(self, content: str, columns: dict[str, Any]) -> str:
        try:
            return _compile(self.template).render(content=content, **{n: columns.get(n) or "" for n in _COLUMNS})
        except Exception as error:  # an expression in a template may raise anything
            raise ConfigError(f"prompt_template cannot be used ({brief(error)}). {_EXAMPLE}") from error

    def _rewritten(self, parts: list[dict[str, str]], columns: dict[str, Any]) -> list[dict[str, str]]:
        # A tag that is only text is hidden meanwhile, or it would come back as a mark.
        texts = (_TAG.sub(f"<{_HIDDEN}", p["text"]) if "text" in p else f"<{p['type']}>" for p in parts)
        parts = split_at_marks(self._render("".join(texts), columns))
        return [{**part, "text": part["text"].replace(_HIDDEN, "")} if "text" in part else part for part in parts]

    def __call__(self, sample: Sample) -> Sample:
        messages = list(sample.messages)
        if self.template is not None:
            last = max(index for index, message in enumerate(messages) if message["role"] == "user")
            messages[last] = {"role": "user", "content": self._rewritten(messages[last]["content"], sample.columns)}
        if self.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": [{"type": "text", "text": self.system_prompt}]})
        return replace(sample, messages=messages)
