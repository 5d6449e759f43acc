"""`rollbus join` and `rollbus leave`."""

import asyncio
import os
import socket
import subprocess
import sys

import msgspec
import psutil
import pytest
from starlette.responses import Response

from bus.log import Log
from bus.streams import create_streams
from deploy.joining.live_run import LiveRun, find_live_run
from deploy.joining.membership import Membership
from deploy.joining.preparing import joining_config
from deploy.joining.running_engines import join_running_engines
from producers.engine.unlisted import warn_if_unlisted
from producers.middleware.guard import EngineMiddleware
from schemas.config.loading import dump_config, load_config
from schemas.config.run import demo_config_path
from schemas.engine_joining import started_with
from schemas.errors import RollbusError, RunError
from schemas.events import Evaluated, RosterChanged
from schemas.events.roster import Departure
from schemas.runtime.live import (
    Addresses,
    EngineAddress,
    ProcessEntry,
    read_processes,
    write_addresses,
    write_processes,
)
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.consumers.engine_admin.joinable_run import set_about
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.deploy.joined_runs import ON_POLICY, assert_nothing_lost_and_on_policy, steps_sampled_by
from tests.deploy.launching import alive, recorded, rollbus
from tests.producers.middleware.serving import listening
from tests.waiting import eventually


def demo(*overrides):
    return load_config(demo_config_path(), overrides)


