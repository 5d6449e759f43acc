"""Showing text that a model or a user wrote."""

import logging
import sys
import threading
import traceback
from types import TracebackType


def spell_out_controls(text: str) -> str:
    """Write control and bidirectional characters as escapes, so that text can neither act nor pass for other text."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def escape_logs() -> None:
    """Send this process's log to stderr with its control characters spelt out, uncaught exceptions included."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    sys.excepthook = _print_uncaught
    threading.excepthook = _print_uncaught_in_thread


def print_exception(error: BaseException) -> None:
    """`traceback.print_exception`, with control characters spelt out."""
    print(spell_out_controls("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return spell_out_controls(super().format(record))


def _print_uncaught(_kind: type[BaseException], error: BaseException, _traceback: TracebackType | None) -> None:
    print_exception(error)


def _print_uncaught_in_thread(uncaught: threading.ExceptHookArgs) -> None:
    if uncaught.exc_value and not isinstance(uncaught.exc_value, SystemExit):
        print(spell_out_controls(f"Exception in thread {threading.current_thread().name}:"), file=sys.stderr)
        print_exception(uncaught.exc_value)
