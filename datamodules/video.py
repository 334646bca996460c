"""The DataModule for videos, images and text."""

from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Literal

from lightning.pytorch.utilities import rank_zero_info

from mmrl.utils.errors import require

from .image import ImageDataModule, Sets, Source
from .media.load_video import ClipReader

_FRAME_OPTIONS = ("num_frames", "fps", "max_frames", "max_pixels", "frame_rate")


class VideoDataModule(ImageDataModule):
    """Records with videos, images, both or neither. It has every option of ``ImageDataModule`` too.

    A video is a file or a list of frames. A record may set its video's start, end and frames for itself.

    Args:
        train: The training records.
        val: The validation records.
        test: The records for ``mmrl test``.
        predict: The records for ``mmrl predict``. Default: test, or else val.
        num_frames: Frames to take from each video, evenly. Default: 8, or with qwen_vl_utils 2 a second.
        fps: Take this many frames a second instead.
        max_frames: Where a rate would give more frames than this, take this many. Default: 64, or qwen-vl-utils' 768.
        max_pixels: The most pixels in a frame, once it is resized for the model. Default: the model's usual.
        frame_rate: The frames a second of a list of frames whose record states none.
        decoder: auto is decord where it is installed and suits the file, and otherwise PyAV.
        decode_timeout: Seconds that each decoder may spend on one video.
    """

    _SET_OPTIONS = (*ImageDataModule._SET_OPTIONS, *_FRAME_OPTIONS)

    def __init__(
        self,
        train: Source | None = None,
        val: Sets | None = None,
        test: Sets | None = None,
        predict: Sets | None = None,
        *,
        num_frames: int | None = None,
        fps: float | None = None,
        max_frames: int | None = None,
        max_pixels: int | None = None,
        frame_rate: float | None = None,
        decoder: Literal["auto", "pyav"] = "auto",
        decode_timeout: float = 30.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(train, val, test, predict, **kwargs)
        require(
            num_frames is None or fps is None,
            f"num_frames ({num_frames}) and fps ({fps}) both choose the frames. Set one of them to null.",
        )
        self.clip_reader = ClipReader(
            num_frames=num_frames,
            fps=fps,
            max_frames=max_frames,
            max_pixels=max_pixels,
            frame_rate=frame_rate,
            decoder=decoder,
            decode_timeout=decode_timeout,
            qwen_vl_utils=self.qwen_vl_utils,
        )
        self._with_decord = decoder == "auto" and find_spec("decord") is not None

    def _override(self, options: dict[str, Any]) -> None:
        super()._override(options)
        own = {name: options[name] for name in _FRAME_OPTIONS if name in options}
        require(None in (own.get("num_frames"), own.get("fps")), "num_frames and fps both choose the frames. Keep one.")
        # Either of the two takes the place of both.
        cleared: dict[str, Any] = {"num_frames": None, "fps": None} if own.keys() & {"num_frames", "fps"} else {}
        assert self.clip_reader is not None
        self.clip_reader = replace(self.clip_reader, **cleared | own)

    def setup(self, stage: str) -> None:
        if not self._sets:
            rank_zero_info(
                f"Video decoder: {'decord, with PyAV for what it cannot read' if self._with_decord else 'PyAV'}"
            )
        super().setup(stage)
