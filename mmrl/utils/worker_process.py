"""A subprocess that is killed when a call times out. No signal or thread can stop every runaway computation.

It is a new interpreter and not a fork, so it imports no torch, shares no lock with the trainer, and may use a GPU.
It does not use multiprocessing, which refuses to start a process from a DataLoader worker.
"""

import faulthandler
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

import cloudpickle

from mmrl.utils.errors import MMRLError, brief
from mmrl.utils.lifetime import end_with_parent, leave_signals_to_parent

_MAIN = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_GRACE_SECONDS = 5
_MAX_SECONDS = 2e6  # the longest timeout that a socket takes
_DISCONNECTED = (EOFError, ConnectionError, pickle.UnpicklingError)


class CallAborted(Exception):
    """A call ran out of time, stack or memory, or its process died. Only the last has an ``exit_status``."""

    def __init__(self, exit_status: int | None = None) -> None:
        self.exit_status = exit_status


class WorkerProcess:
    """Keeps an object in a subprocess, and calls its methods there. The process starts whenever it is needed.

    An ``MMRLError`` in that process is raised again in this one.

    Args:
        build: Makes the object, in that process and with no timeout.
        start_error: What to raise if the process dies as it starts.
        env: Environment variables to set for it.

    Attributes:
        last_seconds: How long the last call that finished took.
    """

    def __init__(self, build: Callable[[], Any], start_error: MMRLError, env: Mapping[str, str] | None = None) -> None:
        self.build, self.start_error, self.env = build, start_error, env or {}
        self.last_seconds = 0.0
        self._owner = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerProcess, (self.build, self.start_error, self.env)

    def call(self, method: str, *arguments: Any, timeout: float, send_timeout: float | None = None) -> Any:
        """What the method returns. ``timeout`` starts once the arguments are unpickled, which may import modules."""
        request = cloudpickle.dumps((method, arguments, min(timeout, _MAX_SECONDS)))
        try:
            self._begin(request, send_timeout)
            start = time.monotonic()
            self._set_timeout(timeout)
            result, error = pickle.load(self._replies)
            self.last_seconds = time.monotonic() - start
        except BaseException as stop:  # Ctrl-C too, or the next call would read this one's reply
            self.kill()
            if isinstance(stop, (TimeoutError, *_DISCONNECTED)):
                raise CallAborted(None if isinstance(stop, TimeoutError) else self.process.returncode) from None
            raise
        if error:
            raise error
        return result

    def _begin(self, request: bytes, timeout: float | None) -> None:
        if self._owner == os.getpid():  # a fork needs a process of its own
            with suppress(*_DISCONNECTED):  # it may have been killed while idle
                return self._send(request, timeout)
        self.kill()
        try:
            self._start()
            self._send(request, timeout)
        except _DISCONNECTED:
            raise self.start_error from None

    def _send(self, message: bytes, timeout: float | None) -> None:
        self._set_timeout(timeout)
        self._socket.sendall(message)
        if error := pickle.load(self._replies):
            raise error

    def _set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(None if seconds is None else min(max(seconds, 1e-3), _MAX_SECONDS))

    def _start(self) -> None:
        try:
            build = cloudpickle.dumps(self.build)
        except Exception as error:
            raise pickle.PicklingError(brief(error)) from error
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs:
            arguments = [json.dumps([*map(str, sys.path)]), str(theirs.fileno()), str(os.getpid())]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **self.env},
                start_new_session=True,  # Ctrl-C is left to the trainer, and whatever it starts is killed with it
            )
        self._owner = os.getpid()
        self._release = weakref.finalize(self, _release, self.process, self._owner, self._socket, self._replies)
        self._send(build, None)

    def close(self) -> None:
        """End the process, and let it write out its files first."""
        if self._owner == os.getpid():
            with suppress(OSError, subprocess.TimeoutExpired):
                self._socket.shutdown(socket.SHUT_WR)
                self.process.wait(_GRACE_SECONDS)
        self.kill()

    def kill(self) -> None:
        """End the process at once."""
        if self._owner:
            self._owner = 0
            self._release()


def _release(process: subprocess.Popen[bytes], owner: int, connection: socket.socket, replies: IO[bytes]) -> None:
    if owner == os.getpid():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    else:  # a fork has a copy of this object, but the process is not its own
        process.returncode = 0
    replies.close()
    connection.close()


def serve() -> None:
    """The subprocess: run calls until the socket closes."""
    leave_signals_to_parent()
    end_with_parent(int(sys.argv[3]))
    connection = socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)
    connection.setblocking(True)  # whatever default timeout the parent's sockets have
    requests, replies = connection.makefile("rb"), connection.makefile("wb")
    del sys.argv[1:]

    def reply(value: Any) -> None:
        cloudpickle.dump(value, replies)  # protocol 5 writes an array straight from its memory
        replies.flush()

    try:
        served = pickle.load(requests)()
    except MMRLError as error:
        return reply(error)
    with suppress(EOFError, ConnectionError):
        reply(None)
        while True:
            method, arguments, timeout = pickle.load(requests)
            reply(None)
            reply(_attempt(getattr(served, method), arguments, timeout))
    getattr(served, "close", lambda: None)()


def _attempt(method: Callable[..., Any], arguments: tuple[Any, ...], timeout: float) -> tuple[Any, Exception | None]:
    # In case the parent is killed while a call holds the GIL. This watchdog is a C thread, so nothing can block it.
    faulthandler.dump_traceback_later(max(timeout, 0) + _GRACE_SECONDS, exit=True)
    try:
        return method(*arguments), None
    except (RecursionError, MemoryError):
        return None, CallAborted()
    except MMRLError as error:
        return None, CallAborted() if isinstance(error.__cause__, RecursionError | MemoryError) else error
    finally:
        faulthandler.cancel_dump_traceback_later()
