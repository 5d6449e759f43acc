import asyncio
import threading
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from bus.streams import LogReplaced, delete_streams
from consumers.packer import batch_publisher, rank_plan
from consumers.packer.service import pack
from consumers.recorder.service import record
from consumers.trainer.client.gathering import gather_batches
from schemas.errors import PayloadError, RunError
from schemas.events import (
    Batching,
    CheckpointSaved,
    DamageFound,
    DropsCommitted,
    PrefixTree,
    Rollout,
    Sample,
    Span,
    StepCommitted,
    StepTrained,
)
from schemas.group_payload import extent_sizes
from schemas.payload import GROUPS_PER_BUCKET, Extent
from schemas.runtime.mode import RunMode
from schemas.runtime.tasks import background
from tests.groups import (
    LAYOUT,
    VOCAB,
    FakeGroup,
    dropped_group,
    fake_group,
    fake_sample,
    group_with_prompt,
    model,
    publish_groups,
)
from tests.waiting import eventually

LABEL = "0-00000000"


def decisions_seen_by(service):
    decisions = []
    service.observers.append(
        lambda entry: isinstance(entry.event, StepCommitted | DropsCommitted) and decisions.append(entry.event)
    )
    return decisions


def with_sample(event, length, *spans):
    first = Rollout(0.0, "stop", [Sample(length, [Span(*span, LABEL) for span in spans])])
    return replace(event, rollouts=[first, *event.rollouts[1:]])


def with_payload(event, **changes):
    return replace(event, payload=replace(event.payload, **changes))


def claiming_gigabytes(event, **payload):
    event = with_sample(event, 1 << 28, (2, 6))
    sizes = extent_sizes(event, LAYOUT)
    return with_payload(event, extents=[Extent(sum(sizes[:at]), size, 0) for at, size in enumerate(sizes)], **payload)


async def bad_groups(store):
    """Events that must not train, each with the reason that it is dropped for."""
    good = await fake_group(0).stored(store)
    inline, extents = good.payload.inline, good.payload.extents

    async def holding(array, value):
        group = fake_group(0)
        getattr(group.samples[1], array)[3] = value
        return await group.stored(store)

    async def in_a_file(bucket, change):
        event = await fake_group(bucket * GROUPS_PER_BUCKET, length=1000).stored(store)
        change(store.files.path(event.payload))
        return event

    long_prompt = fake_sample(np.random.default_rng(0), 70, spans=[(64, 70)])
    malformed = [
        replace(good, rollouts=[]),
        replace(good, rollouts=[Rollout(0.0, "stop", []), *good.rollouts]),
        replace(good, env="e" * 999_000),
        replace(good, oldest_step=5),
        *(replace(good, token_prefixes=PrefixTree(order, [0, 2])) for order in ([0, 0], [0, 2], [0])),
        *(replace(good, route_prefixes=PrefixTree([0, 1], shared)) for shared in ([0], [1, 2], [0, 6])),
        await fake_group(0, rewards=[0.0, float("nan")]).stored(store),
        *(with_sample(good, 6, *spans) for spans in ([], [(0, 6)], [(2, 7)], [(3, 3)], [(2, 5), (4, 6)])),
        with_sample(good, 0),
        with_sample(good, 7, (2, 7)),
        await fake_group(0, layout=None).stored(store),
        with_payload(good, extents=[]),
        with_payload(good, extents=[*extents[:-1], replace(extents[-1], offset=1 << 47)]),
        with_payload(good, inline=inline[:-1]),
        claiming_gigabytes(good),
        claiming_gigabytes(good, inline=None, on_bus=True),
        await holding("tokens", VOCAB),
        await holding("tokens", -1),
        await holding("logprobs", -np.inf),
    ]
    lost = [
        with_payload(good, inline=inline[:-1] + bytes([inline[-1] ^ 1])),
        with_payload(good, inline=None, on_bus=True),
        claiming_gigabytes(await in_a_file(1, lambda path: None)),
        await in_a_file(2, lambda path: path.unlink()),
        await in_a_file(3, lambda path: path.write_bytes(path.read_bytes()[:-1])),
        await in_a_file(4, lambda path: path.write_bytes(b"\xff" * 4 + path.read_bytes()[4:])),
    ]
    return [
        *((event, "malformed") for event in malformed),
        *((event, "payload_lost") for event in lost),
        (await FakeGroup(0, [(0.0, [long_prompt]), (1.0, [long_prompt])]).stored(store), "too_long"),
        (await fake_group(0, rewards=[1.0, 1.0]).stored(store), "no_signal"),
    ]


