"""Keeping the garbage collector out of the way of a command that reads a whole recording."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def rare_collections() -> Iterator[None]:
    """Events and rows are many small lists without cycles, and looking for cycles would take most of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
