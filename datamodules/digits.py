"""The handwritten digits of the quickstarts.

They are the test part of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), which scikit-learn ships: 1,797 scans of 8 x 8 pixels.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmrl.utils.errors import require
from mmrl.utils.internal_errors import needed

from .cache import cached

SPLITS = {"train": range(0, 1397), "val": range(1397, 1497), "test": range(1497, 1797)}
_VIDEO_COUNTS = {"train": 600, "val": 100, "test": 300}
_SIDE = 256


class Digits:
    """One split, as records that ask which digit an image shows."""

    def __init__(self, split: str) -> None:
        with needed("scikit-learn", "Reading the built-in digits"):
            from sklearn.datasets import load_digits  # slow to import, and needed for nothing else

        require(split in SPLITS, f"The built-in digits have the splits {', '.join(SPLITS)}. End the name with @train.")
        self.split = split
        self.scans, self.labels = (values[SPLITS[split]] for values in load_digits(return_X_y=True))

    def __len__(self) -> int:
        return len(self.labels)

    def origin(self, index: int) -> str:
        return f"the built-in {self.split} digits, record {index + 1}"

    def image(self, index: int) -> Image.Image:
        """A scan, enlarged and in dark ink on white."""
        grey = np.rint(255 - self.scans[index].reshape(8, 8) * 255 / 16).astype(np.uint8)
        return Image.fromarray(grey).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "id": f"digit-{SPLITS[self.split][index]}",
            "problem": "Which digit is this?",
            "image": self.image(index),
            "answer": str(self.labels[index]),
        }


class DigitOrder:
    """One split, as videos of three different digits. The answer depends on the order of their frames."""

    def __init__(self, split: str) -> None:
        self.digits = Digits(split)
        stream = np.random.RandomState(SPLITS[split].start)  # whose numbers no NumPy release changes
        scans = [np.flatnonzero(self.digits.labels == digit) for digit in range(10)]
        self.videos = []
        for last in stream.permutation(_VIDEO_COUNTS[split]) % 10:
            earlier = stream.choice(np.delete(np.arange(10), last), 2, replace=False)
            self.videos.append([int(stream.choice(scans[digit])) for digit in (*earlier, last)])

    def __len__(self) -> int:
        return len(self.videos)

    def origin(self, index: int) -> str:
        return f"the built-in {self.digits.split} videos, record {index + 1}"

    def __getitem__(self, index: int) -> dict[str, Any]:
        split, scans = self.digits.split, self.videos[index]
        name = "-".join(str(SPLITS[split][scan]) for scan in scans)
        return {
            "id": f"order-{split}-{index + 1}",
            "problem": "Which digit is shown last?",
            "video": str(cached(f"digit-order/{name}.mp4", lambda path: self._write(path, scans))),
            "answer": str(self.digits.labels[scans[-1]]),
        }

    def _write(self, path: Path, scans: list[int]) -> None:
        with needed("av", "Writing the built-in videos"):
            import av

        with av.open(str(path), "w") as file:
            stream = file.add_stream("libx264", rate=1, options={"preset": "ultrafast", "qp": "12", "threads": "1"})
            stream.width = stream.height = _SIDE
            for scan in scans:
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(self.digits.image(scan)), "gray")))
            file.mux(stream.encode())