async def test_every_bad_group_is_dropped_with_its_reason_and_the_packer_goes_on(joined):
    settings = "packer.groups_per_step=1", "packer.max_tokens=64", "packer.drop_no_signal=true", "bus.spill_bytes=4096"
    async with joined(*settings) as service, background(pack(service, service.config)):
        decisions = decisions_seen_by(service)
        bad = await bad_groups(service.payloads)
        await service.log.publish(model())

        events = [replace(event, group=number) for number, (event, _) in enumerate(bad)]
        await publish_groups(service, [*events, fake_group(len(bad))])
        await eventually(lambda: service.ledger.built and not service.ledger.pending)

    assert {drop.group: drop.reason for decision in decisions for drop in decision.drops} == {
        number: reason for number, (_, reason) in enumerate(bad)
    }
    assert [group.group for group in service.ledger.steps[1].groups] == [len(bad)]


async def test_racing_packers_commit_each_step_once(joined):
    settings = "packer.groups_per_step=3", "packer.max_policy_lag=20", "max_steps=10", "trainer.ranks=2"
    async with joined() as worker, joined(*settings) as first, joined(*settings) as second:
        decisions = decisions_seen_by(worker)
        await worker.log.publish(model())
        groups = [dropped_group(number) if number % 7 == 0 else fake_group(number) for number in range(35)]
        # Both find the first steps ready when they start, so they cannot but race.
        await publish_groups(worker, groups[:15])
        await eventually(lambda: len(first.ledger.finished) == len(second.ledger.finished) == 12)
        async with background(pack(first, first.config), pack(second, second.config)):
            await publish_groups(worker, groups[15:])
            await eventually(lambda: len(worker.ledger.built) == 16 and worker.ledger.totals.step == 10)
            await worker.log.publish(StepTrained(step=2, metrics={}))  # They build eight steps ahead of the trainer.
            await eventually(lambda: len(worker.ledger.built) == 20)

    steps = [decision for decision in decisions if isinstance(decision, StepCommitted)]
    assert [step.step for step in steps] == list(range(1, 11))
    assert Counter(group.group for step in steps for group in step.taken) == {n: 1 for n in range(35) if n % 7}
    assert (steps[-1].totals.dropped, steps[-1].totals.first_pending) == ({"env_failed": 5}, 35)


async def test_a_later_packer_builds_a_committed_step_for_another_number_of_ranks(joined):
    groups = [fake_group(0), fake_group(1, rewards=[1.0, 2.0])]
    async with joined("packer.groups_per_step=2") as service, background(pack(service, service.config)):
        await service.log.publish(model())
        await publish_groups(service, groups)
        await eventually(lambda: service.ledger.built)

    async with joined("trainer.ranks=4") as service, background(pack(service, service.config)):
        await eventually(lambda: len(service.ledger.built) == 5)
        built = [service.ledger.built[1, 4, rank] for rank in range(4)]
        batches = [batch for each in built for batch in await gather_batches(service.payloads, each.payload)]

    expected = [sample.tokens.tolist() for group in groups for sample in group.samples]
    assert sorted(batch.columns["tokens"][:6].tolist() for batch in batches) == sorted(expected)
    assert built[0].metrics == {
        "reward_mean": 1,
        "env/fake/reward_mean": 1,
        "policy_lag": 0,
        "policy_lag_max": 0,
        "straggler_wait_s": 0,
        "completion_tokens": 4,
        "hit_max_tokens": 0,
        "truncated": 0,
        "sample_tokens": 24,
    }


async def test_a_committed_step_is_built_again_for_each_trainer_that_runs_it_in_another_way(joined):
    groups = [group_with_prompt(0, [0.0, 0.5, 1.0], prompt=20, reply=4)]
    async with joined("packer.groups_per_step=1", "packer.max_tokens=30") as service:

        async def lengths_for(announced):
            await service.log.publish(announced)
            await eventually(lambda: service.ledger.built_for(1, announced.batching, 1, 0))
            built = service.ledger.built[1, 1, 0]
            assert built.loss_tokens == 12
            return [batch.lengths for batch in await gather_batches(service.payloads, built.payload)]

        sharing = model(layout=LAYOUT, batching=Batching(layout="shared_routes", skips_zero_advantages=True))
        await publish_groups(service, groups)
        async with background(pack(service, service.config)):
            assert await lengths_for(sharing) == [[24, 24]]
            assert await lengths_for(model()) == [[24], [24], [24]]
            assert await lengths_for(model(batching=Batching(context_ranks=3))) == [[24, 24, 24]]
            assert await lengths_for(sharing) == [[24, 24]]


async def test_a_packer_stops_a_run_whose_routes_keep_failing_and_a_mended_run_goes_on(joined):
    settings = "rollouts.drop_window=20", "packer.groups_per_step=4"

    async def failing_run():
        async with joined(*settings) as service, background(pack(service, service.config)):
            await service.log.publish(model())
            await publish_groups(service, [dropped_group(n, "bad_routes", "token 4 has no routes") for n in range(2)])
            await eventually(service.run_finished)

    with pytest.raises(RunError, match=r"2 bad_routes.*token 4 has no routes"):
        await failing_run()

    async with joined(*settings) as service, background(pack(service, service.config)):
        await publish_groups(service, map(fake_group, range(2, 6)))
        await eventually(lambda: service.ledger.built)
    assert service.ledger.totals.dropped == {"bad_routes": 2}


