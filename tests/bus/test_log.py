import asyncio
import shutil
from contextlib import aclosing

import pytest
from nats.js.errors import APIError

from bus.connection import connect
from bus.log import EventTooLarge, Log
from bus.streams import LogReplaced, create_streams, find_streams
from schemas.config.bus import BusConfig
from schemas.errors import BusError
from schemas.events import MAX_EVENT_BYTES, PauseSet, SetAside, encode_event
from tests.broker import Broker
from tests.bus.histories import checkpoint, opened, publish, publish_raw, read_log, trained
from tests.waiting import eventually


async def take(batches, count):
    events = []
    while len(events) < count:
        events += [entry.event for entry in await anext(batches)]
    return events


async def restart(broker, connection):
    """Start a killed broker, and wait for the client to be back, so that no request has to time out."""
    reconnects = connection.client.stats["reconnects"]
    broker.start()
    await eventually(lambda: connection.client.stats["reconnects"] > reconnects and connection.client.is_connected)


async def test_a_follower_gets_each_event_once_in_order_beyond_one_pull(streams):
    log = Log(streams)
    events = [trained(step) for step in range(1100)] + [opened(n, worker="w" * 900_000) for n in range(20)]
    await publish(log, events)

    assert [entry.event for entry in await read_log(log)] == events


async def test_a_fill_keeps_its_order_over_many_batches_and_a_follower_can_start_after_it(streams):
    log = Log(streams)
    events = [trained(step) for step in range(2100)] + [opened(n, worker="w" * 900_000) for n in range(10)]

    assert await log.fill(events) == len(events)

    assert [entry.event for entry in await read_log(log)] == events
    await log.publish(PauseSet(paused=True))
    async with aclosing(log.follow(after=len(events))) as batches:
        assert await take(batches, 1) == [PauseSet(paused=True)]


async def test_a_fill_that_loses_an_event_fails(streams, monkeypatch):
    client, lost, last = streams.connection.client, encode_event(trained(1)), encode_event(trained(2))
    send = client.publish

    async def lossy(subject, payload=b"", **options):
        if payload != lost:
            await send(subject, payload, **options)
        while payload == last and await streams.last_sequence() < 2:  # The fill is given no time to wait for these.
            await asyncio.sleep(0.01)

    monkeypatch.setattr(client, "publish", lossy)
    monkeypatch.setattr("bus.log.REQUEST_TIMEOUT_S", 0)

    with pytest.raises(BusError, match="stored 2 of the 3 events"):
        await Log(streams).fill(map(trained, range(3)))


async def test_a_follower_of_one_subject_gets_nothing_else(streams):
    log = Log(streams)
    await publish(log, [trained(1), PauseSet(paused=True), trained(2)])

    async with aclosing(log.follow("control.*")) as batches:
        assert await take(batches, 1) == [PauseSet(paused=True)]
    assert await log.end("control.*") == 2


async def test_following_and_compare_and_set_go_on_across_a_broker_restart(streams, broker):
    log = Log(streams)
    async with aclosing(log.follow()) as batches:
        first = await log.publish_after(opened(0), 0)
        assert await take(batches, 1) == [opened(0)]
        await log.publish(trained(1))
        broker.kill()
        await restart(broker, streams.connection)

        assert await log.publish_after(opened(9), 0) is None
        assert await log.publish_after(opened(1), first)
        assert await take(batches, 2) == [trained(1), opened(1)]


async def test_after_a_lost_store_no_old_process_reads_or_writes_the_new_log(streams, broker):
    log = Log(streams)
    async with aclosing(log.follow()) as batches:
        await log.publish(trained(1))
        await take(batches, 1)
        broker.kill(lose_store=True)
        await restart(broker, streams.connection)
        refilled = await create_streams(streams.connection, streams.namespace)
        await publish(Log(refilled), [trained(1), trained(2)])

        for call in anext(batches), log.publish(trained(3)), log.last("trained"):
            with pytest.raises(LogReplaced):
                await call
    assert await refilled.last_sequence() == 2


async def test_a_follower_notices_a_broker_that_forgot_its_tail_and_reused_the_sequence(streams, broker, tmp_path):
    log = Log(streams)
    await log.publish(trained(1))
    shutil.copytree(broker.store, tmp_path / "flushed")
    await log.publish(trained(2))
    async with aclosing(log.follow()) as batches:
        await take(batches, 2)
        broker.kill(lose_store=True)
        (tmp_path / "flushed").rename(broker.store)
        await restart(broker, streams.connection)
        assert await publish(log, [trained(7), trained(8)]) >= 2

        with pytest.raises(LogReplaced):
            await anext(batches)


