"""Sends metrics to one sink from a thread of its own, so that a slow or failing sink blocks nothing else."""

import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from consumers.monitor.sinks import Sink
from schemas.events import Rewound
from schemas.runtime.files import write_atomically

logger = logging.getLogger("rollbus.monitor")

MAX_BACKLOG_VALUES = 500_000
"""The most values, about 50 MB, that may wait for a failing sink. Later points are only in `metrics.jsonl`."""
_MAX_BACKOFF_S = 60
_LAST_REWIND = "rewound_at_group"
"""In a cursor: the `first_group` of the last rewind that it accounts for."""


class Point(NamedTuple):
    series: str
    step: int
    metrics: Mapping[str, float]


class Feed:
    """Queues points for one sink, and reopens the sink whenever it fails.

    The file `cursor` keeps the last step sent of each series, so that a restart of the monitor or the trainer repeats
    none. After a rewind, the steps that are trained again are sent again.
    """

    def __init__(self, name: str, open_sink: Callable[[], Sink], cursor: Path | None) -> None:
        self._name = name
        self._open_sink = open_sink
        self._cursor = cursor
        self._sink: Sink | None = None
        self._points: queue.Queue[Point | Rewound | None] = queue.Queue()
        self._values_put = self._values_taken = 0
        """Their difference is the backlog. One thread alone writes each, so they need no lock."""
        self._is_full = False
        self._sent: dict[str, int] = {}
        with suppress(OSError, ValueError):
            self._sent = json.loads(cursor.read_bytes()) if cursor else {}
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def put(self, point: Point) -> None:
        was_full, self._is_full = self._is_full, self._values_put - self._values_taken >= MAX_BACKLOG_VALUES
        if not self._is_full:
            self._values_put += len(point.metrics)
            self._points.put(point)
        elif not was_full:
            logger.warning(
                "%s is too far behind, and misses the steps from %d until it catches up", self._name, point.step
            )

    def rewind(self, rewound: Rewound) -> None:
        """Take the steps after the rewind's as new. A restarted monitor reads the event again, and that does nothing."""
        self._points.put(rewound)

    def finish(self) -> None:
        """Have the thread close the sink once the queued points are sent."""
        self._points.put(None)

    def join(self, timeout_s: float) -> bool:
        """Wait for the thread. Returns whether it has sent everything and closed the sink."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _run(self) -> None:
        self._send(None)
        while point := self._points.get():
            if isinstance(point, Rewound):
                self._rewind(point)
                continue
            self._values_taken += len(point.metrics)
            if point.step > self._sent.get(point.series, -1):
                self._send(point)
                self._sent[point.series] = point.step
                self._save_cursor()
        self._close()

    def _rewind(self, rewound: Rewound) -> None:
        if rewound.first_group > self._sent.get(_LAST_REWIND, -1):
            self._sent = {series: min(step, rewound.step) for series, step in self._sent.items()}
            self._sent[_LAST_REWIND] = rewound.first_group
            self._save_cursor()

    def _save_cursor(self) -> None:
        with suppress(OSError):
            if self._cursor:
                write_atomically(self._cursor, json.dumps(self._sent).encode())

    def _send(self, point: Point | None) -> None:
        backoff_s = 0.1
        while True:
            try:
                self._sink = self._sink or self._open_sink()
                if point:
                    self._sink.write(point.step, point.metrics)
                return
            except (Exception, SystemExit) as error:
                logger.warning("%s failed, and will be tried again: %s: %s", self._name, type(error).__name__, error)
                self._close()
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            time.sleep(backoff_s)

    def _close(self) -> None:
        sink, self._sink = self._sink, None
        with suppress(Exception):
            if sink:
                sink.close()
