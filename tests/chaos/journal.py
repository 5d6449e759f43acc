"""The list of a run's faults."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """What an injector did. One that finds nothing to strike returns None instead."""

    what: str
    has_struck: Callable[[], bool] = lambda: True
    """Called once, when the run has recovered. A cut that met no bytes has not struck, nor has damage that nobody read."""


class Journal:
    """Counts the faults that struck, and writes each to `path` with the time of day, as the run's logs have it."""

    def __init__(self, path):
        self.counts = Counter()
        self._path = path
        self._unsettled = []

    def add(self, kind, fault):
        self.note(f"{kind}: {fault.what if fault else 'nothing to strike'}")
        if fault:
            self._unsettled.append((kind, fault))

    def settle(self):
        for kind, fault in self._unsettled:
            if fault.has_struck():
                self.counts[kind] += 1
            else:
                self.note(f"    did not strike: {kind}: {fault.what}")
        self._unsettled.clear()

    def note(self, text):
        with self._path.open("a") as file:
            print(time.strftime("%H:%M:%S"), text, file=file)