async def test_a_race_to_extend_a_chain_has_one_winner(streams, make_config):
    async with connect(make_config().bus) as other:
        logs, chain, winners = [Log(streams), Log(await find_streams(other, streams.namespace))], 0, []
        for _ in range(20):
            outcomes = await asyncio.gather(*(logs[n % 2].publish_after(opened(n), chain) for n in range(6)))
            ((winner, chain),) = [(n, sequence) for n, sequence in enumerate(outcomes) if sequence]
            winners.append(opened(winner))

    assert [entry.event for entry in await read_log(logs[0])] == winners


async def test_bad_messages_are_set_aside_and_hide_no_event(streams):
    log = Log(streams)
    await log.publish(checkpoint(4))
    await publish_raw(streams, "checkpoint", b"")
    await publish_raw(streams, "checkpoint", bytes(MAX_EVENT_BYTES + 1))
    await publish_raw(streams, "model", b"\xc1")
    await log.publish(trained(5))

    first, *bad, last = [entry.event for entry in await read_log(log)]

    assert (first, last, [type(event) for event in bad]) == (checkpoint(4), trained(5), [SetAside] * 3)
    assert (await log.last("checkpoint")).event == checkpoint(4)
    assert await log.last("model") is None


async def test_an_oversized_event_is_refused_and_the_connection_lives(streams):
    with pytest.raises(EventTooLarge, match="GroupsOpened"):
        await Log(streams).publish(opened(0, worker="w" * (1 << 20)))
    assert await Log(streams).publish(opened(0)) == 1


async def test_runs_on_one_server_are_apart_and_hidden_until_opened(streams):
    other = await create_streams(streams.connection, "other")
    await Log(other).publish(trained(1))

    assert await streams.last_sequence() == 0
    assert await find_streams(streams.connection, "other") is None


@pytest.mark.parametrize("before", [0, 1, 2])
async def test_a_purge_keeps_everything_from_its_bound_on(streams, before):
    await publish(Log(streams), [trained(1), trained(2), opened(0)])

    await streams.purge(streams.log, "log.trained", before=before)

    assert [entry.sequence for entry in await read_log(Log(streams))] == list(range(max(before, 1), 4))


async def test_a_refusal_with_no_rival_behind_it_is_tried_again(streams, monkeypatch):
    log, js = Log(streams), streams.connection.js
    first = await log.publish(opened(0))

    async def refuse_once(*_, **__):
        monkeypatch.undo()
        raise APIError(code=400, err_code=10071, description="wrong last sequence: 0")

    monkeypatch.setattr(js, "publish", refuse_once)

    assert await log.publish_after(opened(1), first) == first + 1


@pytest.mark.parametrize("purged", ["checkpoint", "batches.>"])
async def test_trimming_one_subject_takes_nothing_from_a_follower_that_is_behind_on_another(streams, purged):
    log, events = Log(streams), [*map(trained, range(1100)), checkpoint(2)]
    await publish(log, [checkpoint(1), *events])

    async with aclosing(log.follow()) as batches:
        read = await take(batches, 1)
        await streams.purge(streams.log, f"log.{purged}", before=2)
        await log.publish(opened(0))
        while read[-1] != opened(0):
            read += await take(batches, 1)

    assert read == [checkpoint(1), *events, opened(0)]
    assert len(await read_log(log)) == len(read) - (purged == "checkpoint")


async def test_a_pull_that_ends_unannounced_is_renewed_on_the_same_consumer(streams, monkeypatch):
    log, client = Log(streams), streams.connection.client
    await log.publish(trained(1))
    send, pulls = client.publish, []

    async def lose_the_first_pull(subject, *arguments, **options):
        if ".MSG.NEXT." in subject:
            pulls.append(subject)
        if pulls != [subject]:
            await send(subject, *arguments, **options)

    monkeypatch.setattr(client, "publish", lose_the_first_pull)

    async with aclosing(log.follow()) as batches:
        assert await take(batches, 1) == [trained(1)]
    assert pulls[0] == pulls[1]


async def test_a_run_starts_on_an_account_with_few_consumers_and_a_reader_too_many_is_told_the_limit(tmp_path):
    settings = tmp_path / "nats.conf"
    settings.write_text("accounts { A { jetstream { max_consumers: 1 }, users [{user: u}] } }\nno_auth_user: u\n")
    with Broker(tmp_path / "limited", "--config", str(settings)) as broker:
        async with connect(BusConfig(url=broker.url)) as connection:
            streams = await create_streams(connection, "run")
            await streams.open()
            log = Log(streams)
            await log.publish(PauseSet(paused=True))

            async with aclosing(log.follow()) as first, aclosing(log.follow()) as second:
                assert await anext(first)
                with pytest.raises(BusError, match="raise max_consumers"):
                    await anext(second)
