"""What the admin reports of an engine. `run_labels` are the labels of this run's weights; no other is reported."""

from collections.abc import Collection

from msgspec.structs import replace

from consumers.engine_admin.joined_unit import JoinedUnit
from consumers.engine_admin.unit import Engine, Unit
from schemas.events import EngineState


def engine_state(unit: Unit, engine: Engine, run_labels: Collection[str]) -> EngineState:
    """Return the state of one of the run's own engines. One that is unwell or late has a problem and no label."""
    problem = engine.problem or unit.problem
    if not problem and unit.late:
        problem = "its weight update is taking much longer than the other engines' did"
    status = None if problem else unit.settled
    label = status.label if status and status.label in run_labels else None
    return EngineState(engine.client.address.name, label, unit.paused_s, problem, bool(status and status.paused))


def joined_engine_state(unit: JoinedUnit, engine: Engine, run_labels: Collection[str]) -> EngineState:
    """Return the state of an engine that has joined. It has a label only while the router may send it requests."""
    state = replace(engine_state(unit, engine, run_labels), joined=True)
    if unit.in_rotation:
        return state
    label = unit.settled.label if unit.routed and unit.settled else None
    problem = state.problem or unit.why_out
    return replace(state, label=label if label in run_labels else None, paused_s=0.0, problem=problem)
