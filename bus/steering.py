"""What packers and workers both read from a ledger to follow `rollbus set`."""

from bus.ledger import ControlLedger, Ledger


def has_open_request(ledger: ControlLedger) -> bool:
    """Whether `rollbus set` waits for a packer's answer. Until then no step is committed, and no group is opened."""
    return bool(ledger.settings and ledger.settings.request)


def untrained_groups(ledger: Ledger) -> int:
    """How many of the opened groups hold a place in a step that is yet to be committed."""
    return ledger.opened - ledger.dropped.total() - ledger.totals.trained
