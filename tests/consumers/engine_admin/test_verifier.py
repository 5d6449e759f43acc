"""No engine serves damaged weights."""

import asyncio
import os

import pytest

from bus.log import Log
from bus.streams import LogReplaced, delete_streams
from consumers.engine_admin import verifier
from consumers.engine_admin.service import administer
from consumers.engine_admin.unit import Weights
from consumers.engine_admin.verifier import DamagedWeights, Verifier
from schemas.config.model import ModelConfig
from schemas.config.trainer import LoraConfig, TrainerConfig
from schemas.events import DamageFound, WeightsPublished
from schemas.runtime.checksums import hash_files, list_files, write_checksums
from schemas.runtime.live import Addresses, write_addresses
from tests.consumers.engine_admin.fleets import bring_to, running
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.damaging import flip
from tests.waiting import eventually


def write_weights(root, step, *, frozen=None):
    directory = root / f"{step}-0000abcd"
    (directory / "adapter").mkdir(parents=True)
    (directory / "adapter/model").write_text(f"weights {step}")
    if frozen:
        os.link(frozen, directory / "frozen")
    checksum = write_checksums(directory, hash_files(directory, list_files(directory)))
    return Weights(directory.name, str(directory), is_base=False, checksum=checksum), directory / "adapter/model"


@pytest.mark.parametrize("moment", ["before an update", "during the load", "before a restart"])
async def test_damaged_weights_get_no_label(tmp_path, moment):
    (old, _), (new, file) = write_weights(tmp_path, 1), write_weights(tmp_path, 2)

    async def run():
        async with running([engine.address]) as fleet:
            await bring_to(fleet, old)
            if moment == "before a restart":
                await bring_to(fleet, new)
                flip(file, keep_time=True)
                engine.restart()
            engine.calls.clear()
            if moment == "before an update":
                flip(file)
            loaded = engine.hold("collective_rpc")
            fleet.want(new, paused=False)
            await eventually(lambda: "collective_rpc" in engine.called())
            flip(file)
            loaded.set()
            await eventually(lambda: engine.label == new.label)

    async with MockEngine("engine-0").serve() as engine:
        with pytest.raises(DamagedWeights, match=f"{file} fails its checksum"):
            await run()

    assert engine.called() == (["pause", "collective_rpc"] if moment == "during the load" else [])


async def test_a_file_is_read_once_for_all_engines_and_steps_until_it_changes(tmp_path, monkeypatch):
    read, verify_files = [], verifier.verify_files
    monkeypatch.setattr(verifier, "verify_files", lambda path, files: read.extend(files) or verify_files(path, files))
    frozen = tmp_path / "frozen"
    frozen.write_text("never changes")
    checker, steps = Verifier(), [write_weights(tmp_path, step, frozen=frozen)[0] for step in (1, 2, 3)]

    for weights in steps[:2]:
        await asyncio.gather(*(checker.verify(weights) for _ in range(3)))
        await checker.confirm(weights)

    assert sorted(read) == ["adapter/model", "adapter/model", "frozen"]
    flip(frozen)
    with pytest.raises(DamagedWeights, match="frozen fails"):
        await checker.verify(steps[2])


async def test_the_admin_reports_a_damaged_adapter_and_waits_for_a_new_log(streams, joined, run_dir):
    weights, file = write_weights(run_dir.weights, 1)
    event = WeightsPublished(label=weights.label, path=f"weights/{weights.label}", checksum=weights.checksum)
    flip(file)
    await Log(streams).publish(event)

    async def run():
        async with MockEngine("engine-0").serve() as engine, joined() as service:
            write_addresses(run_dir, Addresses(url=engine.address.url, engines=[engine.address]))
            service.observers.append(lambda entry: isinstance(entry.event, DamageFound) and reports.append(entry.event))
            stored = {"model": ModelConfig(name="a/model"), "trainer": TrainerConfig(lora=LoraConfig(serve="adapter"))}
            await administer(service, service.config.model_copy(update=stored))

    reports, admin = [], asyncio.create_task(run())
    (report,) = await eventually(lambda: reports)
    await delete_streams(streams.connection, run_dir.namespace)

    with pytest.raises(LogReplaced):
        await admin
    assert report.path == event.path
    assert str(file) in report.problem
