"""Which groups a worker may open now."""

import math
from collections.abc import Callable

from bus.ledger import Ledger
from schemas.config.packer import PackerConfig
from schemas.events import MAX_GROUPS_OPENED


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
    if ledger.paused or ledger.ends_run or ledger.served_step is None:
        return []
    steps = min(ledger.served_step + packer.max_policy_lag + 1, max_steps)
    gone = {worker for worker in set(ledger.running.values()) if not is_alive(worker)}
    orphans = [group for group, worker in ledger.running.items() if worker in gone] if gone else []
    # Counted from the last manifest on, so that a run may be resumed with another step size or lag.
    untrained = ledger.opened - ledger.dropped.total() - ledger.totals.trained
    room = max((steps - ledger.totals.step) * packer.groups_per_step - (untrained - len(orphans)), 0)
    if packer.late_groups == "wait":  # A step may be waiting for these, and then no room would ever come.
        room = max(room, sum(group in ledger.started_at_step for group in orphans))
    share = min(math.ceil((len(ledger.running) - len(orphans) + room) / workers), max_in_flight)
    count = max(min(room, share - held, MAX_GROUPS_OPENED), 0)
    return [*orphans, *range(ledger.opened, ledger.opened + count)][:count]
