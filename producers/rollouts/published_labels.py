"""Telling the labels of this run's weights from those of an engine that serves another run."""

import asyncio

from cachetools import LRUCache

from bus.ledger import Ledger
from bus.log import Entry
from bus.recording.reader import Recording
from bus.service import Service
from schemas.events import WeightsPublished

_LABELS_KEPT = 256


class PublishedLabels:
    """The labels that the run has published.

    A label enters the log before any engine serves it, and enters the recording before it is trimmed from the log. So
    one that is in neither, when they are read in that order, was never published. This process's own view of the log
    settles nearly every case, but proves nothing by lacking a label: it may be behind, or have begun after a trim.
    """

    def __init__(self, service: Service[Ledger]) -> None:
        self._service = service
        self._is_ours: LRUCache[str, bool] = LRUCache(_LABELS_KEPT)
        """For the labels that were met last. Any other is looked up again."""
        if service.ledger.wanted:
            self._is_ours[service.ledger.wanted.label] = True
        self._looking = asyncio.Lock()
        service.observers.append(self._note)

    async def foreign(self, labels: set[str]) -> set[str]:
        """Return those of `labels` that the run never published. An engine must have served each of them already."""
        if all(map(self._is_ours.get, labels)):
            return set()
        async with self._looking:
            known = {label: self._is_ours[label] for label in labels if label in self._is_ours}
            unfound = labels - known.keys()
            if unfound:
                async for entry in self._service.log.read(WeightsPublished.topic):
                    if isinstance(entry.event, WeightsPublished):
                        unfound.discard(entry.event.label)
            if unfound:
                unfound -= await asyncio.to_thread(self._read_recording)
            found = {label: label not in unfound for label in labels - known.keys()}
            self._is_ours.update(found)
        return {label for label, is_ours in (known | found).items() if not is_ours}

    def _note(self, entry: Entry) -> None:
        if isinstance(entry.event, WeightsPublished):
            self._is_ours[entry.event.label] = True

    def _read_recording(self) -> set[str]:
        """Return the recorded labels, with those that a refill abandoned: an engine may have outlived the broker."""
        return Recording(self._service.run_dir).labels()
