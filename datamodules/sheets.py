"""Sheets of four printed digits, for the quickstarts in which a closer look helps. They are drawn as they are read."""

import json
from itertools import permutations
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmrl.utils.errors import require

# Of the 5,040 ways to choose and place the digits. No two splits share one.
_SPLITS = {"train": slice(400, None), "val": slice(0, 100), "test": slice(100, 400)}
_CORNERS = ("top left", "top right", "bottom left", "bottom right")


class Sheets:
    """One split. Each digit stands in a square in a corner of its sheet."""

    side: int
    square: int

    def __init__(self, split: str) -> None:
        require(
            split in _SPLITS, f"The built-in sheets have the splits {', '.join(_SPLITS)}. End the name with @train."
        )
        self.split = split
        # No NumPy release changes this generator's numbers.
        self.digits = np.random.RandomState(0).permutation(list(permutations(range(10), 4)))[_SPLITS[split]]

    def __len__(self) -> int:
        return len(self.digits)

    def origin(self, index: int) -> str:
        return f"the built-in {self.split} sheets, record {index + 1}"

    def box(self, corner: int) -> tuple[int, int, int, int]:
        """Corners are counted in reading order."""
        left, top = ((self.side - self.square) * far for far in (corner % 2, corner // 2))
        return left, top, left + self.square, top + self.square

    def image(self, index: int, red: int | None = None) -> Image.Image:
        sheet, font = Image.new("RGB", (self.side, self.side), "white"), ImageFont.load_default(self.square // 2)
        for corner, digit in enumerate(self.digits[index]):
            middle = [edge + self.square / 2 for edge in self.box(corner)[:2]]
            ImageDraw.Draw(sheet).text(
                (middle[0], middle[1]), str(digit), "red" if corner == red else "black", font, "mm"
            )
        return sheet


class RedDigit(Sheets):
    """Asks for the one digit that is red. The record's ``crop`` shows that alone."""

    side, square = 256, 128

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "id": f"red-{self.split}-{index + 1}",
            "problem": "Which digit is red?",
            "image": self.image(index, red=index % 4),
            "crop": list(self.box(index % 4)),
            "answer": str(self.digits[index, index % 4]),
        }


class CornerDigit(Sheets):
    """Asks for the digit in one corner. At 256 pixels a sheet, that is under 3 pixels high."""

    side, square = 2000, 40

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "id": f"corner-{self.split}-{index + 1}",
            "problem": f"Which digit is in the {_CORNERS[index % 4]} corner?",
            "image": self.image(index),
            "box": list(self.box(index % 4)),
            "answer": str(self.digits[index, index % 4]),
        }


class CornerZooms(CornerDigit):
    """Transcripts that zoom in on a corner and read it. The question names none, so they do not teach where to look."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        sheet, box = self.image(index), self.box(index % 4)
        call = {"name": "zoom", "arguments": {"box": [1000 * edge // self.side for edge in box]}}
        turns = [
            ("user", "<image>Which digit is in the corner?"),
            ("assistant", f"<tool_call>{json.dumps(call)}</tool_call>"),
            ("tool", "<image>"),
            ("assistant", str(self.digits[index, index % 4])),
        ]
        return {
            "id": f"zoom-{self.split}-{index + 1}",
            "messages": [{"role": role, "content": content} for role, content in turns],
            "images": [sheet, sheet.crop(box)],
        }
