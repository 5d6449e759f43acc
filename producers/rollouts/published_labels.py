"""Telling the labels of this run's weights from those of an engine that serves another run."""

import asyncio

from bus.ledger import Ledger
from bus.log import Entry
from bus.recording.reader import Recording
from bus.service import Service
from schemas.events import WeightsPublished


class PublishedLabels:
    """The labels that the run has published.

    A label enters the log before any engine serves it, and enters the recording before it is trimmed from the log. So
    one that is in neither, when they are read in that order, was never published. This process's own view of the log
    settles nearly every case, but proves nothing by lacking a label: it may be behind, or have begun after a trim.
    """

    def __init__(self, service: Service[Ledger]) -> None:
        self._service = service
        self._published = {service.ledger.wanted.label} if service.ledger.wanted else set()
        self._foreign: set[str] = set()
        self._looking = asyncio.Lock()
        service.observers.append(self._note)

    async def foreign(self, labels: set[str]) -> set[str]:
        """Return those of `labels` that the run never published. An engine must have served each of them already."""
        if labels <= self._published:
            return set()
        async with self._looking:
            if labels - self._published - self._foreign:
                async for entry in self._service.log.read(WeightsPublished.topic):
                    self._note(entry)
            if labels - self._published - self._foreign:
                self._published.update(await asyncio.to_thread(self._read_recording))
            self._foreign |= labels - self._published
        return labels - self._published

    def _note(self, entry: Entry) -> None:
        if isinstance(entry.event, WeightsPublished):
            self._published.add(entry.event.label)

    def _read_recording(self) -> set[str]:
        """Return the recorded labels, with those that a refill abandoned: an engine may have outlived the broker."""
        return Recording(self._service.run_dir).labels()
