"""The signals with which a user, a terminal or a scheduler asks a launcher to stop."""

import asyncio
import signal
from collections.abc import Callable


def handle_stop_signals(on_signal: Callable[[signal.Signals], None]) -> None:
    """Have the running event loop call `on_signal` for each. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
