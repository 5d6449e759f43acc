"""The report's timeline: a run's events by the clock, in a lane for each kind."""

from datetime import timedelta

from deploy.inspection.charts import ticks
from deploy.inspection.timeline import CHANGES, describe_entry
from deploy.inspection.views import Json

_MOST_MARKS = 2000
_LANES = {"step": "steps", "update": "weight updates", "checkpoint": "checkpoints", "evaluation": "evaluations"}


def timeline_lanes(entries: list[Json]) -> Json | None:
    """Lay out the timeline's marks. Positions and widths are fractions of the run's length."""
    if not entries:
        return None
    began = entries[0]["time"]
    length = max(entries[-1]["time"] - began, 1e-3)
    lanes: dict[str, dict[int, tuple[float, float, str]]] = {
        name: {} for name in [*_LANES.values(), "pauses", "changes"]
    }
    paused_at = None
    for entry in [*entries, {"kind": "resume", "time": began + length}]:
        at, kind = (entry["time"] - began) / length, entry["kind"]
        if kind == "pause" and paused_at is None:
            paused_at = at
        elif kind == "resume" and paused_at is not None:
            lanes["pauses"][len(lanes["pauses"])] = (
                paused_at,
                at - paused_at,
                f"paused for {(at - paused_at) * length:.0f} s",
            )
            paused_at = None
        elif kind == "update" and entry["label"]:
            width, words = (
                min(entry["paused_s"] / length, at),
                f"{entry['engine']} paused {entry['paused_s']:.2f} s for {entry['label']}",
            )
            lanes[_LANES[kind]][int(at * _MOST_MARKS)] = at - width, width, words
        elif kind in CHANGES:
            lanes["changes"][int(at * _MOST_MARKS)] = at, 0, describe_entry(entry)
        elif kind in _LANES and kind != "update":
            lanes[_LANES[kind]][int(at * _MOST_MARKS)] = at, 0, f"{kind} {entry['step']}"
    times = [(seconds / length, str(timedelta(seconds=round(seconds)))) for seconds in ticks(0, length)]
    return {"lanes": {name: list(marks.values()) for name, marks in lanes.items() if marks}, "ticks": times}
