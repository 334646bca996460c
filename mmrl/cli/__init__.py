"""The ``mmrl`` command."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from mmrl.cli.help import TOOLS, quick_help
from mmrl.utils.errors import MMRLError

__all__ = ["main"]


def main(args: Sequence[str] | None = None) -> None:
    """Run the command. An error that the user can fix ends it with one message; MMRL_DEBUG=1 adds the traceback."""
    words = list(sys.argv[1:] if args is None else args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows, or an ASCII locale, cannot hold every character of a user's data.
        sys.stdout.reconfigure(errors="backslashreplace")
    with_source = warnings.formatwarning
    _shorten_warnings()
    try:
        if text := quick_help(words):
            print(text)
            return
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for the class paths of the user's own files
        # Imported only now, since torch and Lightning take seconds.
        is_tool = words[0] in TOOLS
        command = import_module(f"mmrl.cli.{words[0] if is_tool else 'trainer'}")
        _shorten_warnings()  # again, since Lightning sets a format of its own when it is imported
        command.run(words[1:] if is_tool else words)
    except MMRLError as error:
        if os.environ.get("MMRL_DEBUG"):
            raise
        print(f"\nmmrl: error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        warnings.formatwarning = with_source


def _shorten_warnings() -> None:
    if not os.environ.get("MMRL_DEBUG"):
        warnings.formatwarning = lambda message, *_, **__: f"mmrl: warning: {message}\n"
