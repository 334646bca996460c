"""DataModules, and the readers behind them."""

from .curriculum import Curriculum
from .image import ImageDataModule
from .media.load_image import load_image
from .media.load_video import load_video
from .samples import read_samples
from .video import VideoDataModule

__all__ = ["Curriculum", "ImageDataModule", "VideoDataModule", "load_image", "load_video", "read_samples"]
