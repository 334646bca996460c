"""Decodes video files in a subprocess, so that a decoder that hangs or crashes costs one record and not the run."""

import logging
import signal
import threading
from collections.abc import Callable
from typing import Any

import cloudpickle

from mmrl.records.clip import Clip
from mmrl.utils.internal_errors import InternalError, internal_error
from mmrl.utils.worker_process import CallAborted, WorkerProcess

from . import decode_frames
from .decode_frames import Decoder, DecoderBroken, Undecodable, Unusable

# The subprocess gets a copy of that module, since importing it would import this package, and torch with it.
cloudpickle.register_pickle_by_value(decode_frames)

# A process is replaced after this many videos, so that a decoder's memory leaks cannot add up.
_VIDEOS_PER_PROCESS = 250
# How a process ends when a corrupt video crashes its decoder. Any other exit has another cause.
_CRASHES = {-signal.SIGABRT, -signal.SIGFPE, -signal.SIGSEGV}
_log = logging.getLogger(__name__)
_local = threading.local()


def _process() -> WorkerProcess:
    """This thread's process."""
    if getattr(_local, "videos", _VIDEOS_PER_PROCESS) >= _VIDEOS_PER_PROCESS:
        start_error = InternalError("The video decoder did not start. See its error above, and reinstall av.")
        _local.process = WorkerProcess(Decoder, start_error, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
        _local.videos = 0
    return _local.process


def _call(process: WorkerProcess, method: str, *arguments: Any, timeout: float, spent: float = 0.0) -> Any:
    try:
        return process.call(method, *arguments, timeout=timeout - spent, send_timeout=timeout)
    except CallAborted as aborted:
        if aborted.exit_status is None:
            raise Undecodable(f"not done within the limit of {timeout:g} s") from None
        if aborted.exit_status in _CRASHES:
            raise Undecodable("crashed") from None
        # Such as by the kernel, when memory runs out.
        raise DecoderBroken(f"its process was ended, with status {aborted.exit_status}", "") from None


def decode(source: str | bytes, choose: Callable[[Any, float], list[int]], try_decord: bool, timeout: float) -> Clip:
    """The frames that ``choose`` picks, given all timestamps and the frame rate, by decord or else PyAV.

    Each decoder has ``timeout`` seconds, and every error is kept.
    """
    name = source if isinstance(source, str) else "an embedded video"
    process, failures = _process(), list[str]()
    _local.videos += 1
    while True:
        decoder, codec = "PyAV", ""  # it probes every file
        try:
            decoder, codec, times, rate = _call(process, "probe", source, try_decord, timeout=timeout)
            clip = Clip(*_call(process, "read", choose(times, rate), timeout=timeout, spent=process.last_seconds))
        except (Undecodable, DecoderBroken) as error:
            failures.append(f"{decoder}{codec and f' on {codec}'}: {error.args[0]}")
            if decoder == "decord":
                try_decord = False
                continue
            if isinstance(error, DecoderBroken):
                raise internal_error(f"Decoding {name}", "; ".join(failures), error.args[1]) from None
            slow = "Raise --data.decode_timeout, replace" if "within the limit" in str(error) else "Replace"
            raise Unusable(f"cannot be read ({'; '.join(failures)}). {slow} it, or take the record out.") from None
        after = f", after a failure ({failures[0]})" if failures else ""
        _log.log(logging.WARNING if failures else logging.DEBUG, "%s decoded %s%s", decoder, name, after)
        return clip
