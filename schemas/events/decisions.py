"""Events from packers: what is dropped, what each step trains, and its micro-batches."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from schemas.events.base import BaseEvent
from schemas.events.groups import GroupFinished
from schemas.events.steering import SettingChange
from schemas.payload import Count, Payload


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


class RewardSum(Struct, frozen=True, array_like=True):
    total: float = 0.0
    rollouts: Count = 0

    def plus(self, group: GroupFinished) -> "RewardSum":
        rewards = [rollout.reward for rollout in group.rollouts]
        return RewardSum(self.total + sum(rewards), self.rollouts + len(rewards))


class Totals(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The totals after a packer's decision. Their size does not depend on how many groups are pending."""

    step: Count = 0
    opened: Count = 0
    trained: Count = 0
    dropped: dict[str, int] = {}
    settled_before: Count | None = None
    """Read it as `first_pending`. None in formats 1 and 2, which have `listed_pending` in its place."""
    listed_pending: list[Count] = field(default_factory=list, name="pending")
    """In formats 1 and 2, every pending group."""
    filtered: dict[str, RewardSum] = {}
    """By environment, the rewards of the groups dropped as `no_signal` since the last step."""

    @property
    def first_pending(self) -> int:
        """The oldest pending group, or `opened` if there is none. Every group before it was trained or dropped."""
        if self.settled_before is None:
            return min(self.listed_pending, default=self.opened)
        return self.settled_before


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
    """How many of each rank's micro-batches, after those of the earlier updates, hold these groups. 0 without `ranks`."""


class RankPlan(Struct, frozen=True, kw_only=True):
    max_tokens: int
    ranks: list[list[list[Count]]]
    """For each data rank its micro-batches, each a list of indices into the step's samples, in the order of its groups.

    Empty in the manifest of a step with too many samples to list. Packers then work it out from the step's groups.
    """
    updates: list[PlannedUpdate] = []
    """Empty for a step of one update."""
    batching: Batching = PLAIN_BATCHING
    """What it was planned for. A skipped sample is in no micro-batch."""


class DropsCommitted(BaseEvent, frozen=True, kw_only=True):
    """A packer drops groups between steps, which frees their slots. On the same chain as `StepCommitted`."""

    topic = "decisions"
    drops: list[Drop]
    totals: Totals = field(name="books")
    ends_run: str = ""
    """Why no step will follow the last committed one, if none will. A refill clears it, so the run can be resumed."""


class StepCommitted(BaseEvent, frozen=True, kw_only=True):
    """A step's manifest, and the only commit point. Chained by compare-and-set."""

    topic = "decisions"
    taken: list[AcceptedGroup]
    drops: list[Drop]
    plan: RankPlan
    totals: Totals = field(name="books")
    filtered: dict[str, RewardSum] = {}
    """By environment, the rewards of the groups dropped as `no_signal` while this step was filled."""
    straggler_wait_s: float = 0.0
    """How long it could have been filled with younger groups, and waited for older ones."""
    settings: list[SettingChange] = []
    """The changes of `rollbus set` that apply to this step. Environments' weights act when a group is opened, and are left out."""

    @property
    def step(self) -> int:
        return self.totals.step


Decision = DropsCommitted | StepCommitted


class UpdateSize(Struct, frozen=True, array_like=True):
    micro_batches: Count
    """On each rank."""
    loss_tokens: Count
    """This and `rollouts` are counted over all ranks."""
    rollouts: Count


class BatchesBuilt(BaseEvent, frozen=True, kw_only=True):
    """One rank's micro-batches (`schemas.micro_batches`). They can be built again, so they are not recorded."""

    topic = "batches"
    step: Count
    ranks: Count
    """The size of the trainer's data axis."""
    rank: Count
    payload: Payload
    loss_tokens: Count
    """This, `rollouts` and `metrics` cover all ranks."""
    rollouts: Count
    metrics: dict[str, float]
    updates: list[UpdateSize] = []
    """Empty for a step of one update."""
    batching: Batching = PLAIN_BATCHING
    """What they were built for. A trainer that has announced another ignores them, and a packer builds them again."""
    settings: list[SettingChange] = []
    """Those of the step's manifest."""

    @property
    def subject(self) -> str:
        return batches_subject(self.ranks, self.rank)


def batches_subject(ranks: int, rank: int) -> str:
    return f"{BatchesBuilt.topic}.{ranks}.{rank}"
