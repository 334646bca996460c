"""Hides the libraries' notices that ask nothing of the user."""

import logging
import os
import re
import warnings

import transformers

_WARNINGS = (
    "LightningCLI's args parameter",
    ".*does not have many workers",
    ".*LeafSpec",
    ".*sync_dist=True",  # metrics are summed over the ranks before they are logged
    "Total length of `list`",
    "You defined a `validation_step` but have no `val_dataloader`",
    r"Found \d+ module\(s\) in eval mode",  # dropout is off on purpose
    "Checkpoint directory .* exists and is not empty",  # the run's own, under --ckpt_path last
)
_LOGGED = re.compile(r"Tip:|[TH]PU available: False")


def quieten() -> None:
    """Call it before the model or the trainer is made."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    for message in _WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed"):
        logging.getLogger(name).addFilter(_is_news)
    # SmolVLM's video processor remarks on every setting that is meant for its image processor.
    transformers.logging.get_logger("transformers.video_processing_utils").setLevel(logging.ERROR)


def _is_news(record: logging.LogRecord) -> bool:
    return not _LOGGED.search(record.getMessage())
