"""Sources decide which completions a training step gets for its prompts."""

from mmrl.sources.base import Draw, Request, Source
from mmrl.sources.recorded import Recorded
from mmrl.sources.sampled import Sampled

__all__ = ["Draw", "Recorded", "Request", "Sampled", "Source"]
