"""What a supervisor needs to know of a process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from deploy.planning.probes import Probe


class Lifetime(Enum):
    """When a process is expected to exit."""

    REQUIRED = auto()
    """The run has succeeded once all of these have exited 0."""
    ENDS_WITH_RUN = auto()
    """Exits 0 by itself when the run is finished."""
    UNTIL_STOPPED = auto()
    """Runs until it is stopped, so any exit is a fault."""


STOP_ORDER = (
    ("rollouts", "packer", "trainer", "engine_admin"),
    ("recorder", "monitor", "router"),
    ("engine", "teacher", "nats"),
)
"""Roles that stop together. Each outlives its clients, and the recorder outlives the writers."""


@dataclass(frozen=True, kw_only=True)
class ProcessSpec:
    name: str
    role: str
    node: str
    command: list[str]
    lifetime: Lifetime
    probe: Probe
    after: Mapping[str, Probe] = field(default_factory=dict)
    """By name, what must be healthy before each start. These may be on other nodes."""
    env: Mapping[str, str] = field(default_factory=dict)
    default_env: Mapping[str, str] = field(default_factory=dict)
    """Variables to set only where the user's environment lacks them."""
    url: str | None = None
    under_torchrun: bool = False
    written_in_go: bool = False
    """Such a program exits 2 when it crashes, which from any other process means a refusal."""
    restart_group: str | None = None
    """Names the processes that share collectives with it. When one dies, all are replaced."""
    drains: bool = False
    """Whether it has requests to finish after a scheduler's SIGTERM."""
    files: Mapping[Path, str] = field(default_factory=dict)
    """Files to write before the process starts, with their text."""
    memory_advice: str = ""
    """What to tell the user to change if it runs out of memory."""
