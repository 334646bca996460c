"""Turns a template into one file that needs no other."""

import base64
import math
import re
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmrl.records.thumbnails import Preview
from mmrl.utils.files import atomic_write
from mmrl.utils.formats import FORMAT_VERSION

# What a browser would drop or obey, and what UTF-8 cannot hold.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def render(template: str, **values: Any) -> str:
    """The page. Every value is escaped, so a prompt's markup stays text."""
    page = _environment().get_template(template).render({"format_version": FORMAT_VERSION, **values})
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], page)


def printable(text: str) -> str:
    """One line with its control characters escaped, so that a record's text cannot drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, so that a reader never finds half of it."""
    with atomic_write(path) as temporary:
        temporary.write_text(text, "utf-8")


def data_uris(preview: Preview) -> list[dict[str, Any]]:
    """Each image as a data URI, with its time if it is a frame."""
    return [
        {"uri": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", "time": time}
        for jpeg, time in zip_longest(preview.jpegs, preview.times)
    ]


def figure(value: float | None) -> str:
    """A number to about three digits."""
    if value is None or math.isnan(value):
        return "none"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def shade(value: float, scale: float) -> float:
    """How strongly to colour a value, from -1 to 1."""
    return round(max(-1.0, min(1.0, value / scale)), 2) if scale and math.isfinite(value) else 0.0


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("mmrl.pages", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"figure": figure, "shade": shade, "data_uris": data_uris}
    return environment