@pytest.fixture
def nowhere():
    """The URL of a port that is ours, and at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def make_live(run_dir, nowhere):
    """`make_live(config)` leaves the files by which the run in `run_dir` counts as live."""

    def make_live(config, engine_url=nowhere):
        run_dir.recording.mkdir(exist_ok=True)
        run_dir.config.write_text(dump_config(config))
        write_processes(run_dir, [ProcessEntry("engine-0", "engine", os.getpid(), engine_url)])
        addresses = Addresses(url=nowhere, engines=[EngineAddress("engine-0", engine_url)])
        write_addresses(run_dir, addresses)
        return LiveRun(run_dir, config, addresses)

    return make_live


def guarded(run_dir, config, *, credential=None, gated=True, role="both"):
    """Serve the real middleware of an engine that was started for `run_dir`, and give its port."""
    about = config and msgspec.to_builtins(started_with(config, run_dir, 0, role, gated=gated))
    return listening(EngineMiddleware(Response(), credential=credential or run_dir.credential, started_with=about))


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        (["inference.deployment={type='disaggregated'}"], [], "under prefill/decode"),
        (["inference.deployment={type='multi_node'}", "inference.router=llm-d"], [], "llm-d's picker"),
        (["inference.deployment={}", "inference.router=None"], [], "it has no router"),
        (["inference.external={url='http://router',engines=['http://engine']}"], [], "inference.external"),
        ([], ["--set=model.dtype=bfloat16"], "may differ only in"),
        ([], ["--set=inference={max_model_len=8}"], "may differ only in"),
        (["inference.engine=vllm"], ["--set=inference.vllm.args.quantization=fp8"], 'quantization is "fp8"'),
        ([], ["--set=inference.deployment.type=multi_node"], "add --submit"),
        ([], ["--set=inference.deployment.type=disaggregated"], "prefill and decode engines cannot join"),
        ([], ["--url=node:8100"], "http://HOST:PORT"),
    ],
)
def test_what_cannot_join_is_refused_at_once_with_the_reason(run_dir, make_live, settings, arguments, words):
    make_live(demo(*settings))

    assert words in rollbus("join", run_dir.path, *arguments, code=2)
    assert not run_dir.joined.exists()


async def test_joining_needs_a_live_run_and_its_credential(run_dir, make_live):
    async with guarded(run_dir, demo()) as port:
        make_live(demo(), f"http://127.0.0.1:{port}")
        await asyncio.to_thread(find_live_run, RunDir(run_dir.path))

        for damage, words in [
            (lambda: run_dir.credential_file.write_text("another"), "is not the credential"),
            (run_dir.credential_file.unlink, "needs the run's credential"),
            (run_dir.processes.unlink, "no training run is live"),
        ]:
            damage()
            with pytest.raises(RunError, match=words):
                await asyncio.to_thread(find_live_run, RunDir(run_dir.path))


async def test_an_engine_that_runs_already_must_be_the_runs_in_every_way(run_dir, make_live, nowhere, tmp_path):
    run, copy = make_live(demo()), RunDir(tmp_path / "copy")
    copy.create()
    without_routes = demo("inference.return_routed_experts=false", "trainer.replay_routes=false")
    with pytest.raises(RollbusError, match="no engine answers"):
        await join_running_engines(run, [nowhere])

    for engine, words in [
        (guarded(copy, demo()), "demands another credential"),
        (guarded(copy, demo(), credential=run_dir.credential), "another copy"),
        (guarded(run_dir, None), "does not say which model"),
        (guarded(run_dir, demo(), gated=False), "--no-gated"),
        (guarded(run_dir, demo(), role="decode"), "a decode engine"),
        (guarded(run_dir, demo("model.dtype=bfloat16")), 'model.dtype is "bfloat16", and the run\'s is "float32"'),
        (guarded(run_dir, demo("inference.max_model_len=8")), "inference.max_model_len is 8"),
        (guarded(run_dir, without_routes), "return_routed_experts is false"),
        (guarded(run_dir, demo("model.name=a/model", "trainer.lora.serve=adapter")), "model.name .* served adapter"),
    ]:
        async with engine as port:
            with pytest.raises(RollbusError, match=words):
                await join_running_engines(run, [f"http://127.0.0.1:{port}"])


def test_engines_that_join_a_run_with_a_broadcast_read_the_directory_and_serve_merged_weights_as_it_does(make_live):
    config = demo("inference.engine=vllm", "inference.weight_transfer=nccl", "trainer.lora.rank=4")

    joining = joining_config(make_live(config), [], whole_deployment=False)

    assert (joining.inference.weight_transfer, joining.trainer.lora.serve) == ("filesystem", "merged")
    assert len(joining.inference.deployment.slots) == 1


def test_an_engine_that_is_started_by_hand_on_a_live_run_is_told_how_to_join(run_dir, make_live, caplog):
    inference = demo().inference
    warn_if_unlisted(inference, run_dir, "127.0.0.1", 2)
    make_live(demo(), "http://127.0.0.1:1")
    warn_if_unlisted(inference, run_dir, "127.0.0.1", 1)
    assert not caplog.text

    warn_if_unlisted(inference, run_dir, "127.0.0.1", 2)

    assert f"rollbus join {run_dir.path} --url http://127.0.0.1:2" in caplog.text


async def test_an_engine_joins_again_after_a_refill_or_when_given_up_and_not_after_it_has_left(
    streams, make_config, make_live, run_dir
):
    async def until_listed(log):
        async with asyncio.timeout(60):
            while not ((last := await log.last(RosterChanged.topic)) and last.event.engines):
                await asyncio.sleep(0.02)

    run, left = make_live(make_config()), []
    async with MockEngine("joined-1-0").serve() as engine:
        set_about(engine, run.config, run_dir)
        async with background(Membership(run, [[engine.address]], left.append).run()):
            await until_listed(Log(streams))

            refilled = await create_streams(streams.connection, run_dir.namespace)
            await refilled.open()
            log = Log(refilled)
            await until_listed(log)

            silent = Departure(name=engine.name, reason="silent", may_return=True)
            await log.publish(RosterChanged(engines=[], departures=[silent]))
            await until_listed(log)

            await log.publish(RosterChanged(engines=[], departures=[Departure(name=engine.name, reason="drained")]))
            assert await eventually(lambda: left) == [engine.name]
            assert (await log.last(RosterChanged.topic)).event.engines == []


@pytest.mark.runs
def test_of_two_engines_that_join_one_drains_and_one_is_killed_and_no_group_is_lost(launch, tmp_path):
    settings = ["env.reverse.holdout=16", "eval.every=3"]
    run = launch(*ON_POLICY, *settings, "inference.deployment.engines_per_node=1")
    run.wait_until((run.out / "recording").exists, "the recorder")
    command = [sys.executable, "-m", "deploy", "join", run.out, "--set=inference.deployment.engines_per_node=2"]
    with (tmp_path / "join.txt").open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as joiner:
        try:
            for name in "joined-1-0", "joined-1-1":
                run.wait_until(lambda name=name: len(steps_sampled_by(run, name)) >= 4, f"{name} to serve")
            run.wait_until(lambda: "joined-1-1" in rollbus("status", run.out), "the status to list it")
            entries = read_processes(RunDir(run.out / "joined" / "1"))
            engines = {entry.name: psutil.Process(entry.pid) for entry in entries}

            assert "own engines" in rollbus("leave", run.out, "engine-0", code=2)
            assert "joined-1-0: left the run: drained" in rollbus("leave", run.out, "joined-1-0")
            run.wait_until(lambda: not alive(engines["joined-1-0"]), "the drained engine to stop")
            assert alive(engines["joined-1-1"])
        finally:
            joiner.kill()
    killed_at = len(run.metrics)
    run.wait_until(lambda: len(run.metrics) >= killed_at + 4, "steps after the kill")
    run.process.terminate()
    run.wait()

    assert not alive(engines["joined-1-1"])
    assert_nothing_lost_and_on_policy(run)
    evaluations = recorded(run, Evaluated)
    assert len(evaluations) >= 3
    assert [name for each in evaluations for name in each.metrics if "failed/" in name] == []
