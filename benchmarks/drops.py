"""`python -m benchmarks.drops`: what dropped groups cost the log, a packer, and each reader of the decisions.

Two steps' groups are open, and one step is filled while every second group is dropped for having no signal. The packer
takes a turn after every two results, so each drop has a decision of its own, which is the worst case.
"""

import time
from collections import Counter

import click

from bus.ledger import Ledger
from consumers.packer.decisions import decide_drops, decide_step
from consumers.packer.drop_watch import DropWatch
from consumers.packer.updates import ONE_UPDATE
from consumers.packer.waiting import WaitingGroups
from schemas.config.packer import PackerConfig
from schemas.config.rollouts import RolloutsConfig
from schemas.events import (
    AcceptedGroup,
    Drop,
    Event,
    GroupFinished,
    Rollout,
    Sample,
    Span,
    StepCommitted,
    decode_event,
    encode_event,
    released,
)
from schemas.payload import Extent, Payload, group_bucket


def _result(group: int) -> GroupFinished:
    rollouts = [Rollout(0, "stop", [Sample(600, [Span(100, 600, "0-00000000")])])] * 2
    payload = Payload(name=f"{group_bucket(group)}/{'0' * 32}", extents=[Extent(0, 0, 0)])
    return GroupFinished(group=group, env="made-up", task=group, oldest_step=0, rollouts=rollouts, payload=payload)


def _fill_a_step(size: int) -> Counter[str]:
    """Return the number of drops, their bytes, and the CPU nanoseconds of the packer and of a reader."""
    config, ledger, reader = PackerConfig(groups_per_step=size), Ledger(), Ledger(holds_steps=False)
    waiting, watch = WaitingGroups(ledger, config.lag_limit), DropWatch(ledger, RolloutsConfig())
    totals: Counter[str] = Counter()

    def to_packer(event: Event) -> None:
        ledger.apply(ledger.sequence + 1, event.subject, event)
        waiting.note(event)
        watch.note(event)

    def to_both(*events: Event) -> None:
        for event in events:
            to_packer(event)
            reader.apply(ledger.sequence, event.subject, event)

    to_both(*released(range(2 * size)))
    while True:
        good = 2 * totals["drops"]
        to_both(_result(good), _result(good + 1))
        began = time.process_time_ns()
        waiting.add_verdict(AcceptedGroup(good, [0.5, -0.5]))
        waiting.add_verdict(Drop(good + 1, "no_signal", "every reward is 0"))
        watch.check(waiting.verdicts)
        if isinstance(decide_step(ledger, waiting, config, data_ranks=1, splitter=ONE_UPDATE), StepCommitted):
            return totals
        decision = decide_drops(ledger, waiting, config)
        assert decision
        data = encode_event(decision)
        to_packer(decision)
        decided = time.process_time_ns()
        reader.apply(ledger.sequence, decision.subject, decode_event(decision.subject, data))
        totals.update(drops=1, bytes=len(data), packer=decided - began, reader=time.process_time_ns() - decided)


@click.command(help=__doc__)
@click.option("--groups", type=click.IntRange(2), multiple=True, default=(128, 2048, 16384), help="In a step.")
def main(groups: tuple[int, ...]) -> None:
    click.echo("groups a step  bytes a drop  packer µs a drop  reader µs a drop")
    for size in groups:
        totals = _fill_a_step(size)
        each = {name: total / totals["drops"] for name, total in totals.items()}
        click.echo(f"{size:>13} {each['bytes']:>13.0f} {each['packer'] / 1000:>17.0f} {each['reader'] / 1000:>17.1f}")


if __name__ == "__main__":
    main()
