"""A unit that has joined the live run, and the rule for when it gets requests."""

from collections.abc import Collection, Sequence

from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.unit import Unit, Weights
from schemas.config.inference import PauseMode
from schemas.events.roster import CATCHING_UP

_TOO_SLOW_AFTER = 3
"""A unit is reported as too slow once this many of its loads have ended after newer weights were published."""


class JoinedUnit(Unit):
    """It always loads weights from their directory, and is in the rotation only once it has caught up."""

    def __init__(self, clients: Sequence[AdminClient], pause_mode: PauseMode) -> None:
        super().__init__(clients, pause_mode)
        self.admitted = False
        """Whether it has caught up with the wanted weights, and has been well and in time ever since."""
        self.draining = False
        self.routed = False
        """Whether the router may have it in its list."""
        self._outdated: set[str] = set()
        """The weights that it has loaded too late since it was last admitted. It stops growing at `_TOO_SLOW_AFTER`."""

    @property
    def in_rotation(self) -> bool:
        return super().in_rotation and self.admitted and not self.draining

    @property
    def is_ready_for_requests(self) -> bool:
        """Whether it is in the rotation and knows that. Until it does, the router would find it unhealthy."""
        return self.in_rotation and all(engine.told_in for engine in self.engines)

    def review_admission(self, wanted: Weights | None, run_labels: Collection[str]) -> None:
        """Admit it only with the wanted weights, so that it never takes `served_step` back or meets an evaluation."""
        label = self.settled.label if self.settled and super().in_rotation else None
        is_current = wanted is not None and label == wanted.label
        self.admitted = is_current or (self.admitted and label in run_labels)
        if self.admitted:
            self._outdated.clear()
        elif self.loaded and self.loaded != wanted and len(self._outdated) < _TOO_SLOW_AFTER:
            self._outdated.add(self.loaded.label)

    @property
    def why_out(self) -> str:
        """Why it gets no requests although it is well."""
        if self.draining:
            return "it is draining"
        if len(self._outdated) >= _TOO_SLOW_AFTER:
            return "it takes longer to load weights than the run takes over a step, so it never has the newest"
        return CATCHING_UP

    def snapshot(self) -> object:
        return super().snapshot(), self.admitted, self.draining, self.routed, self.is_ready_for_requests, self.why_out
