"""A packer's decisions without a running packer."""

from consumers.packer.decisions import decide_drops, decide_step
from consumers.packer.updates import ONE_UPDATE
from consumers.packer.waiting import WaitingGroups
from schemas.events import StepCommitted


def sorted_afresh(ledger, lag_limit, verdicts):
    """The ledger's finished groups, sorted by `verdicts`."""
    waiting = WaitingGroups(ledger, lag_limit)
    for verdict in verdicts.values():
        waiting.add_verdict(verdict)
    return waiting


def decide(ledger, verdicts, config, *, max_steps, data_ranks, splitter=ONE_UPDATE):
    """The next step, or drops to commit, or the stragglers to wait for, or None."""
    if ledger.totals.step >= max_steps or ledger.ends_run:
        return None
    waiting = sorted_afresh(ledger, config.lag_limit, verdicts)
    step = decide_step(ledger, waiting, config, data_ranks=data_ranks, splitter=splitter)
    return step if isinstance(step, StepCommitted) else decide_drops(ledger, waiting, config) or step