async def committed_in_files(joined):
    """Commit a step for one rank, and return the file of one of its groups. A packer for two ranks must read that again."""
    async with joined("packer.groups_per_step=2", "bus.spill_bytes=4096") as service:
        await service.log.publish(model())
        await publish_groups(service, [fake_group(number, length=1000) for number in range(2)])
        async with background(pack(service, service.config)):
            await eventually(lambda: service.ledger.built)
        return service.payloads.files.path(service.ledger.steps[1].groups[0].payload)


def flip_first_byte(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


@pytest.mark.parametrize("spoil", [flip_first_byte, lambda path: path.unlink()], ids=["damaged", "missing"])
async def test_a_lost_payload_of_a_committed_step_is_reported_and_its_group_is_opened_again(
    joined, streams, make_config, run_dir, spoil
):
    await delete_streams(streams.connection, run_dir.namespace)
    async with background(record(make_config(), run_dir, None)):
        spoil(path := await committed_in_files(joined))

        with pytest.raises(LogReplaced):
            async with joined("trainer.ranks=2") as service:
                await pack(service, service.config)

        async with joined() as service:
            reports = [entry.event async for entry in service.log.read(DamageFound.topic)]

    assert (service.ledger.totals.step, service.ledger.running.get(0)) == (0, "")
    assert any(run_dir.inside(each.path) == path and "step 1 needs it" in each.problem for each in reports)


async def test_a_replay_fails_on_a_lost_payload(joined):
    (path := await committed_in_files(joined)).unlink()

    async with joined("trainer.ranks=2") as service:
        service.mode = RunMode("replay", last_step=1)
        with pytest.raises(PayloadError, match=path.name):
            await pack(service, service.config)
        assert await service.log.last(DamageFound.topic) is None


async def test_a_payload_that_was_deleted_behind_a_checkpoint_is_no_damage(joined, monkeypatch):
    path = await committed_in_files(joined)
    async with joined("trainer.ranks=2", "packer.groups_per_step=1") as service:
        read = service.payloads.read

        async def read_after_the_checkpoint(payload, extent):
            if payload.inline is None:
                await service.log.publish(CheckpointSaved(step=1, path="checkpoints/step_000001"))
                path.unlink(missing_ok=True)
            return await read(payload, extent)

        monkeypatch.setattr(service.payloads, "read", read_after_the_checkpoint)
        async with background(pack(service, service.config)):
            await eventually(lambda: service.ledger.checkpoint)
            await publish_groups(service, [fake_group(2)])
            await eventually(lambda: (2, 2, 0) in service.ledger.built)
        assert await service.log.last(DamageFound.topic) is None


async def test_the_reads_of_new_groups_overlap(joined, monkeypatch):
    async with joined("packer.groups_per_step=4") as service:
        read, all_reading = service.payloads.read, asyncio.Barrier(4)

        async def read_beside_the_others(payload, extent):
            await all_reading.wait()
            return await read(payload, extent)

        monkeypatch.setattr(service.payloads, "read", read_beside_the_others)
        await service.log.publish(model())
        await publish_groups(service, map(fake_group, range(4)))
        await eventually(lambda: len(service.ledger.finished) == 4)
        async with background(pack(service, service.config)):
            await eventually(lambda: service.ledger.built)


async def test_a_packer_goes_on_while_it_plans_and_its_successor_plans_no_built_step_again(joined, monkeypatch):
    planned, may_plan, builder = [], threading.Event(), batch_publisher.StepBuilder

    def slow_builder(step, *settings):
        planned.append(step.manifest.step)
        assert may_plan.wait(60)
        return builder(step, *settings)

    monkeypatch.setattr(batch_publisher, "StepBuilder", slow_builder)
    monkeypatch.setattr(rank_plan, "MAX_LISTED_PLACES", 0)
    settings = "packer.groups_per_step=1", "packer.max_policy_lag=5"
    async with joined(*settings) as service, background(pack(service, service.config)):
        await service.log.publish(model())
        await publish_groups(service, [fake_group(0)])
        await eventually(lambda: planned)
        await publish_groups(service, [fake_group(1)])
        await eventually(lambda: service.ledger.totals.step == 2)
        may_plan.set()
        await eventually(lambda: len(service.ledger.built) == 2)

    async with joined(*settings) as service, background(pack(service, service.config)):
        await publish_groups(service, [fake_group(2)])
        await eventually(lambda: len(service.ledger.built) == 3)
    assert planned == [1, 2, 3]
