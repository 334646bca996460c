"""Keeps a decoding process, and kills it when it overruns. No signal or thread can stop a decoder that spins."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np

from mmrl.records.clip import Clip
from mmrl.utils.blame import InternalError, internal_error, missing

from .decode_frames import Undecodable, Unusable

# A process is replaced after this many clips, so that nothing a decoder leaks can add up.
_CLIPS_PER_PROCESS = 250
# How a process ends when a damaged clip trips its decoder. Any other end has another cause.
_CRASHES = {-signal.SIGABRT, -signal.SIGFPE, -signal.SIGSEGV}
_log = logging.getLogger(__name__)
_local = threading.local()


class _Fault(Exception):
    """A decoder's failure that says nothing against the clip, as a cause and a traceback."""


_ERRORS = {"unusable": Unusable, "failed": Undecodable, "fault": _Fault}


class _Process:
    """A plain subprocess, since a loader worker is a daemon and so may not start one with multiprocessing."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("decode_frames.py"))]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self.child = cast(
            Any, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        )
        self.owner = os.getpid()
        self.close = weakref.finalize(self, _end, self.child, self.owner)
        self.clips = 0
        self.decoder, self.codec = "PyAV", ""
        try:
            kind, *reply = pickle.load(self.child.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.close()
            raise InternalError("The video decoder did not start. See its error above, and reinstall av.") from None
        if kind != "ready":
            self.close()
            if kind == "missing":
                raise InternalError(missing("av", "Decoding a video file", *reply))
            raise internal_error("Trying PyAV on a built-in clip", *reply)

    @property
    def usable(self) -> bool:
        return self.owner == os.getpid() and self.clips < _CLIPS_PER_PROCESS and self.child.poll() is None

    def decode(self, source: str | bytes, try_decord: bool, choice: dict[str, Any], timeout: float) -> Clip:
        self.clips += 1
        self.decoder, self.codec = "PyAV", ""  # it makes the survey
        overran = threading.Event()

        def stop() -> None:
            overran.set()
            self.child.kill()

        timer = threading.Timer(timeout, stop)
        timer.start()
        try:
            kind, *reply = self._exchange((timeout, source, try_decord, choice))
        except BaseException as error:
            self.close()  # after Ctrl-C too, or the next clip would get the rest of this one's reply
            if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise
            if overran.is_set():
                raise Undecodable(f"not done within the limit of {timeout:g} s") from None
            if (status := self.child.returncode) in _CRASHES:
                raise Undecodable("crashed") from None
            # Such as by the kernel, when memory runs out.
            raise _Fault(f"its process was ended, with status {status}", "") from None
        finally:
            timer.cancel()
            timer.join()
        if overran.is_set():
            self.close()
        if kind != "frames":
            raise _ERRORS[kind](*reply)
        return Clip(*reply)

    def _exchange(self, request: tuple[Any, ...]) -> tuple[Any, ...]:
        pickle.dump(request, self.child.stdin)
        self.child.stdin.flush()
        reply = pickle.load(self.child.stdout)
        if reply[0] == "decoder":
            _, self.decoder, self.codec = reply
            reply = pickle.load(self.child.stdout)
        if reply[0] != "frames":
            return reply
        frames = np.empty(reply[1], np.uint8)
        if self.child.stdout.readinto(frames.data.cast("B")) != frames.nbytes:
            raise EOFError
        return "frames", frames, reply[2]


def _end(child: Any, owner: int) -> None:
    if os.getpid() != owner:  # a forked worker has a copy of this object, but the process is not its own
        child.returncode = 0
    child.kill()
    child.wait()
    for pipe in (child.stdin, child.stdout):
        with suppress(OSError):
            pipe.close()


def _process() -> _Process:
    """This thread's process. A forked worker starts its own."""
    if not hasattr(_local, "process") or not _local.process.usable:
        _local.process = _Process()
    return _local.process


def decode(source: str | bytes, choice: dict[str, Any], try_decord: bool, timeout: float) -> Clip:
    """The chosen frames of a file, by decord or else PyAV. Each has ``timeout`` seconds, and every error is kept."""
    name = source if isinstance(source, str) else "an embedded clip"
    failures = []
    while True:
        process = _process()
        try:
            clip = process.decode(source, try_decord, choice, timeout)
        except (Undecodable, _Fault) as error:
            failures.append(f"{process.decoder}{process.codec and f' on {process.codec}'}: {error.args[0]}")
            if process.decoder == "decord":
                try_decord = False
                continue
            if isinstance(error, _Fault):
                raise internal_error(f"Decoding {name}", "; ".join(failures), error.args[1]) from None
            slow = "Raise --data.decode_timeout, replace" if "within the limit" in str(error) else "Replace"
            raise Unusable(f"cannot be read ({'; '.join(failures)}). {slow} it, or take the record out.") from None
        _log.log(
            logging.WARNING if failures else logging.DEBUG,
            "%s decoded %s%s",
            process.decoder,
            name,
            f", after a failure ({failures[0]})" if failures else "",
        )
        return clip
