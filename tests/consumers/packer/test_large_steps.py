"""Events fit, and drops stay cheap, at the largest sizes that a config allows."""

import random
from collections import UserDict

import numpy as np
import pytest
from msgspec.structs import replace

from bus.committed_steps import CommittedStep
from bus.ledger import Ledger
from consumers.packer import rank_plan
from consumers.packer.advantages import mean
from consumers.packer.building import StepBuilder
from consumers.packer.checks import score
from consumers.packer.decisions import MAX_COUNTED_REASONS, decide_drops, decide_step
from consumers.packer.drop_watch import DropWatch
from consumers.packer.env_metrics import env_metrics
from consumers.packer.updates import ONE_UPDATE, UpdateSplitter
from consumers.packer.waiting import WaitingGroups
from schemas import events as e
from schemas.config.packer import PackerConfig
from schemas.config.rollouts import RolloutsConfig
from schemas.config.run import MAX_ROLLOUTS_PER_STEP
from schemas.group_payload import decode_columns, encode_group
from schemas.payload import Extent
from tests.bus.histories import random_history
from tests.consumers.packer.deciding import decide, sorted_afresh
from tests.groups import LAYOUT, dropped_group, fake_group, group_with_prompt, model

FIRST = 1 << 31
"""Ids take more bytes as a run goes on."""
GROUP = fake_group(0).unstored()


def apply(ledger, event, *observers):
    ledger.apply(ledger.sequence + 1, event.subject, event)
    for observer in observers:
        observer.note(event)


def size(event):
    return len(e.encode_event(event))


