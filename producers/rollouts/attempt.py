"""How far a group's rollouts have got, and the record of that for a group which is dropped."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from producers.envs.api import DropGroup, Task
from producers.envs.mixture import Assignment
from producers.envs.plain_values import as_json, fields_as_json
from producers.rollouts.trajectory import Trajectory
from router.generate import Session
from schemas.dropped_payload import MAX_DROPPED_ROLLOUTS, DroppedGroup, Passage, encode_dropped
from schemas.events import label_step

Decode = Callable[[Sequence[int]], str]
_MOST_ENGINES = 16


@dataclass
class Attempt:
    """One worker's run of one group."""

    trajectories: list[Trajectory] = field(default_factory=list)
    """One for each rollout that has begun. They grow as the rollouts go on."""
    given_up: DropGroup | None = None
    """Why the worker has cancelled it, if the group is to be dropped for that."""
    session: Session | None = None

    @property
    def engines(self) -> list[str]:
        """The names of the engines that have answered so far, or of the latest if there are many."""
        return list(self.session.engines)[-_MOST_ENGINES:] if self.session else []

    @property
    def oldest_step(self) -> int | None:
        """The step of the oldest weights in any reply so far, or None before the first reply."""
        samples = (sample for trajectory in self.trajectories for sample in trajectory.samples())
        return min((label_step(span.label) for sample in samples for span in sample.sampled), default=None)

    def record(self, assignment: Assignment, drop: DropGroup, decode: Decode) -> bytes:
        """Return the bytes of the dropped group's payload."""
        task = _task_of(assignment)
        return encode_dropped(
            DroppedGroup(
                prompt=as_json(task.prompt),
                answer=as_json(task.answer),
                fields=fields_as_json(task.fields),
                transcripts=[_transcript(each, decode) for each in self.trajectories[:MAX_DROPPED_ROLLOUTS]],
                stack=_stack(drop),
                cut=len(self.trajectories) > MAX_DROPPED_ROLLOUTS,
            )
        )


def _task_of(assignment: Assignment) -> Task:
    """An environment's `tasks` may hold objects of any kind, and may load each one only when it is asked for."""
    try:
        task: Any = assignment.task
        return Task(getattr(task, "prompt", task), getattr(task, "answer", None), getattr(task, "fields", {}))
    except Exception as error:
        return Task(f"[reading the task raised {type(error).__name__}]")


def _transcript(trajectory: Trajectory, decode: Decode) -> list[Passage]:
    return [Passage(decode(tokens), label, starts_sample) for tokens, label, starts_sample in trajectory.stretches()]


def _stack(drop: DropGroup) -> str:
    """Return the traceback of the error behind `drop`, and any notes that were added to `drop` itself."""
    lines = traceback.format_exception(drop.__cause__) if drop.__cause__ else []
    return "".join([*lines, *getattr(drop, "__notes__", ())])
