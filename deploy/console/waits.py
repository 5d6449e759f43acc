"""When a run counts as stalled, and the lines that say what it then waits for.

Some service of a healthy run is always waiting for another, so waits are shown only during a stall.
"""

from collections.abc import Mapping, Sequence

from schemas.runtime.live import EngineProgress, Progress

START_PATIENCE_S = 120
"""A start counts as stalled when it has not advanced for this long."""
_SHORTEST_PATIENCE_S = 30
_LONGEST_PATIENCE_S = 3600
_NAMES_SHOWN = 6
_LINES_SHOWN = 8


def patience_after(step_s: float) -> float:
    """How long the next step may take before the run counts as stalled, given how long the last step took."""
    return min(max(2 * step_s, _SHORTEST_PATIENCE_S), _LONGEST_PATIENCE_S)


class StallClock:
    """Times how long a run has gone without advancing: to another step, or to another stage of its start."""

    def __init__(self, now: float) -> None:
        self._state: tuple[int, str | None] | None = None
        self._since = now
        self._patience_s: float = START_PATIENCE_S
        self.quiet_s = 0.0

    def update(self, progress: Progress | None, stage: str | None, now: float) -> bool:
        """Note the run's present state, and return whether it has advanced."""
        state = (progress.step if progress else 0, stage)
        has_advanced = state != self._state
        if has_advanced:
            self._patience_s = START_PATIENCE_S if stage else patience_after(now - self._since)
            self._state, self._since = state, now
        elif progress and progress.paused:
            self._since = now
        self.quiet_s = now - self._since
        return has_advanced

    @property
    def is_stalled(self) -> bool:
        return self.quiet_s >= self._patience_s


def name_list(names: Sequence[str]) -> str:
    if len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMES_SHOWN - 1])} and {len(names) - _NAMES_SHOWN + 1} more"


def is_still_loading(engine: EngineProgress) -> bool:
    """Whether the engine has yet to serve, and nothing else is wrong. It answers no call until its model is loaded."""
    return engine.is_starting and not engine.label and (not engine.problem or " did not answer " in engine.problem)


def silent_engines(progress: Progress | None) -> dict[str, str]:
    """By name, the failed call to each engine that has not answered yet."""
    engines = progress.engines if progress else []
    return {engine.name: engine.problem for engine in engines if engine.problem and is_still_loading(engine)}


def own_waits(waiting: Mapping[str, str], progress: Progress | None) -> dict[str, str]:
    """Leave out the waits that only repeat an engine's problem, which is shown with that engine."""
    problems = [engine.problem for engine in progress.engines if engine.problem] if progress else []
    return {name: what for name, what in waiting.items() if not any(problem in what for problem in problems)}


def stall_lines(starting: Mapping[str, str], waiting: Mapping[str, str], progress: Progress | None) -> list[str]:
    """Explain a stall. `starting` has the state of each process that is not up, and `waiting` each service's wait."""
    engines = {
        name: f"not serving yet: {problem}"
        for name, problem in silent_engines(progress).items()
        if name not in starting
    }
    services = {name: f"waiting for {what}" for name, what in own_waits(waiting, progress).items()}
    return [line for states in (starting, engines, services) for line in _capped_lines(states)]


def names_by_state(states: Mapping[str, str]) -> dict[str, list[str]]:
    """Given the state of each process by name, list the processes that are in each state."""
    names: dict[str, list[str]] = {}
    for name, state in states.items():
        names.setdefault(state, []).append(name)
    return names


def _capped_lines(states: Mapping[str, str]) -> list[str]:
    lines = [f"{name_list(names)}: {state}" for state, names in names_by_state(states).items()]
    shown = lines[:_LINES_SHOWN]
    return shown if len(lines) <= _LINES_SHOWN else [*shown, f"and {len(lines) - _LINES_SHOWN} more such lines"]
