"""Launching a run on this machine, from its config to the closing summary."""

import asyncio
import signal
import time
from functools import partial

from deploy.console.display import Display, open_display, say
from deploy.console.run_view import REFRESH_S, RunView
from deploy.control.stopping import FinalCheckpoint
from deploy.forking.catching_up import next_replay, stopped_line
from deploy.local.placement import place_on
from deploy.planning.topology import Node, Placement
from deploy.startup.closing import close_run
from deploy.startup.prepare import LauncherLock, prepare_run
from deploy.startup.rollback import restoring_if_refused
from deploy.supervision.cleanup import wait_for_earlier_processes
from deploy.supervision.machine import this_node
from deploy.supervision.node import live_files, supervising
from deploy.supervision.os_errors import explaining_os_errors
from deploy.supervision.stop_signals import handle_stop_signals
from deploy.supervision.supervisor import Supervisor
from schemas.config.run import RunConfig
from schemas.runtime.gc_tuning import tune_gc
from schemas.runtime.live import write_addresses, write_processes
from schemas.runtime.mode import RunMode
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background


def launch(config: RunConfig, run_dir: RunDir, mode: RunMode) -> int:
    """Run on this machine and return the exit code. A run that only serves goes on until a signal comes."""
    started = time.monotonic()
    node = this_node()
    with (
        explaining_os_errors(),
        LauncherLock(run_dir) as lock,
        restoring_if_refused(run_dir, lock),
        PortClaims() as ports,
    ):
        if lock.is_held:
            wait_for_earlier_processes(run_dir, node=node.name)
        placement = place_on(node, config, ports, mode)
        if stopped_by := _catch_up(config, run_dir, mode, lock, node):
            say(stopped_line(stopped_by))
            return 128 + stopped_by
        if not (prepared := prepare_run(config, run_dir, mode, lock)):
            return 0
        stopped_by = _execute(prepared, run_dir, placement, node)
    return close_run(config.bus, run_dir, mode, stopped_by, time.monotonic() - started)


def _catch_up(
    config: RunConfig, run_dir: RunDir, mode: RunMode, lock: LauncherLock, node: Node
) -> signal.Signals | None:
    """Train a fork up to the step where it begins. Return the signal that stopped that, if one did."""
    while replay := next_replay(config, run_dir, mode, lock, on_gpus=bool(node.gpus)):
        with LauncherLock(replay.run_dir) as replay_lock, PortClaims() as ports:
            if replay_lock.is_held:
                wait_for_earlier_processes(replay.run_dir, node=node.name)
            placement = place_on(node, replay.config, ports, replay.mode)
            prepared = prepare_run(replay.config, replay.run_dir, replay.mode, replay_lock)
            if prepared and (stopped_by := _execute(prepared, replay.run_dir, placement, node)):
                return stopped_by
    return None


def _execute(config: RunConfig, run_dir: RunDir, placement: Placement, node: Node) -> signal.Signals | None:
    tune_gc()
    announce = partial(write_processes, run_dir)
    checkpoint = FinalCheckpoint(config, run_dir, placement.mode)
    with (
        open_display() as display,
        supervising(
            config, run_dir, placement, node, leftovers=live_files(run_dir), say=display.say, on_change=announce
        ) as supervisor,
    ):
        write_addresses(run_dir, placement.addresses)
        view = RunView(run_dir, placement, display, config.supervisor.startup_timeout_s)
        return asyncio.run(_run_until_signal(supervisor, view, display, checkpoint))


async def _run_until_signal(
    supervisor: Supervisor, view: RunView, display: Display, checkpoint: FinalCheckpoint
) -> signal.Signals | None:
    """Run `supervisor` and keep the display fresh. Return the signal that stopped it, or None if the run finished."""
    signalled, stop = asyncio.Event(), asyncio.Event()
    signals: list[signal.Signals] = []

    def on_signal(number: signal.Signals) -> None:
        # Only Ctrl-C hurries a stop, since a scheduler may repeat its SIGTERM.
        if number is signal.SIGINT and signals:
            display.say("stopping at once")
            stop.set()
            supervisor.kill_all()
        signals.append(number)
        supervisor.wind_down()
        signalled.set()

    async def checkpoint_and_stop() -> None:
        await signalled.wait()
        await checkpoint.take(display.say, "; Ctrl-C again stops at once" if signals[0] is signal.SIGINT else "")
        stop.set()

    handle_stop_signals(on_signal)
    async with background(_refresh(supervisor, view), checkpoint_and_stop()):
        finished = await supervisor.run(stop)
    return None if finished else signals[0]


async def _refresh(supervisor: Supervisor, view: RunView) -> None:
    while True:
        await view.refresh(supervisor.starting)
        await asyncio.sleep(REFRESH_S)
