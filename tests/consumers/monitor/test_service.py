from collections import deque
from types import SimpleNamespace

import pytest

from bus.ledger import Ledger
from bus.log import Entry
from consumers.monitor.service import _summarise, monitor
from deploy.console.lines import engine_lines
from schemas.events import DamageFound, EnginesReported, EngineState, GroupDropped, PauseSet
from schemas.runtime.live import read_progress
from schemas.runtime.tasks import background
from tests.bus.histories import dropped, opened, publish, read_log, trained
from tests.waiting import eventually


async def test_the_summary_follows_the_log_and_its_rates_leave_out_a_pause(joined, run_dir):
    async def progress(condition):
        return await eventually(lambda: (found := read_progress(run_dir)) and condition(found) and found)

    async with joined("max_steps=10") as service, background(monitor(service, service.config)):
        await progress(lambda found: found.step == 0)
        await publish(
            service.log,
            [opened(0, 1, 2), dropped(1), trained(1, tokens=5, truncated=0.25), trained(2, tokens=7, loss=None)],
        )
        running = await progress(lambda found: found.step == 2)
        *_, first, second = await read_log(service.log)
        await service.log.publish(PauseSet(paused=True))
        paused = await progress(lambda found: found.paused)

    seconds = second.time - first.time
    assert (running.opened, running.pending, running.dropped) == (3, 2, {"timeout": 1})
    assert running.last_truncation == (1, 0.25)
    assert running.metrics == {"tokens": 7, "loss": None}
    assert (running.tokens_per_s, running.seconds_left) == pytest.approx((7 / seconds, 8 * seconds))
    assert (paused.tokens_per_s, paused.seconds_left) == (None, None)


async def test_damage_bad_replies_skipped_updates_and_empty_steps_become_warnings(joined, run_dir):
    async with joined() as service:
        await service.log.publish(DamageFound(path="checkpoints/step_000002", problem="a file is cut", mended=True))
        await eventually(lambda: DamageFound.topic in service.ledger.last)
        async with background(monitor(service, service.config)):
            await eventually(lambda: read_progress(run_dir))
            nan = GroupDropped(group=0, env="e", task=0, reason="bad_reply", detail="e-1: NaN", engines=["e-0", "e-1"])
            await publish(service.log, [nan, nan])
            await publish(service.log, [trained(1, tokens=5), trained(2, update_skipped=1), trained(3, tokens=0)])
            await eventually(lambda: read_progress(run_dir).step == 3)

    damage, reply, skipped, empty = read_progress(run_dir).warnings
    assert reply == "group 0 was dropped for the reply of e-1: NaN"
    assert damage == "a file is cut"
    assert skipped.startswith("step 2 skipped an update")
    assert empty.startswith("step 3 had no token")


async def test_an_engine_is_out_of_rotation_only_if_it_has_served(joined, run_dir):
    def reported(label):
        problem = None if label else "no answer"
        return EnginesReported(
            engines=[EngineState("a", label, problem=problem), EngineState("b", None, problem="none")]
        )

    async with joined() as service, background(monitor(service, service.config)):
        await eventually(lambda: read_progress(run_dir))
        await publish(service.log, [reported("0-00000000"), reported(None), trained(1)])
        await eventually(lambda: read_progress(run_dir).step == 1)

    assert list(engine_lines(read_progress(run_dir))) == ["a: out of rotation: no answer", "b: not serving yet: none"]


def test_only_the_wait_for_stragglers_that_idles_the_trainer_counts():
    waits = [(9, 9), (8, 2), (1, 7)]
    steps = [trained(step, straggler_wait_s=held, data_wait_s=idle) for step, (held, idle) in enumerate(waits)]
    recent = deque(Entry(0, 10 * event.step, event.subject, event, 0) for event in steps)
    service = SimpleNamespace(ledger=Ledger(), last_step=lambda: 5)

    assert _summarise(service, recent, None, set()).straggler_share == (2 + 1) / 20
