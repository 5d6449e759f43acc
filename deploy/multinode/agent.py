"""The agent on each node of a job: it claims ports, agrees on the placement, and supervises the node's processes.

It stops when its standard input ends. The head closes that input to stop the job, and the head's death closes it too.
SIGTERM only asks the head for that, since the other nodes may need this one for a last checkpoint.
"""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import replace

from deploy.console.display import say
from deploy.console.run_view import REFRESH_S
from deploy.multinode.layout import place_job
from deploy.multinode.rendezvous import NodeReport, Rendezvous, agreed_placement
from deploy.planning.topology import Listener, Node
from deploy.startup.snapshots import require_snapshots_here
from deploy.supervision.cleanup import wait_for_earlier_processes
from deploy.supervision.failures import exit_code
from deploy.supervision.machine import interface_of, this_node
from deploy.supervision.node import supervising
from deploy.supervision.os_errors import explaining_os_errors
from deploy.supervision.supervisor import Supervisor
from schemas.config.run import RunConfig
from schemas.errors import RollbusError, RunError
from schemas.runtime.live import ProcessEntry, write_addresses
from schemas.runtime.mode import RunMode
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background


async def run_agent(config: RunConfig, run_dir: RunDir, mode: RunMode, rendezvous: Rendezvous, name: str) -> None:
    """Run the share of the node `name` until the run ends or the head stops it. A failure goes into its report."""
    addresses = rendezvous.read_addresses()
    report = NodeReport(node=node_of_job(config, name, addresses[name]))
    stop, signalled = end_of_input(), _sigterm_event(report)
    try:
        with explaining_os_errors(), PortClaims() as ports:
            require_snapshots_here(config, mode)
            wait_for_earlier_processes(run_dir, node=name)
            report.ports = claim_ports(config, mode, report.node, addresses, ports)
            rendezvous.post(report)
            while (reports := rendezvous.reports()).keys() != addresses.keys():
                await asyncio.sleep(0.1)
                if stop.is_set() or signalled.is_set():
                    break
            if reports.keys() == addresses.keys() and not any(each.failure for each in reports.values()):
                in_order = [reports[each] for each in addresses]
                await _supervise(config, run_dir, mode, rendezvous, report, in_order, stop, signalled)
    except RollbusError as error:
        # A scheduler reports its tasks' highest exit code, so the failed process's code goes to the head instead.
        report.failure, report.exit_code = str(error), exit_code(error)
    rendezvous.post(report)


def node_of_job(config: RunConfig, name: str, address: str) -> Node:
    """Describe this machine as a node of a job, and hide its GPUs if the job has none."""
    here = this_node()
    gpus = here.gpus[: config.slurm.gpus_per_node]
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Not every site hides the GPUs that a job did not ask for.
    return replace(here, name=name, address=address, interface=interface_of(address), gpus=gpus)


def end_of_input() -> asyncio.Event:
    """Make an event that is set when standard input ends."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_input() -> None:
        if not os.read(0, 4096):
            loop.remove_reader(0)
            stop.set()

    loop.add_reader(0, on_input)
    return stop


def _sigterm_event(report: NodeReport) -> asyncio.Event:
    """Make an event that is set when SIGTERM comes, which `report` then says too."""
    signalled, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_sigterm() -> None:
        report.signalled = True
        signalled.set()

    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    loop.add_signal_handler(signal.SIGUSR1, lambda: None)
    return signalled


def claim_ports(config: RunConfig, mode: RunMode, me: Node, addresses: dict[str, str], ports: PortClaims) -> list[int]:
    """Claim this node's ports, and return them in the order in which `place_job` asks for them."""
    if len(me.gpus) < config.slurm.gpus_per_node:
        raise RunError(f"it shows {len(me.gpus)} GPUs, and slurm.gpus_per_node is {config.slurm.gpus_per_node}")
    claimed: list[int] = []

    def claim(listener: Listener, key: str) -> int:
        if listener.node.name == me.name:
            claimed.append(ports.claim(listener.host, listener.port, key=key))
        return 1  # Any port will do, as this placement is thrown away.

    place_job(config, mode, [replace(me, name=name, address=address) for name, address in addresses.items()], claim)
    return claimed


async def _supervise(
    config: RunConfig,
    run_dir: RunDir,
    mode: RunMode,
    rendezvous: Rendezvous,
    report: NodeReport,
    reports: list[NodeReport],
    stop: asyncio.Event,
    signalled: asyncio.Event,
) -> None:
    def on_change(processes: list[ProcessEntry]) -> None:
        report.processes = processes

    placement, node = agreed_placement(config, mode, reports), report.node
    write_addresses(run_dir, placement.addresses)  # Every node writes the same, each before its own services look.
    with supervising(
        config, run_dir, placement, node, leftovers=[], say=say, on_change=on_change, shields=True
    ) as supervisor:

        async def wind_down_on_sigterm() -> None:
            await signalled.wait()
            supervisor.wind_down()

        async with background(wind_down_on_sigterm(), _keep_posting(rendezvous, report, supervisor)):
            report.finished = await supervisor.run(stop)


async def _keep_posting(rendezvous: Rendezvous, report: NodeReport, supervisor: Supervisor) -> None:
    posted = None
    while True:
        report.starting = dict(supervisor.starting)
        if posted != (news := (report.starting, report.processes, report.signalled)):
            with suppress(OSError):
                rendezvous.post(report)
                posted = news
        await asyncio.sleep(REFRESH_S)
