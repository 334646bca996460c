"""Ties a child process to its parent: it lives as long as the parent does, and no longer."""

import os
import signal
import threading
import time

# A scheduler sends these to every process of a job.
_NOTICES = (signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.25


def end_with_parent(parent: int, grace_seconds: float = 0.0) -> None:
    """Kill this process once the parent has gone, even by SIGKILL. A leader of a process group takes the group along.

    Linux's PR_SET_PDEATHSIG would fire when the thread that started this process ends.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        time.sleep(grace_seconds)
        os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="end-with-parent", daemon=True).start()


def leave_signals_to_parent() -> None:
    """Go on working after SIGTERM, since the parent needs this process to finish its rollout and save."""
    for number in _NOTICES:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to every program that this one starts
    os.register_at_fork(after_in_child=_heed_signals)


def _heed_signals() -> None:
    for number in _NOTICES:
        signal.signal(number, signal.SIG_DFL)
