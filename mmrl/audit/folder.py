"""An audit's folder, which keeps what was sampled. The rules make their claims afresh each time."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmrl.pages.writing import write_whole
from mmrl.utils.errors import ConfigError, brief, require
from mmrl.utils.formats import FORMAT_VERSION, check_format

_ELSEWHERE = "Give --out another folder, or delete this one."


@dataclass
class Group:
    """What was sampled for a record.

    Attributes:
        prompt: A hash of the prompt, the answer and the audit's settings.
        ids: Of each completion.
        accuracy: Of each completion, or NaN.
        values: For each completion that is done, in order: the two estimates of its values.
        tokens: And the tokens that its branches took.
    """

    prompt: int
    ids: list[list[int]]
    accuracy: list[float]
    values: list[list[list[float]]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


class Folder:
    """Rejects a folder that was made with other settings. Without a path it keeps nothing."""

    def __init__(self, path: Path | None, settings: dict[str, Any]) -> None:
        self.path = path
        self.settings = settings
        if (stored := self._read("settings.json")) is None:
            taken = path is not None and path.is_dir() and any(not each.name.startswith(".") for each in path.iterdir())
            require(not taken, f"{path} holds files, and is no audit's folder. Give --out a new or empty one.")
            self._store("settings.json", settings)  # at once, so that another audit cannot start here too
            return
        for name, value in json.loads(json.dumps(settings)).items():
            require(
                stored.get(name) == value,
                f"{path} holds an audit with other settings: {name} was {stored.get(name)}, and is now {value}. "
                f"{_ELSEWHERE}",
            )

    def group(self, number: int, prompt: int, where: str) -> Group | None:
        """What is stored for the audit's record of this number."""
        if (stored := self._read(f"records/{number}.json")) is None:
            return None
        require(
            stored.get("prompt") == prompt and stored.keys() == Group.__annotations__.keys(),
            f"{self.path} holds an audit of other data: it had another prompt or answer for {where}. {_ELSEWHERE}",
        )
        return Group(**stored)

    def keep(self, number: int, group: Group) -> None:
        self._store(f"records/{number}.json", asdict(group))

    def _store(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format_version": FORMAT_VERSION, **content}) + "\n")

    def write(self, name: str, text: str) -> None:
        try:
            if self.path:
                write_whole(self.path / name, text)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path} ({brief(error)}). Give --out another place.") from error

    def _read(self, name: str) -> dict[str, Any] | None:
        if self.path is None or not (file := self.path / name).is_file():
            return None
        try:
            content = dict(json.loads(file.read_bytes()))
            version = int(content.pop("format_version"))
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{file} is not as an audit wrote it ({brief(error)}). Give --out a new or empty folder."
            ) from error
        check_format(version, str(file))
        return content