@pytest.mark.parametrize(
    ("group_size", "samples", "updates", "ranks", "is_listed"),
    [
        (2, 1, 16384, 2, True),  # The largest manifest: the most groups, the most updates, and a plan.
        (2, 1, 16384, 256, False),
        (2, 100, 4, 256, False),
        (8, 100, 4, 256, False),
        (128, 100, 1, 256, False),
    ],
)
def test_the_manifest_of_the_largest_step_fits(group_size, samples, updates, ranks, is_listed):
    config = PackerConfig(groups_per_step=MAX_ROLLOUTS_PER_STEP // group_size, max_policy_lag=100, max_tokens=8)
    ledger, count = Ledger(holds_steps=False), config.groups_per_step
    rollouts = [e.Rollout(0.0, "stop", GROUP.rollouts[0].samples * samples)] * group_size
    for event in e.released(range(FIRST, FIRST + count + 20_000)):
        apply(ledger, event)
    verdicts = {number: e.AcceptedGroup(number, [0.1] * group_size) for number in range(FIRST, FIRST + count)}
    for number in verdicts:
        apply(ledger, replace(GROUP, group=number, rollouts=rollouts))
    for number in range(FIRST + count, FIRST + count + 512 + 128):
        apply(ledger, dropped_group(number, f"{number}" * 100, "🙂" * 500))

    decisions = []
    while not ledger.totals.step:
        decisions.append(
            decide(ledger, verdicts, config, max_steps=1, data_ranks=ranks, splitter=UpdateSplitter(updates))
        )
        assert size(decisions[-1]) <= e.MAX_EVENT_BYTES
        apply(ledger, decisions[-1])

    assert [len(decision.drops) for decision in decisions] == [512, 128]
    assert (len(decisions[-1].taken), bool(decisions[-1].plan.ranks)) == (count, is_listed)
    assert (len(ledger.totals.dropped), ledger.dropped.total()) == (MAX_COUNTED_REASONS + 1, 640)


def test_any_number_of_groups_is_released_in_events_that_fit():
    groups = range(1 << 40, (1 << 40) + 2 * e.MAX_GROUPS_OPENED + 1)

    events = e.released(groups)

    assert [group for event in events for group in event.groups] == list(groups)
    assert max(map(size, events)) <= e.MAX_EVENT_BYTES


def test_the_result_of_a_group_of_128_rollouts_of_100_samples_fits():
    count, sample = 12_800, e.Sample(100_000, [e.Span(90_000, 100_000, "100000-00000000")])
    tree = e.PrefixTree(list(range(count)), [80_000] * count)
    payload = replace(GROUP.payload, extents=[Extent(1 << 40, 1 << 26, 1 << 63)] * (count + 1))
    rollouts = [e.Rollout(0.1, "length", [sample] * 100)] * 128

    result = replace(GROUP, rollouts=rollouts, payload=payload, token_prefixes=tree, route_prefixes=tree)

    assert size(result) <= e.MAX_EVENT_BYTES


def test_a_steps_metrics_fit_beside_its_updates_whatever_their_names():
    named = replace(GROUP, env="e" * 256, metrics={f"{part:064}": [0.1, 0.2] for part in range(64)})
    metrics = env_metrics([replace(named, split=f"{value}" + "語" * 98) for value in range(64)])
    updates = [e.UpdateSize(1000, 1 << 30, 2)] * (MAX_ROLLOUTS_PER_STEP // 2)
    payload = replace(GROUP.payload, inline=bytes(4096))

    built = e.BatchesBuilt(
        step=1, ranks=256, rank=0, payload=payload, loss_tokens=0, rollouts=0, metrics=metrics, updates=updates
    )

    assert size(built) <= e.MAX_EVENT_BYTES
    assert len(metrics) - 1 + metrics["env_metrics_left_out"] == 65 * 65


@pytest.mark.parametrize("layout", ["packed", "shared_routes", "padded"])
@pytest.mark.parametrize("updates", [1, 3])
def test_a_plan_that_is_not_listed_gives_the_same_micro_batches(monkeypatch, layout, updates):
    config, batching = (
        PackerConfig(groups_per_step=7, max_tokens=48),
        e.Batching(layout=layout, skips_zero_advantages=True),
    )
    fakes = [group_with_prompt(n, [0.0, n % 3, 0.0], prompt=4 + n, reply=3 + 2 * n) for n in range(7)]
    ledger, columns = Ledger(), {}
    for event in model(batching=batching), *e.released(range(7)):
        apply(ledger, event)
    for fake in fakes:
        described, extents = encode_group([sample.arrays() for sample in fake.samples])
        apply(ledger, event := replace(fake.unstored(), columns=described))
        columns[fake.number] = decode_columns(event, np.concatenate([each.view(np.uint8) for each in extents[0]]))
    verdicts = {number: score(group, mean) for number, group in ledger.finished.items()}

    def built(seed_when_building):
        manifest = decide(ledger, verdicts, config, max_steps=1, data_ranks=2, splitter=UpdateSplitter(updates))
        step = CommittedStep(e.decode_event(manifest.subject, e.encode_event(manifest)), list(ledger.finished.values()))
        builder = StepBuilder(step, LAYOUT, config, 2, UpdateSplitter(updates, seed_when_building), batching)
        arrays = [array.tobytes() for rank in (0, 1) for extent in builder.build(rank, columns) for array in extent]
        return bool(manifest.plan.ranks), arrays, builder.updates, builder.metrics()

    was_listed, *listed = built(0)
    monkeypatch.setattr(rank_plan, "MAX_LISTED_PLACES", 0)
    is_listed, *worked_out = built(1)  # The split into updates comes from the manifest, and not from the seed.

    assert (was_listed, is_listed) == (True, False)
    assert worked_out == listed


class NeverScanned(UserDict):
    def __iter__(self):
        raise AssertionError("a drop went through every pending group")


def test_a_drop_costs_the_same_however_many_groups_are_pending():
    def bytes_of_a_drop(pending):
        config, ledger = PackerConfig(groups_per_step=pending), Ledger()
        observers = waiting, watch = WaitingGroups(ledger, 1), DropWatch(ledger, RolloutsConfig())
        apply(ledger, *e.released(range(FIRST, FIRST + pending)), *observers)
        for number in range(FIRST, FIRST + pending // 2):
            apply(ledger, replace(GROUP, group=number), *observers)
            waiting.add_verdict(e.AcceptedGroup(number, [0.0, 0.0]))
        for holder, name in (ledger, "running"), (ledger, "finished"), (waiting, "verdicts"), (waiting, "fresh"):
            setattr(holder, name, NeverScanned(getattr(holder, name)))

        apply(ledger, replace(GROUP, group=FIRST + pending - 1), *observers)
        waiting.add_verdict(e.Drop(FIRST + pending - 1, "no_signal", ""))
        watch.check(waiting.verdicts)
        assert decide_step(ledger, waiting, config, data_ranks=1, splitter=ONE_UPDATE) is None
        apply(ledger, decision := decide_drops(ledger, waiting, config), *observers)
        assert ledger.pending == pending - 1
        return size(decision)

    assert bytes_of_a_drop(4) == bytes_of_a_drop(4096) < 200


@pytest.mark.parametrize("seed", range(10))
def test_groups_sorted_as_they_come_equal_groups_sorted_afresh(seed):
    rng, history, ledger = random.Random(seed), random_history(seed), Ledger()
    waiting, verdicts = WaitingGroups(ledger, lag_limit=4), {}
    missed = range(history.ledger.horizon.sequence // 2, history.ledger.horizon.sequence) if seed % 2 else ()
    for sequence, event in enumerate(history.events, start=1):
        if sequence in missed:  # As for a packer that fell behind a checkpoint.
            continue
        apply(ledger, event, waiting)
        for number in [number for number in waiting.unchecked if rng.random() < 0.5]:
            verdicts[number] = rng.choice([e.AcceptedGroup(number, []), e.Drop(number, "malformed", "")])
            waiting.add_verdict(verdicts[number])

        afresh = sorted_afresh(ledger, 4, verdicts)
        assert (waiting.unchecked, waiting.fresh, waiting.rejected) == (afresh.unchecked, afresh.fresh, afresh.rejected)
