"""What a packer should commit next, as a pure function of the ledger."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from bus.ledger import Ledger
from consumers.packer.checks import NO_SIGNAL
from consumers.packer.rank_plan import plan_for_manifest
from consumers.packer.skipping import batching_for
from consumers.packer.stragglers import must_wait_for
from consumers.packer.updates import UpdateSplitter
from consumers.packer.waiting import WaitingGroups
from schemas.config.packer import PackerConfig
from schemas.events import (
    PLAIN_BATCHING,
    AcceptedGroup,
    Drop,
    DropsCommitted,
    GroupDropped,
    RewardSum,
    SettingChange,
    StepCommitted,
    Totals,
)

# These limits make every decision fit in one event. At worst a manifest has 410 KB of groups and advantages, 100 KB
# of updates, 270 KB of plan, 100 KB of drops and 30 KB of totals.
_DROPS_IN_A_MANIFEST = 128
"""If more drops than this are waiting, they are committed before the manifest, in a decision of their own."""
_DROPS_IN_A_DECISION = 512
_REASON_BYTES = 256
_DETAIL_BYTES = 500
MAX_COUNTED_REASONS = 100
"""Environments make up reasons. The totals count those beyond this many as `OTHER_REASONS`."""
OTHER_REASONS = "other"


@dataclass(frozen=True)
class Stragglers:
    """The next step could be filled, and waits for these groups instead."""

    groups: list[int]


def decide_step(
    ledger: Ledger,
    waiting: WaitingGroups,
    config: PackerConfig,
    *,
    data_ranks: int,
    splitter: UpdateSplitter,
    settings: Sequence[SettingChange] = (),
) -> StepCommitted | Stragglers | None:
    """Make the next step's manifest, or name the groups that it waits for. It costs nothing until a step is full."""
    step, size = ledger.totals.step + 1, config.groups_per_step
    if len(waiting.fresh) < size:
        return None
    fresh = sorted(waiting.fresh.values(), key=lambda each: (ledger.finished[each.group].oldest_step, each.group))
    if config.late_groups == "wait" and (stragglers := _stragglers(ledger, waiting.unchecked, fresh, config)):
        return Stragglers(stragglers)
    if len(waiting.rejected) + len(ledger.failed) > _DROPS_IN_A_MANIFEST:
        return None
    taken, drops = fresh[:size], _drops(ledger, waiting)
    groups = [ledger.finished[group.group] for group in taken]
    batching = batching_for(settings, ledger.model.batching if ledger.model else PLAIN_BATCHING)
    split = splitter.split(step, size)
    plan = plan_for_manifest(step, groups, taken, config, batching=batching, data_ranks=data_ranks, split=split)
    totals, filtered = totals_after(ledger, taken, drops), _filtered_rewards(ledger, drops)
    return StepCommitted(taken=taken, drops=drops, plan=plan, totals=totals, filtered=filtered, settings=list(settings))


def decide_drops(ledger: Ledger, waiting: WaitingGroups, config: PackerConfig) -> DropsCommitted | None:
    """List the drops that should not wait for the next manifest, at a cost in proportion to their number."""
    # A group that a worker dropped has freed its slot already, so those may wait to be listed.
    if not waiting.rejected and len(ledger.failed) < min(config.groups_per_step, _DROPS_IN_A_MANIFEST):
        return None
    drops = _drops(ledger, waiting)
    return DropsCommitted(drops=drops, totals=totals_after(ledger, [], drops))


def _drops(ledger: Ledger, waiting: WaitingGroups) -> list[Drop]:
    dropped: Iterable[Drop | GroupDropped] = chain(waiting.rejected.values(), ledger.failed.values())
    return [
        Drop(drop.group, _clip(drop.reason, _REASON_BYTES), _clip(drop.detail, _DETAIL_BYTES))
        for drop in islice(dropped, _DROPS_IN_A_DECISION)
    ]


def _stragglers(
    ledger: Ledger, unchecked: Iterable[int], fresh: list[AcceptedGroup], config: PackerConfig
) -> list[int]:
    size, allowance = config.groups_per_step, config.max_policy_lag + 1
    oldest_steps = ledger.started_at_step | {number: ledger.finished[number].oldest_step for number in unchecked}
    unfinished = {number: oldest + allowance for number, oldest in oldest_steps.items()}
    deadlines = [ledger.finished[each.group].oldest_step + allowance for each in fresh]
    return must_wait_for(
        unfinished, deadlines[size:], step=ledger.totals.step + 1, step_size=size, latest_taken=deadlines[size - 1]
    )


def _filtered_rewards(ledger: Ledger, drops: list[Drop]) -> dict[str, RewardSum]:
    """Add up the rewards of the groups without signal since the last step, those among `drops` included."""
    sums = dict(ledger.totals.filtered)
    for drop in drops:
        if drop.reason == NO_SIGNAL and (group := ledger.finished.get(drop.group)):
            sums[group.env] = sums.get(group.env, RewardSum()).plus(group)
    return sums


def _count_reasons(earlier: dict[str, int], drops: list[Drop]) -> dict[str, int]:
    counts = Counter(earlier)
    for drop in drops:
        has_room = drop.reason in counts or len(counts) < MAX_COUNTED_REASONS
        counts[drop.reason if has_room else OTHER_REASONS] += 1
    return dict(counts)


def _clip(text: str, size: int) -> str:
    """Cut `text` to at most `size` bytes of valid UTF-8, which a user's error message need not be."""
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def totals_after(ledger: Ledger, taken: list[AcceptedGroup], drops: list[Drop]) -> Totals:
    settled = {group.group for group in taken} | {drop.group for drop in drops}
    return Totals(
        step=ledger.totals.step + 1 if taken else ledger.totals.step,
        opened=ledger.opened,
        trained=ledger.totals.trained + len(taken),
        dropped=_count_reasons(ledger.totals.dropped, drops),
        settled_before=ledger.first_pending_after(settled),
        filtered={} if taken else _filtered_rewards(ledger, drops),
    )
