"""Reads config files however an editor saved them, and warns of a key that is given twice."""

import json
import warnings
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only

from mmrl.utils.errors import ConfigError, require

_PARTS = ("--model", "--data", "--trainer")
_TEACHER = "mmrl.Teacher"


class ConfigParser(LightningArgumentParser):
    """jsonargparse would read ``--config`` in the locale's encoding. PowerShell's ``>`` writes UTF-16."""

    def parse_path(self, path: Any, ext_vars: Any = None, env: Any = None, defaults: bool = True, **kwargs: Any) -> Any:
        file = Path(path)
        if str(path) == "-":
            return super().parse_path(path, ext_vars, env, defaults, **kwargs)
        text = _read(file)
        with chdir(file.parent):  # where the files that it names are looked for
            parsed: Namespace = self.parse_string(text, file.name, ext_vars, env, defaults, **kwargs)
        return parsed

    # jsonargparse gives each class's options to a parser of this type, with the earlier ones as the namespace.
    # To it a teacher's name and a Teacher are two types, of which the later would replace the other.
    def parse_args(self, args: Any = None, namespace: Any = None, *rest: Any, **kwargs: Any) -> Any:
        if args and str(args[0]).startswith("--teacher."):
            namespace = _with_whole_teacher(namespace)
        return super().parse_args(args, namespace, *rest, **kwargs)

    def parse_object(self, obj: Any, namespace: Any = None, **kwargs: Any) -> Any:
        if namespace is None or "teacher" not in obj:
            return super().parse_object(obj, namespace=namespace, **kwargs)
        earlier = namespace.clone().get("teacher")
        parsed = super().parse_object(obj, namespace=_with_whole_teacher(namespace), **kwargs)
        if isinstance(parsed.teacher, str) and isinstance(earlier, Namespace) and earlier.get("class_path") == _TEACHER:
            earlier["init_args.model_name"], parsed.teacher = parsed.teacher, earlier
        return parsed


def _with_whole_teacher(options: Any) -> Any:
    if options is not None and isinstance(options.get("teacher"), str):
        options = options.clone()
        options.teacher = Namespace(class_path=_TEACHER, init_args=Namespace(model_name=options.teacher))
    return options


def check_part_files(words: list[str]) -> None:
    """Check each YAML file that holds one option, as in ``--model model.yaml``. jsonargparse reads these itself."""
    for flag, word in zip(["", *words], words, strict=False):
        file = Path(word)
        if word.endswith((".yaml", ".yml")) and flag.startswith(_PARTS):
            with suppress(OSError):
                encoding = json.detect_encoding(file.read_bytes())
                require(encoding.startswith("utf-8"), f"{file} is in {encoding.upper()}. Save it as UTF-8.")
                _read(file)


def _read(file: Path) -> str:
    data = file.read_bytes()
    encoding = json.detect_encoding(data)  # YAML has JSON's rule: a byte-order mark, or else the places of the zeros
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{file}:{line}: this line is not in {encoding.upper()}. Save the file as UTF-8.") from None
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        with suppress(ValueError):  # JSON may be indented with tabs, as YAML may not
            return json.dumps(json.loads(text), ensure_ascii=False)
        where = f"{file}:{mark.line + 1}" if mark else file
        raise ConfigError(f"{where}: the YAML is broken here ({cause}). Correct it.") from None
    for name, first, again in _repeated_keys(root, "", set()):
        rank_zero_only(warnings.warn)(
            f"{file}:{again}: the key {name} is also given on line {first}, and only this later value counts. "
            "Remove one."
        )
    return text


def _repeated_keys(node: yaml.Node | None, prefix: str, visited: set[int]) -> Iterator[tuple[str, int, int]]:
    """Each key's full name, with the line that gave it before and the one that gives it again."""
    if id(node) in visited:  # an alias
        return
    visited.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _repeated_keys(item, prefix, visited)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = f"{prefix}{key.value}", key.start_mark.line + 1
            if name in lines and key.value != "<<":
                yield name, lines[name], line
            lines[name] = line
            yield from _repeated_keys(value, f"{name}.", visited)
