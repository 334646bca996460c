"""Sheets with small printed digits, for the quickstarts in which a closer look helps. Each is drawn as it is read."""

import json
from collections.abc import Mapping
from itertools import permutations, product
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmrl.utils.errors import require

Box = tuple[int, int, int, int]

_SPLITS = {"train": slice(400, None), "val": slice(0, 100), "test": slice(100, 400)}


class Sheets:
    """One split of all the ways to lay a sheet out. No two splits share one."""

    side: int
    square: int  # around each digit

    def __init__(self, split: str, layouts: list[tuple[int, ...]]) -> None:
        require(split in _SPLITS, f"The built-in sheets have the splits {', '.join(_SPLITS)}. End the name with @val.")
        self.split = split
        # No NumPy release changes this generator's numbers.
        self.layouts = np.random.RandomState(0).permutation(layouts)[_SPLITS[split]].tolist()

    def __len__(self) -> int:
        return len(self.layouts)

    def origin(self, index: int) -> str:
        return f"the built-in {self.split} sheets, record {index + 1}"

    def box(self, left: int, top: int) -> Box:
        return left, top, left + self.square, top + self.square

    def draw(self, digits: Mapping[Box, int], colour: str) -> Image.Image:
        sheet, font = Image.new("RGB", (self.side, self.side), "white"), ImageFont.load_default(self.square // 2)
        for (x1, y1, x2, y2), digit in digits.items():
            ImageDraw.Draw(sheet).text(((x1 + x2) / 2, (y1 + y2) / 2), str(digit), colour, font, "mm")
        return sheet


class RedDigit(Sheets):
    """One small digit, anywhere on the sheet. The record's ``crop`` shows it from close by."""

    side, square = 1024, 192

    def __init__(self, split: str) -> None:
        places = range(0, self.side - self.square, 37)
        super().__init__(split, list(product(places, places, range(10))))

    def __getitem__(self, index: int) -> dict[str, Any]:
        left, top, digit = self.layouts[index]
        sheet = self.draw({self.box(left, top): digit}, "red")
        return {
            "id": f"red-{self.split}-{index + 1}",
            "problem": "Which digit is red?",
            "image": sheet,
            "crop": sheet.crop(self.box(left, top)),
            "answer": str(digit),
        }


class DigitRow(Sheets):
    """A row of four digits: first a price, and last a weight, which nothing says. At 256 pixels they are 2 high."""

    side, square = 2000, 40

    def __init__(self, split: str) -> None:
        super().__init__(split, list(permutations(range(10), 4)))
        self.boxes = [self.box(left, 1000) for left in (200, 700, 1200, 1700)]

    def __getitem__(self, index: int) -> dict[str, Any]:
        digits, (asked, place) = self.layouts[index], [("price", 0), ("weight", -1)][index % 2]
        return {
            "id": f"row-{self.split}-{index + 1}",
            "problem": f"Which digit is the {asked}?",
            "image": self.draw(dict(zip(self.boxes, digits, strict=True)), "black"),
            "box": list(self.boxes[place]),
            "answer": str(digits[place]),
        }


class DigitRowZooms(DigitRow):
    """Transcripts that zoom in on either end and read it. Their question says not which, so they teach no place."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        record = super().__getitem__(index)
        call = {"name": "zoom", "arguments": {"box": [1000 * edge // self.side for edge in record["box"]]}}
        turns = [
            ("user", "<image>Which digit is on the side?"),
            ("assistant", f"<tool_call>{json.dumps(call)}</tool_call>"),
            ("tool", "<image>"),
            ("assistant", record["answer"]),
        ]
        return {
            "id": record["id"],
            "messages": [{"role": role, "content": content} for role, content in turns],
            "images": [record["image"], record["image"].crop(record["box"])],
        }
