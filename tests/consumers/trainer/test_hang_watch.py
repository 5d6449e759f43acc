import asyncio
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from consumers.trainer.client.hang_watch import HangWatch
from schemas.compat.compiler_frames import COMPILER_FILES, is_compiling
from schemas.errors import EXIT_FAILED
from tests.consumers.trainer.sessions import GROUPS, waits_for
from tests.groups import publish_groups
from tests.waiting import eventually, wait_until

HANGING = """
import threading
from consumers.trainer.client.hang_watch import HangWatch

def stuck_here():
    watch = HangWatch(0.2)
    with watch.running():
        {hang}

stuck_here()
"""


@pytest.mark.parametrize(
    "hang", ["threading.Event().wait()", "watch.note_progress()\n        while True: pass"], ids=["blocked", "spinning"]
)
def test_a_hung_thread_ends_its_process_for_a_restart_and_shows_where(hang):
    program = [sys.executable, "-c", HANGING.format(hang=hang)]

    ended = subprocess.run(program, capture_output=True, text=True, timeout=120, cwd=Path(__file__).parents[3])

    assert ended.returncode == EXIT_FAILED
    assert "in stuck_here" in ended.stderr
    assert "supervisor.hang_timeout_s" in ended.stderr.splitlines()[-1]


def test_progress_waits_and_work_outside_a_step_are_no_hang():
    watch = HangWatch(1)

    def looks():
        return [watch.look() for _ in range(3)]

    watch.note_progress()
    assert looks() == [0, 1, 2]
    watch.note_progress()
    assert looks() == [0, 1, 2]
    with watch.waiting():
        assert looks() == [0, 0, 0]
    watch.end_step()
    for _ in range(3):
        began = time.thread_time()
        wait_until(lambda began=began: sum(range(10**6)) and time.thread_time() > began)
        assert watch.look() == 0


def test_another_threads_wait_excuses_nothing():
    def wait_and_look():
        with watch.waiting():
            found.extend(watch.look() for _ in range(2))

    watch, found = HangWatch(1), []
    watch.note_progress()
    thread = threading.Thread(target=wait_and_look)
    thread.start()
    thread.join()

    assert found == [0, 1]


def test_compiling_is_no_hang_and_running_what_was_compiled_can_be_one():
    watch, found = HangWatch(1), {}

    def backend(graph, _):
        found["compiling"] = [watch.look() for _ in range(2)]

        def run(*inputs):
            found["running"] = is_compiling(sys._getframe())
            return graph(*inputs)

        return run

    watch.note_progress()
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))

    assert found == {"compiling": [0, 0], "running": False}
    assert all((Path(torch.__file__).parents[1] / name).exists() for name in COMPILER_FILES)


async def test_a_session_that_waits_for_data_never_looks_hung(running, monkeypatch):
    watches = []
    monkeypatch.setattr(HangWatch, "_watch", lambda watch, _: watches.append(watch))

    def work(session):
        session.note_progress()
        next(session.steps())

    async with running(groups=[]) as (service, train):
        training = asyncio.create_task(train(work))
        await eventually(lambda: waits_for(service.run_dir, "a packer"))
        await eventually(lambda: [watches[0].look() for _ in range(5)] == [0] * 5)
        await publish_groups(service, GROUPS[:1])
        await training

    assert [watches[0].look() for _ in range(2)] == [0, 1]
