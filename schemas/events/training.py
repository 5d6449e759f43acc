"""Events about the model: what the trainer has made of it, how it scores, and which engines serve it."""

from msgspec import Struct

from schemas.events.base import BaseEvent, Label, RunPath, label_step
from schemas.events.decisions import PLAIN_BATCHING, Batching
from schemas.payload import Count
from schemas.routed_experts import MoeLayout


class ModelAnnounced(BaseEvent, frozen=True, kw_only=True):
    """What the services without torch need to know of the model. From the trainer."""

    topic = "model"
    layout: MoeLayout | None
    vocab_size: int
    max_positions: int | None
    batching: Batching = PLAIN_BATCHING


class StepTrained(BaseEvent, frozen=True, kw_only=True):
    """A step's metrics. After a crash the steps since the checkpoint appear again, and the later event counts."""

    topic = "trained"
    step: Count
    metrics: dict[str, int | float | None]


class Evaluated(BaseEvent, frozen=True, kw_only=True):
    """The held-out tasks' results, with every token sampled from the weights `label`."""

    topic = "evaluated"
    label: Label
    metrics: dict[str, int | float | None]

    @property
    def step(self) -> int:
        return label_step(self.label)


class CheckpointSaved(BaseEvent, frozen=True, kw_only=True):
    """The checkpoint is complete once the recorder has synced this event, and with it everything before."""

    topic = "checkpoint"
    step: Count
    path: RunPath
    checksum: str = ""
    """Of the directory's list of checksums (`schemas.runtime.checksums`). Empty before format 3."""


class WeightsPublished(BaseEvent, frozen=True, kw_only=True):
    """The weights that engines should serve."""

    topic = "control.weights"
    label: Label
    path: RunPath | None
    """None for the model that the run started from."""
    withdrawn: bool = False
    """Set by a refill. Weights are not synced to disk, so after a broker is lost the trainer publishes them again."""
    checksum: str = ""
    """Of the directory's list of checksums. Empty for the model that the run started from, and before format 3."""

    @property
    def step(self) -> int:
        return label_step(self.label)


class EngineState(Struct, frozen=True):
    name: str
    label: Label | None
    """None while it cannot serve."""
    paused_s: float = 0.0
    """How long it stood paused for the update to `label`."""
    problem: str | None = None
    paused: bool = False
    joined: bool = False
    """Whether it has joined the live run, and so is none of those that the config deploys."""


class EnginesReported(BaseEvent, frozen=True, kw_only=True):
    topic = "engines"
    engines: list[EngineState]
