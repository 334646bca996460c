"""Lists and objects that a table holds as text."""

import ast
import re
import warnings
from typing import Any

from mmrl.utils.errors import RecordError

from .json_file import parse_json

_QUOTED = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_PLAIN_TEXTS = re.compile(r"\[(?:'[^'\\]*+',? ?)++\]")


def parse_literal(cell: str) -> Any:
    """JSON, or a Python literal as pandas writes them. Nothing is evaluated, and other text stays text."""
    try:
        return parse_json(cell)
    except RecordError:
        raise
    except ValueError:
        pass
    if _PLAIN_TEXTS.fullmatch(cell):  # such as images in base64
        return cell.split("'")[1::2]
    if len(cell) > 2**20:  # Python's parser takes far more memory than its input
        return cell
    # NumPy prints a list of texts without commas, which Python would read as one joined text.
    texts = re.findall(_QUOTED, cell) if re.fullmatch(rf"\[(?:(?:{_QUOTED})\s*)+\]", cell) else None
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(f"[{','.join(texts)}]" if texts else cell)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) else cell
