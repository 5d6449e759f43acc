"""A current NATS server: a run on three that loses the leader of its log, and a log with many readers."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, aclosing

import pytest

from bus.connection import connect
from bus.log import Log
from bus.streams import create_streams
from schemas.config.bus import BusConfig
from schemas.events import PauseSet
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir
from tests.broker import Broker
from tests.deploy.held_rollouts import Hold
from tests.deploy.launching import assert_whole
from tests.waiting import wait_until

pytestmark = pytest.mark.cluster


async def leader_and_streams(urls, run):
    async with connect(BusConfig(url=urls)) as connection:
        streams = await connection.call("list", connection.js.streams_info)
    log = [each for each in streams if each.config.name == f"rollbus-{RunDir(run.out).namespace}-log"]
    return log[0].cluster.leader if log else None, len(streams)


def test_a_run_ends_whole_when_the_leader_dies_and_then_gives_its_streams_back(launch, servers, tmp_path):
    with ExitStack() as stack:
        claims = stack.enter_context(PortClaims())
        routes = [f"nats://127.0.0.1:{claims.claim('127.0.0.1', 0, key='a route')}" for _ in range(3)]
        brokers = {}
        for name, route in zip("abc", routes, strict=True):
            options = ["--name", name, "--cluster_name", "test", "--cluster", route, "--routes", ",".join(routes)]
            brokers[name] = stack.enter_context(Broker(tmp_path / name, *options, program=servers / "nats-server"))
        urls = [broker.url for broker in brokers.values()]
        hold = Hold(tmp_path / "run", after_step=15)
        run = launch(
            "max_steps=20",
            f"bus.url={urls}",
            "bus.replicas=3",
            "packer.processes=2",
            "rollouts.group_size=64",
            "packer.groups_per_step=4",
            *hold.settings,
        )
        run.wait_until(lambda: len(run.metrics) >= 5, "step 5")

        leader = wait_until(lambda: asyncio.run(leader_and_streams(urls, run))[0], what="the log to have a leader")
        brokers[leader].kill()

        assert len(run.metrics) < 20
        hold.release()
        assert run.wait() == 0, run.output
        assert assert_whole(run, 20)["trained"] == 80
        assert asyncio.run(leader_and_streams(urls, run)) == (None, 0)


async def test_a_current_server_lets_more_than_a_thousand_ranks_read_the_log(servers, tmp_path):
    with Broker(tmp_path, program=servers / "nats-server") as broker:
        async with connect(BusConfig(url=broker.url)) as connection, AsyncExitStack() as stack:
            streams = await create_streams(connection, "run")
            await streams.open()
            await Log(streams).publish(PauseSet(paused=True))

            readers = [await stack.enter_async_context(aclosing(Log(streams).follow())) for _ in range(1100)]
            batches = [await anext(reader) for reader in readers]

            assert [len(batch) for batch in batches] == [1] * 1100
            assert (await connection.js.stream_info(streams.log)).state.consumer_count > 1000
