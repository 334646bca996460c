"""A process that can be killed. Nothing else stops every runaway computation, from any thread.

It is a new interpreter and not a fork, so it imports no torch, shares no lock with the trainer, and may use a GPU.
"""

import faulthandler
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from mmrl.utils.errors import ConfigError, MMRLError, RewardError, brief

_MAIN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from mmrl.rewards.runtime.worker import serve; serve()"
)
_GRACE_SECONDS = 5


class Overrun(Exception):
    """A call ran out of time, stack or memory, or took its process down."""


class Worker:
    """Keeps an object in another process, and calls its methods there. The process starts whenever it is needed.

    Args:
        build: Makes the object, in that process and off the clock.
        name: The reward that it works for.

    Attributes:
        last_seconds: How long the last call that finished took.
    """

    def __init__(self, build: Callable[[], Any], name: str) -> None:
        self.build, self.name = build, name
        self.last_seconds = 0.0
        self._owner = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self.build, self.name)

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        """What the method returns. The clock starts once the process has read the arguments."""
        request = cloudpickle.dumps((method, arguments, seconds))
        try:
            self._begin(request)
            start = time.monotonic()
            if not self._connection.poll(seconds):
                raise Overrun
            self.last_seconds = time.monotonic() - start
            result, error = self._connection.recv()
        except BaseException as stop:  # Ctrl-C too, or the next call would read this one's reply
            self._stop(kill=True)
            if isinstance(stop, EOFError | ConnectionError):
                raise Overrun from None
            raise
        if error:
            raise error
        return result

    def _begin(self, request: bytes) -> None:
        if self._owner == os.getpid():  # a fork of the trainer needs a process of its own
            with suppress(EOFError, ConnectionError):  # it may have been killed while idle
                return self._send(request)
            self._stop(kill=True)
        try:
            self._start()
            self._send(request)
        except (EOFError, ConnectionError):
            raise RewardError(
                f"The process for the reward {self.name!r} ended as it started. Fix the error that it printed above."
            ) from None

    def _send(self, message: bytes) -> None:
        self._connection.send_bytes(message)
        if error := self._connection.recv():
            raise error

    def _start(self) -> None:
        try:
            build = cloudpickle.dumps(self.build)
        except Exception as error:
            raise ConfigError(
                f"The reward {self.name!r} has a timeout, so it runs in a process of its own, but it cannot be copied "
                f"there: {brief(error)}. Set its timeout to 0, or have it make that object on first use."
            ) from error
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-u", "-c", _MAIN, json.dumps([*map(str, sys.path)]), str(theirs.fileno())]
            # In its own session Ctrl-C is left to the trainer, and whatever it starts can be killed with it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._owner = os.getpid()
        self._kill = weakref.finalize(self, _kill, self._process, self._owner)
        self._send(build)

    def close(self) -> None:
        """End the process, and let it write out its files first."""
        self._stop(kill=False)

    def _stop(self, kill: bool) -> None:
        if self._owner != os.getpid():
            return
        if not kill:
            with suppress(ConnectionError, subprocess.TimeoutExpired):
                self._connection.send_bytes(b"")
                self._process.wait(_GRACE_SECONDS)
        self._owner = 0
        self._kill()
        self._connection.close()


def _kill(process: subprocess.Popen[bytes], owner: int) -> None:
    if owner == os.getpid():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def serve() -> None:
    """The other end: answer calls until told to stop."""
    connection = Connection(int(sys.argv[2]))
    os.set_inheritable(connection.fileno(), False)
    del sys.argv[1:]
    try:
        served = pickle.loads(connection.recv_bytes())()
    except MMRLError as error:
        return connection.send(error)
    with suppress(EOFError, ConnectionError):
        connection.send(None)
        while request := connection.recv_bytes():
            method, arguments, seconds = pickle.loads(request)
            connection.send(None)
            # In case the trainer is killed meanwhile. This watchdog is a C thread, so no computation can block it.
            faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True)
            reply = _attempt(getattr(served, method), arguments)
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)
    getattr(served, "close", lambda: None)()


def _attempt(method: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return method(*arguments), None
    except (RecursionError, MemoryError):
        return None, Overrun()
    except MMRLError as error:
        return None, Overrun() if isinstance(error.__cause__, RecursionError | MemoryError) else error
