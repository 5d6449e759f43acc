"""A run on this machine, from its config to the closing summary."""

import asyncio
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from deploy.display import Display, open_display, say
from deploy.janitor import janitor, wait_for_earlier_processes
from deploy.nats_server import write_nats_config
from deploy.placement import Node, Placement
from deploy.plan import plan
from deploy.preflight import preflight
from deploy.resuming import final_weights, write_identity
from deploy.status import read_waiting, write_processes
from deploy.supervisor import Supervisor
from deploy.this_machine import place_on, this_node
from deploy.wording import closing_lines, waiting_lines
from router.ports import PortClaims
from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.live import read_progress, write_addresses
from schemas.run_dir import RunDir, write_atomically

_REFRESH_S = 0.5


def launch(config: RunConfig, run_dir: RunDir, *, training: bool) -> int:
    """The launcher's exit code. Without `training`, serve the router and the engines until a signal comes."""
    started = time.monotonic()
    node = this_node()
    with _explaining_os_errors(), ExitStack() as stack:
        # A directory in use is refused for that, not for its busy ports. A new one is made only for a run that can start.
        if used := run_dir.live.exists():
            stack.enter_context(run_dir.exclusive("launcher"))
            wait_for_earlier_processes(run_dir, node=node.name)
        placement = place_on(node, config, stack.enter_context(PortClaims()), training=training)
        identity = preflight(config, run_dir, training=training)
        if training and (weights := final_weights(config, run_dir)):
            say(f"the run has finished already; a larger max_steps would go on from it\nfinal weights: {weights}")
            return 0
        if not used:
            stack.enter_context(run_dir.exclusive("launcher"))
        if training:
            write_identity(run_dir, identity)
        say(f"run directory: {run_dir.path}")
        stopped_by = _execute(config, run_dir, placement, node)
    if stopped_by is None:
        for line in closing_lines(run_dir, read_progress(run_dir), time.monotonic() - started):
            say(line)
        return 0
    say(f"stopped by {stopped_by.name}")
    return 128 + stopped_by if training else 0


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """A directory that is read-only or full is the user's to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot set up the run: {error}") from None


def _execute(config: RunConfig, run_dir: RunDir, placement: Placement, node: Node) -> signal.Signals | None:
    leftovers = [run_dir.processes, run_dir.live / "addresses.json", run_dir.live / "heartbeats"]
    with janitor(run_dir, node=node.name, leftovers=leftovers) as cleaner, open_display() as display:
        write_atomically(run_dir.config, dump_config(config).encode())
        write_nats_config(cleaner.scratch, token=run_dir.credential)
        write_addresses(run_dir, placement.addresses)
        supervisor = Supervisor(
            [spec for spec in plan(config, run_dir, placement, scratch=cleaner.scratch) if spec.node == node.name],
            config.supervisor,
            run_dir,
            lifeline=cleaner.lifeline,
            say=display.say,
            on_change=partial(write_processes, run_dir),
        )
        return asyncio.run(_attend(supervisor, run_dir, placement, display))


async def _attend(
    supervisor: Supervisor, run_dir: RunDir, placement: Placement, display: Display
) -> signal.Signals | None:
    """Run `supervisor` under the user's eyes. The signal that stopped it, if one did."""
    stop = asyncio.Event()
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        if number is signal.SIGINT and signals:
            supervisor.kill_all()
        signals.append(number)
        stop.set()
        with suppress(OSError):  # After SIGHUP there is no terminal.
            display.say("stopping" + ("; Ctrl-C again kills everything at once" if signals == [signal.SIGINT] else ""))

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number is not signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
    async with asyncio.TaskGroup() as tasks:
        refreshing = tasks.create_task(_refresh(supervisor, run_dir, placement, display))
        finished = await supervisor.run(stop)
        refreshing.cancel()
    return None if finished else signals[0]


async def _refresh(supervisor: Supervisor, run_dir: RunDir, placement: Placement, display: Display) -> None:
    ready = False
    while True:
        if not ready and not supervisor.starting:
            ready = True
            display.say(f"every process is up; the URL for generation is {placement.addresses.url}")
        waits = [f"{name}: {state}" for name, state in supervisor.starting.items()]
        with suppress(OSError):  # A lost terminal, or a hiccup of the file system, must not end a run.
            progress = read_progress(run_dir) if placement.training else None
            display.show(progress, waits + waiting_lines(read_waiting(run_dir)))
        await asyncio.sleep(_REFRESH_S)
