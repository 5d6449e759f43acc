"""Which groups a worker may open now, and under which weights of the environments."""

import math
from collections.abc import Callable

from bus.ledger import Ledger
from bus.steering import has_open_request, untrained_groups
from schemas.config.packer import PackerConfig
from schemas.config.run import RunConfig
from schemas.config.steering import config_at, is_weight, weights_of
from schemas.events import MAX_GROUPS_OPENED, TasksOrdered
from schemas.task_order import TaskOrder


def groups_to_open(
    ledger: Ledger,
    packer: PackerConfig,
    *,
    max_steps: int,
    max_in_flight: int,
    held: int,
    workers: int,
    is_alive: Callable[[str], bool],
) -> list[int]:
    """Choose groups for a worker that has `held` already: those of dead workers, then new ones, up to a fair share.

    No more are open than can be trained within the lag, or before the run ends. A drop frees its slot at once.
    """
    if (steps := _last_step_to_fill(ledger, packer, max_steps)) is None:
        return []
    gone = {worker for worker in set(ledger.running.values()) if not is_alive(worker)}
    orphans = [group for group, worker in ledger.running.items() if worker in gone] if gone else []
    # Counted from the last manifest on, so that a run may be resumed with another step size or lag.
    untrained = untrained_groups(ledger)
    room = max((steps - ledger.totals.step) * packer.groups_per_step - (untrained - len(orphans)), 0)
    if packer.late_groups == "wait":  # A step may be waiting for these, and then no room would ever come.
        room = max(room, sum(group in ledger.started_at_step for group in orphans))
    share = min(math.ceil((len(ledger.running) - len(orphans) + room) / workers), max_in_flight)
    count = max(min(room, share - held, MAX_GROUPS_OPENED), 0)
    return [*orphans, *range(ledger.opened, ledger.opened + count)][:count]


def follow_weights(ledger: Ledger, config: RunConfig, last_step: int) -> int | TasksOrdered:
    """Return the last step to open groups for under the present order of tasks, or the order that must come first.

    `rollbus set` changes an environment's weight from a step on, and the order changes as that step's first group is
    about to be opened. So it follows from the ledger alone, whoever has crashed, and also after a rewind.
    """
    settings, order = ledger.settings, ledger.task_order
    changed_at = {change.step for change in settings.changes if is_weight(change.key)} if settings else set()
    if not changed_at:
        return last_step
    next_step = ledger.totals.step + 1 + untrained_groups(ledger) // config.packer.groups_per_step
    within_reach = range(next_step, (_last_step_to_fill(ledger, config.packer, last_step) or 0) + 1)
    steps = sorted(step for step in {next_step, *changed_at} if step in within_reach)
    if not steps:
        return last_step
    wanted = {step: weights_of(config_at(config, settings, step)) for step in steps}
    present = order.stages[-1].weights if order else weights_of(config)
    matching = next((step for step in steps if wanted[step] == present), None)
    # A drop frees a place in an earlier step, which is no reason to go back on an order that groups already have.
    if matching is None or (matching > next_step and not _has_begun(ledger, config, matching)):
        return TaskOrder.of(order, weights_of(config)).with_weights(wanted[next_step], ledger.opened)
    return next((step - 1 for step in steps if step > matching and wanted[step] != present), last_step)


def _has_begun(ledger: Ledger, config: RunConfig, step: int) -> bool:
    """Whether the present order, which has the weights of `step`, was made for that step, and groups have it.

    It may instead be an older one, to whose weights a later change returns. The order before it tells which.
    """
    stages = ledger.task_order.stages if ledger.task_order else []
    if len(stages) < 2 or ledger.opened <= stages[-1].first_group:
        return False
    return stages[-2].weights == weights_of(config_at(config, ledger.settings, step - 1))


def _last_step_to_fill(ledger: Ledger, packer: PackerConfig, last_step: int) -> int | None:
    """The last step that the served weights may sample for, or None while no group may be opened."""
    if ledger.paused or ledger.ends_run or ledger.served_step is None or has_open_request(ledger):
        return None
    return min(ledger.served_step + packer.max_policy_lag + 1, last_step)
