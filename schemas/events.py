"""Every event of the log.

Recordings outlive code: a field may be added with a default, and none may change its meaning. Events name each other
by id, never by position in a stream, and name files relative to the run directory.
"""

import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field, msgpack

from schemas.columns import LOGPROBS, TOKENS, Column
from schemas.payload import Count, Payload
from schemas.routed_experts import MoeLayout

_LABEL = re.compile(r"\A[0-9]{1,12}-[0-9a-f]{8}\Z")
Label = Annotated[str, Meta(pattern=_LABEL.pattern)]
"""One publication of weights: the step, and a random part so that a step trained again has another label."""
RunPath = Annotated[str, Meta(pattern=r"\A(weights|checkpoints)/[0-9a-z_-]+\Z")]


def new_label(step: int) -> str:
    return f"{step}-{secrets.token_hex(4)}"


def is_label(text: str) -> bool:
    return bool(_LABEL.match(text))


def label_step(label: str) -> int:
    return int(label.partition("-")[0])


class _Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    topic: ClassVar[str]

    @property
    def subject(self) -> str:
        """Where in the log the event goes. It is built from constants and integers alone."""
        return self.topic


class RunConfigured(_Event, frozen=True, kw_only=True):
    """The config from here on. From the recorder, when it opens the log and finds another config there or none."""

    topic = "config"
    toml: str


