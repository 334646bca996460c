"""Gives one message to each failure of the machine, wherever in a run it surfaces."""

import errno
import re

import torch

from mmrl.utils.errors import MMRLError, brief

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_GO_ON = "go on with --ckpt_path last."


def explained(error: Exception) -> MMRLError | None:
    """The error to show in place of this one, if there is any."""
    # torch raises this from a signal handler, so in any code at all, which may have reported it as its own failure.
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, RuntimeError) and re.match(r"DataLoader worker \(pid", str(cause)):
            return MMRLError(
                f"A data loader worker died ({brief(cause).removeprefix('RuntimeError: ')}). Most often the machine "
                f"ran out of memory, or /dev/shm of space. Lower --data.num_workers, and {_GO_ON}"
            )
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, torch.OutOfMemoryError):
        return MMRLError(
            f"The device is out of memory ({brief(error)}). For the update, set --model.gradient_checkpointing true or "
            "lower --model.micro_batch_tokens. For sampling, lower the sampler's max_answers. For the weights, use "
            "--model.lora.rank 16 or --trainer.strategy fsdp."
        )
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return MMRLError(
            f"Cannot write {error.filename or 'to the run folder'} ({error.strerror}). Any checkpoint is whole. "
            f"Make room on that disk, and {_GO_ON}"
        )
    if isinstance(error, RuntimeError) and re.search(r"gloo.*(Connection (closed|reset) by|Broken pipe)", str(error)):
        return MMRLError("Another rank has ended, so this one stops. Its own message, if it left one, has the cause.")
    return None
