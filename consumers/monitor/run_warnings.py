"""What the user is told of damaged files, of engines that give bad replies, and of steps that could not train."""

from collections import deque

from schemas.events import DamageFound, Event, GroupDropped, StepTrained

_KEPT = 5


class RunWarnings:
    """The latest warnings of each kind, so that many of one kind hide none of the other."""

    def __init__(self) -> None:
        self._damage: deque[str] = deque(maxlen=_KEPT)
        self._replies: deque[str] = deque(maxlen=_KEPT)
        self._blamed: set[str] = set()
        self._steps: deque[str] = deque(maxlen=_KEPT)

    def note(self, event: Event) -> None:
        if isinstance(event, DamageFound) and event.problem not in self._damage:
            self._damage.append(event.problem)
        elif isinstance(event, GroupDropped) and not self._blamed.issuperset(event.blamed):
            self._blamed.update(event.blamed)
            self._replies.append(f"group {event.group} was dropped for the reply of {event.detail}")
        elif isinstance(event, StepTrained) and (warning := _step_warning(event)) and warning not in self._steps:
            self._steps.append(warning)

    def lines(self) -> list[str]:
        return [*self._damage, *self._replies, *self._steps]


def _step_warning(trained: StepTrained) -> str | None:
    if skipped := trained.metrics.get("update_skipped"):
        updates = "an update" if skipped == 1 else f"{skipped:g} updates"
        return f"step {trained.step} skipped {updates}, because the gradient was not finite"
    if trained.metrics.get("tokens") == 0:
        return f"step {trained.step} had no token to train on: every rollout was masked or truncated away"
    return None