class Batching(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a trainer runs micro-batches, as far as that changes the plan. By default it runs every token of every sample."""

    layout: Literal["packed", "shared_tokens", "shared_routes", "padded"] = "packed"
    """What is computed of a micro-batch.

    `packed`: every token. `shared_tokens`: a prefix of equal tokens only once. `shared_routes`: the same, where the
    routes are equal too. `padded`: a row for each sample, as long as the longest.
    """
    context_ranks: Annotated[int, Meta(ge=1)] = 1
    """Ranks that split each micro-batch, and each compute up to `packer.max_tokens` of it."""
    skips_zero_advantages: bool = False
    """Whether samples without an advantage may be left out, since the loss gives them no gradient."""

    def capacity(self, max_tokens: int) -> int:
        """The tokens that one micro-batch may compute under `packer.max_tokens`. A longer sample is truncated."""
        return max_tokens * self.context_ranks


PLAIN_BATCHING = Batching()


class ModelAnnounced(_Event, frozen=True, kw_only=True):
    """What the services without torch need to know of the model. From the trainer."""

    topic = "model"
    layout: MoeLayout | None
    vocab_size: int
    max_positions: int | None
    batching: Batching = PLAIN_BATCHING


class GroupsOpened(_Event, frozen=True, kw_only=True):
    """A worker takes new groups, or those of a worker that has gone. Chained by compare-and-set."""

    topic = "opened"
    worker: str
    """Empty when the groups are released for any worker to take."""
    groups: list[Count]
    served_step: Count | None = None
    """The step of the oldest weights that can sample these groups. None when they are released."""


class Span(Struct, frozen=True, array_like=True, gc=False):
    """Tokens `start` to `end`, half-open, were sampled from the weights `label`."""

    start: Count
    end: Count
    label: Label


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """One unbroken token sequence: a prompt, and every turn that extended it."""

    length: Count
    sampled: list[Span]


class Rollout(Struct, frozen=True, array_like=True, gc=False):
    reward: float
    finish_reason: str
    """Why its last turn ended."""
    samples: list[Sample]


class PrefixTree(Struct, frozen=True, array_like=True):
    """What a group's samples have in common, as the leaves of their prefix tree from left to right."""

    order: list[Count]
    """Every sample's number in the group."""
    shared: list[Count]
    """For each in that order, how many of its first tokens the one before it has too."""


class GroupFinished(_Event, frozen=True, kw_only=True):
    """The rollouts of one task. The first result of a group in the log is the one that counts.

    `schemas.group_payload` lays out its payload.
    """

    topic = "results"
    group: Count
    env: str
    task: Count
    """The task's index in its environment."""
    oldest_step: Count
    """Of the weights that sampled any of its tokens."""
    rollouts: list[Rollout]
    payload: Payload
    columns: tuple[Column, ...] = (TOKENS, LOGPROBS)
    """The default is what format 1 stored without naming it."""
    metrics: dict[str, list[float | None]] = {}
    """Figures other than the reward. Each has a value for every rollout, or None where that rollout gave none."""
    split: str | None = None
    """The task's value of `env.NAME.split_by`."""
    masked: list[Count] = []
    """The rollouts whose rewards count in the group's advantages, and whose tokens are left out of the loss."""
    turn_returns: list[list[float]] = []
    """With credit for turns: each rollout's return from each of its turns on. `CREDIT_TURN` has each token's turn."""
    tie: str = ""
    """Why `packer.drop_no_signal` is to drop the group even if its rewards differ, or empty."""
    token_prefixes: PrefixTree | None = None
    """The prefixes of equal tokens. None if there are none, and in a group from before they were recorded."""
    route_prefixes: PrefixTree | None = None
    """The prefixes of equal tokens and equal routes. None if those are `token_prefixes`."""

    def samples(self) -> Iterator[Sample]:
        return (sample for rollout in self.rollouts for sample in rollout.samples)


class GroupDropped(_Event, frozen=True, kw_only=True):
    """A worker gave a group up."""

    topic = "results"
    group: Count
    env: str
    task: Count
    reason: str
    detail: str
    payload: Payload | None = None
    """The task, and what its rollouts had said so far. Only people read it, so the run goes on if it is lost."""


SKIPPED_EASY = "skipped_easy"
SKIPPED_HARD = "skipped_hard"
SKIP_REASONS = frozenset({SKIPPED_EASY, SKIPPED_HARD})
"""Of groups that sampling by difficulty passed over. Nothing was sampled for them, and nothing went wrong."""


class RewardSum(Struct, frozen=True, array_like=True):
    total: float = 0
    rollouts: Count = 0

    def plus(self, group: GroupFinished) -> "RewardSum":
        rewards = [rollout.reward for rollout in group.rollouts]
        return RewardSum(self.total + sum(rewards), self.rollouts + len(rewards))


class Totals(Struct, frozen=True, kw_only=True):
    """The totals after a packer's decision, from which a reader can go on without any earlier one."""

    step: Count = 0
    opened: Count = 0
    trained: Count = 0
    dropped: dict[str, int] = {}
    pending: list[Count] = []
    filtered: dict[str, RewardSum] = {}
    """By environment, the rewards of the groups dropped as `no_signal` since the last step."""

    @property
    def first_pending(self) -> int:
        """Of a step's totals: every group before this one was trained or dropped."""
        return min(self.pending, default=self.opened)


class Drop(Struct, frozen=True, array_like=True):
    group: Count
    reason: str
    detail: str


class AcceptedGroup(Struct, frozen=True, array_like=True):
    """A group that has passed a packer's checks."""

    group: Count
    advantages: list[float]
    """One for each rollout."""


class PlannedUpdate(Struct, frozen=True, array_like=True):
    groups: list[Count]
    """Indices into the step's groups."""
    micro_batches: Count
    """How many of each rank's micro-batches, after those of the earlier updates, hold these groups."""


class RankPlan(Struct, frozen=True, kw_only=True):
    max_tokens: int
    ranks: list[list[list[Count]]]
    """For each data rank its micro-batches, each a list of indices into the step's samples, in the order of its groups."""
    updates: list[PlannedUpdate] = []
    """Empty for a step of one update."""
    batching: Batching = PLAIN_BATCHING
    """What it was planned for. A skipped sample is in no micro-batch."""


class DropsCommitted(_Event, frozen=True, kw_only=True):
    """A packer drops groups between steps, which frees their slots. On the same chain as `StepCommitted`."""

    topic = "decisions"
    drops: list[Drop]
    totals: Totals = field(name="books")
    ends_run: str = ""
    """Why no step will follow the last committed one, if none will. A refill clears it, so the run can be resumed."""


class StepCommitted(_Event, frozen=True, kw_only=True):
    """A step's manifest, and the only commit point. Chained by compare-and-set."""

    topic = "decisions"
    taken: list[AcceptedGroup]
    drops: list[Drop]
    plan: RankPlan
    totals: Totals = field(name="books")
    filtered: dict[str, RewardSum] = {}
    """By environment, the rewards of the groups dropped as `no_signal` while this step was filled."""
    straggler_wait_s: float = 0
    """How long it could have been filled with younger groups, and waited for older ones."""

    @property
    def step(self) -> int:
        return self.totals.step


class UpdateSize(Struct, frozen=True, array_like=True):
    micro_batches: Count
    """On each rank."""
    loss_tokens: Count
    """Over all ranks, like `rollouts`."""
    rollouts: Count


class BatchesBuilt(_Event, frozen=True, kw_only=True):
    """One rank's micro-batches (`schemas.micro_batches`). They can be built again, so they are not recorded."""

    topic = "batches"
    step: Count
    ranks: Count
    """The size of the trainer's data axis."""
    rank: Count
    payload: Payload
    loss_tokens: Count
    """Over all ranks, like the rest."""
    rollouts: Count
    metrics: dict[str, float]
    updates: list[UpdateSize] = []
    """Empty for a step of one update."""
    batching: Batching = PLAIN_BATCHING
    """What they were built for. A trainer that has announced another ignores them, and a packer builds them again."""

    @property
    def subject(self) -> str:
        return batches_subject(self.ranks, self.rank)


def batches_subject(ranks: int, rank: int) -> str:
    return f"{BatchesBuilt.topic}.{ranks}.{rank}"


class StepTrained(_Event, frozen=True, kw_only=True):
    """A step's metrics. After a crash the steps since the checkpoint appear again, and the later event counts."""

    topic = "trained"
    step: Count
    metrics: dict[str, int | float | None]


class Evaluated(_Event, frozen=True, kw_only=True):
    """The held-out tasks' results, with every token sampled from the weights `label`."""

    topic = "evaluated"
    label: Label
    metrics: dict[str, int | float | None]

    @property
    def step(self) -> int:
        return label_step(self.label)


class CheckpointSaved(_Event, frozen=True, kw_only=True):
    """The checkpoint is complete once the recorder has synced this event, and with it everything before."""

    topic = "checkpoint"
    step: Count
    path: RunPath


class WeightsPublished(_Event, frozen=True, kw_only=True):
    """The weights that engines should serve."""

    topic = "control.weights"
    label: Label
    path: RunPath | None
    """None for the model that the run started from."""
    withdrawn: bool = False
    """Set by a refill. Weights are not synced to disk, so after a broker is lost the trainer publishes them again."""

    @property
    def step(self) -> int:
        return label_step(self.label)


class PauseSet(_Event, frozen=True, kw_only=True):
    """An operator's pause, or its end."""

    topic = "control.pause"
    paused: bool


class CheckpointRequested(_Event, frozen=True, kw_only=True):
    """Asks the trainer for a checkpoint after its present step. The next `CheckpointSaved` answers it."""

    topic = "control.checkpoint"


class RunFinished(_Event, frozen=True, kw_only=True):
    topic = "control.finished"
    step: Count
    early: bool = False
    """Whether a packer ended the run before its last step."""


class EngineState(Struct, frozen=True):
    name: str
    label: Label | None
    """None while it cannot serve."""
    paused_s: float = 0
    """How long it stood paused for the update to `label`."""
    problem: str | None = None
    paused: bool = False


class EnginesReported(_Event, frozen=True, kw_only=True):
    topic = "engines"
    engines: list[EngineState]


class DamageFound(_Event, frozen=True, kw_only=True):
    """A file that the run needs is missing, or fails its checksum. The recorder answers by refilling the log without it."""

    topic = "damage"
    path: str
    """A checkpoint, published weights or a payload, relative to the run directory."""
    problem: str
    """One line for the user, which names the file."""
    mended: bool = False
    """Set by that refill."""


class SetAside(_Event, frozen=True, kw_only=True):
    """Stands in the place of a message that is no valid event."""

    topic = "set_aside"
    found_on: str
    size: int
    reason: str


Decision = DropsCommitted | StepCommitted
Event = (
    RunConfigured
    | ModelAnnounced
    | GroupsOpened
    | GroupFinished
    | GroupDropped
    | DropsCommitted
    | StepCommitted
    | BatchesBuilt
    | StepTrained
    | Evaluated
    | CheckpointSaved
    | WeightsPublished
    | PauseSet
    | CheckpointRequested
    | RunFinished
    | EnginesReported
    | DamageFound
    | SetAside
)

MAX_EVENT_BYTES = 1_000_000
"""Leaves room for headers in a stock server's largest message."""

encode_event = msgpack.Encoder().encode
_decoder: msgpack.Decoder[Any] = msgpack.Decoder(Event)


def decode_event(subject: str, data: bytes) -> Event:
    """Decode a message. It never raises: what cannot be read comes back as `SetAside`."""
    if len(data) > MAX_EVENT_BYTES:
        return SetAside(found_on=subject, size=len(data), reason=f"larger than {MAX_EVENT_BYTES} bytes")
    try:
        event: Event = _decoder.decode(data)
    except Exception as error:  # Also what a field's own checks raise, and a length that no memory holds.
        return SetAside(found_on=subject, size=len(data), reason=str(error)[:500] or type(error).__name__)
    if event.subject != subject:
        return SetAside(found_on=subject, size=len(data), reason=f"{type(event).__name__} belongs on {event.subject}")
    return event
