"""Taking an engine that has joined off the roster, when its replies keep being dropped and the run's own are not."""

from collections import Counter

from bus.ledger import Ledger
from bus.service import Service
from schemas.events import Event, GroupDropped, GroupFinished, RosterChanged
from schemas.events.roster import Departure, by_unit

_GROUPS_IN_A_ROW = 16
_TIMES_THE_OWN = 4
"""A joined engine is faulty only if it has spoilt this many times as many groups as any of the run's own engines.

Bad weights or a bad task spoil the replies of every engine.
"""


class FaultyEngines:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._in_a_row: Counter[str] = Counter()
        """By engine, the groups that its replies have spoilt since it last had a part in a finished one."""
        self._last_detail: dict[str, str] = {}

    def note(self, event: Event) -> None:
        if isinstance(event, GroupFinished) and self._in_a_row:
            for name in set().union(*event.engines):
                self._in_a_row.pop(name, None)
        elif isinstance(event, GroupDropped):
            self._in_a_row.update(event.blamed)
            self._last_detail |= dict.fromkeys(event.blamed, event.detail)
        elif isinstance(event, RosterChanged):
            for departure in event.departures:
                self._in_a_row.pop(departure.name, None)

    def roster_without_one(self) -> RosterChanged | None:
        """Return the roster without the unit of a faulty engine, if it has one."""
        if not (roster := self._ledger.roster) or max(self._in_a_row.values(), default=0) < _GROUPS_IN_A_ROW:
            return None
        own = max((self._in_a_row[engine.name] for engine in self._ledger.engines if not engine.joined), default=0)
        limit = max(_GROUPS_IN_A_ROW, _TIMES_THE_OWN * own)
        for unit in by_unit(roster.engines):
            if faulty := next((engine.name for engine in unit if self._in_a_row[engine.name] >= limit), None):
                reason = f"its replies spoilt {self._in_a_row[faulty]} groups in a row; {self._last_detail[faulty]}"
                return RosterChanged(
                    engines=[engine for engine in roster.engines if engine not in unit],
                    departures=[Departure(name=engine.name, reason=reason) for engine in unit],
                )
        return None


async def dismiss_faulty_engines(service: Service[Ledger]) -> None:
    """Take each faulty engine off the roster, for ever."""
    faulty = FaultyEngines(service.ledger)
    service.observers.append(lambda entry: faulty.note(entry.event))
    while True:
        await service.propose(await service.until(faulty.roster_without_one))
