"""Starting a process under its subreaper."""

import asyncio
import os
import select
import signal
import sys
from itertools import count

from deploy.supervision.child import Child
from tests.waiting import eventually


async def test_a_start_that_is_cancelled_at_any_point_leaves_nothing_that_holds_the_lifeline(tmp_path):
    for turns in count():
        watched, lifeline = os.pipe()
        starting = asyncio.create_task(Child.start(["sleep", "60"], {}, tmp_path / "log", lifeline=lifeline))
        for _ in range(2**turns):
            await asyncio.sleep(0)
        was_too_late = not starting.cancel()
        await asyncio.wait([starting])
        if was_too_late:
            starting.result().kill()
            await starting.result().wait(30)
        os.close(lifeline)

        has_no_holder = select.select([watched], [], [], 10)[0]
        os.close(watched)
        assert has_no_holder, turns
        if was_too_late:
            break


async def test_a_process_whose_log_was_deleted_ends_with_no_last_lines(tmp_path):
    log = tmp_path / "log"
    with (tmp_path / "lifeline").open("w") as lifeline:
        child = await Child.start(["rm", "--verbose", str(log)], {}, log, lifeline=lifeline.fileno())

        assert await child.wait(60) == 0
        assert child.last_lines() == []


SHIELDED = """
import signal, time
from schemas.runtime.shielding import obey_parents_sigterm
obey_parents_sigterm()
signal.signal(signal.SIGUSR1, lambda *_: print("alive", flush=True))
print("ready", flush=True)
time.sleep(60)
"""


async def test_a_shielded_service_outlives_any_sigterm_but_its_parents(tmp_path):
    with (tmp_path / "lifeline").open("w") as lifeline:
        command = [sys.executable, "-c", SHIELDED]
        child = await Child.start(command, {}, tmp_path / "log", lifeline=lifeline.fileno(), shielded=True)
    try:
        await eventually(lambda: "ready" in child.last_lines())

        os.kill(child.pid, signal.SIGTERM)
        assert await child.wait(0.3) is None
        os.kill(child.pid, signal.SIGUSR1)
        await eventually(lambda: "alive" in child.last_lines())

        child.terminate()
        assert await child.wait(60) == 143
    finally:
        child.kill()
        await child.wait(60)


WITH_HELPERS = """
import multiprocessing, signal, subprocess, time
from schemas.runtime.shielding import obey_parents_sigterm
obey_parents_sigterm()

program = subprocess.Popen(["sleep", "600"])
program.terminate()
codes = [program.wait(30)]
for method in "fork", "spawn", "spawn":
    helper = multiprocessing.get_context(method).Process(target=time.sleep, args=[600])
    helper.start()
    helper.terminate()
    helper.join(30)
    codes.append(helper.exitcode)
    helper.kill()
signal.raise_signal(signal.SIGTERM)
print(codes, flush=True)
"""


async def test_a_shielded_service_can_end_its_own_helpers_and_starting_them_leaves_it_shielded(tmp_path):
    with (tmp_path / "lifeline").open("w") as lifeline:
        command = [sys.executable, "-c", WITH_HELPERS]
        child = await Child.start(command, {}, tmp_path / "log", lifeline=lifeline.fileno(), shielded=True)
    try:
        assert await child.wait(180) == 0
        assert str([-signal.SIGTERM.value] * 4) in child.last_lines()
    finally:
        child.kill()
        await child.wait(60)
