import asyncio

import pytest

from bus.log import Log
from consumers.engine_admin.service import administer
from schemas.config.model import ModelConfig
from schemas.config.trainer import LoraConfig, TrainerConfig
from schemas.events import PauseSet, RunFinished
from schemas.runtime.live import Addresses, write_addresses
from schemas.runtime.tasks import background
from tests.bus.histories import weights
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.waiting import eventually


async def test_the_admin_follows_control_events_reports_and_prunes_old_weights(streams, joined, run_dir):
    log = Log(streams)
    old, wanted, coming = (run_dir.path / weights(step).path for step in (1, 2, 3))
    for path in old, wanted, coming:
        path.mkdir(parents=True)
    await log.publish(weights(2))

    async with MockEngine("engine-0").serve() as engine, joined() as service:
        write_addresses(run_dir, Addresses(url=engine.address.url, engines=[engine.address]))
        async with background(administer(service, service.config)):
            await eventually(lambda: service.ledger.served_step == 2 and not old.exists())
            assert (engine.weights, engine.paused) == (str(wanted), False)

            await log.publish(PauseSet(paused=True))
            await eventually(lambda: engine.paused)
            engine.restart()
            await eventually(lambda: engine.label == weights(2).label)
            assert (engine.weights, engine.paused) == (str(wanted), True)

            await log.publish(PauseSet(paused=False))
            await eventually(lambda: not engine.paused)

    assert set(run_dir.weights.iterdir()) == {wanted, coming}


async def test_a_finished_run_has_only_its_last_weights_though_pruning_was_behind(
    streams, joined, run_dir, monkeypatch
):
    monkeypatch.setattr("consumers.engine_admin.service._prune", lambda *_: asyncio.sleep(3600))
    old, last = (run_dir.path / weights(step).path for step in (1, 2))
    for path in old, last:
        path.mkdir(parents=True)
    await Log(streams).publish(weights(2))

    async with MockEngine("engine-0").serve() as engine, joined() as service:
        write_addresses(run_dir, Addresses(url=engine.address.url, engines=[engine.address]))
        async with background(administer(service, service.config)):
            await eventually(lambda: service.ledger.served_step == 2)
            await Log(streams).publish(RunFinished(step=2, early=True))
            await eventually(service.run_finished)

    assert list(run_dir.weights.iterdir()) == [last]


@pytest.mark.parametrize(("finished", "last_word"), [(True, "released"), (False, "in")])
async def test_engines_are_released_only_when_the_run_has_finished(
    streams, joined, run_dir, monkeypatch, finished, last_word
):
    monkeypatch.setattr("consumers.engine_admin.service._RELEASE_TIMEOUT_S", 60)
    async with MockEngine("engine-0").serve() as engine, joined() as service:
        write_addresses(run_dir, Addresses(url=engine.address.url, engines=[engine.address]))
        async with background(administer(service, service.config)):
            await eventually(lambda: engine.rotation == "in")
            if finished:
                await Log(streams).publish(RunFinished(step=1, early=True))
                await eventually(service.run_finished)

        assert engine.rotation == last_word


@pytest.mark.parametrize(("serve", "expected"), [("auto", "base + {}/adapter"), ("merged", "{}")])
async def test_a_lora_runs_engines_get_what_it_serves_also_after_a_restart(streams, joined, run_dir, serve, expected):
    directory = run_dir.path / weights(2).path
    (directory / "adapter").mkdir(parents=True)
    await Log(streams).publish(weights(2))

    async with MockEngine("engine-0").serve() as engine, joined() as service:
        write_addresses(run_dir, Addresses(url=engine.address.url, engines=[engine.address]))
        stored = {"model": ModelConfig(name="a/model"), "trainer": TrainerConfig(lora=LoraConfig(serve=serve))}
        async with background(administer(service, service.config.model_copy(update=stored))):
            for _ in range(2):
                await eventually(lambda: engine.label == weights(2).label and not engine.paused)
                assert engine.weights == expected.format(directory)
                engine.restart()
