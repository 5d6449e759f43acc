"""Events about the run as a whole: its config, an operator's requests, damage, and its end."""

from schemas.events.base import BaseEvent
from schemas.payload import Count


class RunConfigured(BaseEvent, frozen=True, kw_only=True):
    """The config from here on. From the recorder, when it opens the log and finds another config there or none."""

    topic = "config"
    toml: str
    code: dict[str, str] = {}
    """By config key, a checksum of the user's code that it names. Empty before format 4, and without a launcher."""


class PauseSet(BaseEvent, frozen=True, kw_only=True):
    """An operator's pause, or its end."""

    topic = "control.pause"
    paused: bool


class CheckpointRequested(BaseEvent, frozen=True, kw_only=True):
    """Asks the trainer for a checkpoint after its present step. The next `CheckpointSaved` answers it."""

    topic = "control.checkpoint"
    stopping: bool = False
    """Whether the run is about to be stopped. The trainer then reports no step after the checkpoint, as it would be lost."""


class RunFinished(BaseEvent, frozen=True, kw_only=True):
    topic = "control.finished"
    step: Count
    early: bool = False
    """Whether a packer ended the run before its last step."""


class DamageFound(BaseEvent, frozen=True, kw_only=True):
    """A file that the run needs is missing, or fails its checksum. The recorder answers by refilling the log without it."""

    topic = "damage"
    path: str
    """A checkpoint, published weights or a payload, relative to the run directory."""
    problem: str
    """One line for the user, which names the file."""
    mended: bool = False
    """Set by that refill."""


class SetAside(BaseEvent, frozen=True, kw_only=True):
    """Stands in the place of a message that is no valid event."""

    topic = "set_aside"
    found_on: str
    size: int
    reason: str
