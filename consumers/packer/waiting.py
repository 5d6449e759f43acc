"""The finished groups that no decision lists yet, sorted by what the next step can do with them."""

from bus.ledger import Ledger
from schemas.events import AcceptedGroup, Drop, DropsCommitted, Event, GroupFinished, StepCommitted

Verdict = AcceptedGroup | Drop
"""The result of a group's checks."""


class WaitingGroups:
    """Each of the ledger's finished groups is in one of `unchecked`, `fresh` and `rejected`.

    A result or a drop touches only its own group. A step sorts all of them again, since it makes them a step older.
    """

    def __init__(self, ledger: Ledger, lag_limit: int) -> None:
        self._ledger = ledger
        self._lag_limit = lag_limit
        self.verdicts: dict[int, Verdict] = {}
        """The verdict on each checked group. One that passed and has since grown stale still has its `AcceptedGroup` here."""
        self.unchecked: dict[int, GroupFinished] = {}
        self.fresh: dict[int, AcceptedGroup] = {}
        """Those that the next step may train on."""
        self.rejected: dict[int, Drop] = {}
        self._sort_all()

    def add_verdict(self, verdict: Verdict) -> None:
        """Take a group out of `unchecked`, unless another packer has decided on it meanwhile."""
        if (group := self.unchecked.pop(verdict.group, None)) is None:
            return
        self.verdicts[group.group] = verdict
        step = self._ledger.totals.step + 1
        if isinstance(verdict, Drop):
            self.rejected[group.group] = verdict
        elif (lag := step - 1 - group.oldest_step) > self._lag_limit:
            self.rejected[group.group] = Drop(group.group, "stale", f"{lag} steps behind at step {step}")
        else:
            self.fresh[group.group] = verdict

    def note(self, event: Event) -> None:
        """Note an event that has just reached the ledger."""
        match event:
            case GroupFinished() if self._ledger.finished.get(event.group) is event:
                self.unchecked[event.group] = event
            case DropsCommitted():
                for drop in event.drops:
                    for groups in self.verdicts, self.unchecked, self.fresh, self.rejected:
                        groups.pop(drop.group, None)
                # A packer that fell behind a checkpoint finds groups settled by decisions that were trimmed away.
                if len(self.verdicts) + len(self.unchecked) != len(self._ledger.finished):
                    self._sort_all()
            case StepCommitted():
                self._sort_all()

    def _sort_all(self) -> None:
        verdicts = self.verdicts
        self.unchecked = dict(self._ledger.finished)
        self.verdicts, self.fresh, self.rejected = {}, {}, {}
        for verdict in verdicts.values():
            self.add_verdict(verdict)
