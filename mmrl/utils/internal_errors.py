"""Tells errors of mmrl, its installation or the machine from bad records, so that no good record is skipped."""

import errno
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mmrl.utils.errors import MMRLError, brief

_SYSTEM_ERRNOS = {errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.ESTALE}


class InternalError(MMRLError):
    """An error of mmrl, its installation or the machine. It stops a run that skips bad records too."""


def internal_error(task: str, cause: str, trace: str) -> InternalError:
    """The error for a task such as "Reading the image 'a.png'". Its traceback is a note, which survives pickling."""
    error = InternalError(
        f"{task} failed ({cause}). The cause is in mmrl, its installation or this machine, and not in the data. "
        "Run `pip check`, and see that memory, disk space and open files suffice. MMRL_DEBUG=1 shows the traceback."
    )
    error.add_note(trace)
    return error


def as_internal_error(task: str, error: BaseException) -> InternalError:
    """The same, from an exception of this process."""
    return internal_error(task, brief(error), "".join(traceback.format_exception(error)))


def raise_if_internal(task: str, error: BaseException, on_good_input: Callable[[], object] | None = None) -> None:
    """Call this before reporting a library's exception as a bad record.

    Args:
        task: What was being done.
        error: What that raised.
        on_good_input: Does the same to input that is known to be good. If that fails too, the record is not the cause.
    """
    if (
        isinstance(error, ImportError | MemoryError | NameError | SystemError)
        or (isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS)
        or (isinstance(error, RuntimeError) and "can't allocate memory" in str(error))  # torch has no type for it
    ):
        raise as_internal_error(task, error) from None
    if on_good_input is not None:
        try:
            on_good_input()
        except Exception as again:
            raise as_internal_error(task, again) from None


@contextmanager
def needed(package: str, task: str) -> Iterator[None]:
    """Wraps the import of a package that most runs do without, and that a container image may lack."""
    try:
        yield
    except ImportError as error:
        raise InternalError(missing(package, task, brief(error))) from error


def missing(package: str, task: str, cause: str) -> str:
    return f"{task} needs {package}, which cannot be imported ({cause}). Install it: pip install {package}"
