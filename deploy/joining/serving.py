"""Running one node's engines as members of a live run, on this machine or as a node of a job."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from ipaddress import ip_address

from deploy.console.display import say
from deploy.joining.live_run import LiveRun, find_live_run
from deploy.joining.membership import Membership
from deploy.joining.preparing import SERVING, as_joining, create_directory, joined_run_dir
from deploy.local.placement import place_on
from deploy.multinode.agent import claim_ports, end_of_input, node_of_job
from deploy.multinode.rendezvous import NodeReport, Rendezvous, agreed_placement
from deploy.planning.topology import LOOPBACK, Node, Placement
from deploy.startup.packages import require_packages
from deploy.startup.snapshots import require_snapshots_here
from deploy.supervision.cleanup import wait_for_earlier_processes
from deploy.supervision.machine import interface_of, this_node
from deploy.supervision.node import supervising
from deploy.supervision.os_errors import explaining_os_errors
from deploy.supervision.stop_signals import handle_stop_signals
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, RunError
from schemas.runtime.live import read_processes, write_processes
from schemas.runtime.ports import PortClaims, own_address
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background


def join_from_here(run: LiveRun, config: RunConfig) -> None:
    """Start the engines of `config` on this machine, and serve `run` until they have left or it has ended."""
    if not config.inference.deployment.fits_one_machine:
        raise ConfigError(f"inference.deployment has {config.inference.deployment.node_count} nodes; add --submit")
    require_packages(config, SERVING)
    require_snapshots_here(config, SERVING)
    node = _this_node_for(run)
    with explaining_os_errors(), PortClaims() as ports:
        placement = place_on(node, config, ports, SERVING)
        own = create_directory(run.run_dir, config)
        say(f"starting {len(placement.engines)} engine(s), whose logs are in {own.logs}")
        asyncio.run(_serve(run, config, own, as_joining(placement, run.run_dir, own.path.name), node))


async def join_as_node(own: RunDir, rendezvous: Rendezvous, name: str, number: str) -> None:
    """Be the node `name` of a job that `own` describes. `number` goes into its engines' names."""
    run, config = find_live_run(joined_run_dir(own)), load_config(own.config)
    addresses = rendezvous.read_addresses()
    require_reachable(run)
    require_packages(config, SERVING)
    require_snapshots_here(config, SERVING)
    node = node_of_job(config, name, addresses[name])
    with explaining_os_errors(), PortClaims() as ports:
        wait_for_earlier_processes(own, node=name)
        rendezvous.post(NodeReport(node=node, ports=claim_ports(config, SERVING, node, addresses, ports)))
        deadline = time.monotonic() + (timeout_s := config.supervisor.startup_timeout_s)
        while missing := addresses.keys() - (reports := rendezvous.reports()).keys():
            if time.monotonic() > deadline:
                raise RunError(f"waited {timeout_s:g} s (supervisor.startup_timeout_s) to hear from {min(missing)}")
            await asyncio.sleep(0.1)
        placement = agreed_placement(config, SERVING, [reports[each] for each in addresses])
        await _serve(run, config, own, as_joining(placement, run.run_dir, number), node, in_a_job=True)


def require_reachable(run: LiveRun) -> None:
    """Raise `RunError` if the run's broker listens only on the loopback address of another machine."""
    nodes = {entry.node for entry in read_processes(run.run_dir) if entry.role == "nats"}
    if f"//{LOOPBACK}:" in (run.addresses.own_bus_url or "") and nodes and os.uname().nodename not in nodes:
        raise RunError(
            f"the run was launched with `rollbus run` on {nodes.pop()}, and its broker listens only there. "
            "Join from that machine, or launch the run with `rollbus submit`"
        )


def leave_on_signals(membership: Membership, on_leaving: Callable[[], None] = lambda: None) -> None:
    """Have a signal drain the engines. Only a second Ctrl-C hurries that, since a scheduler may repeat its SIGTERM."""

    def on_signal(number: signal.Signals) -> None:
        if not membership.is_leaving:
            say("draining" + ("; Ctrl-C again stops at once" if number is signal.SIGINT else ""))
            membership.leave()
            on_leaving()
        elif number is signal.SIGINT:
            membership.leave(at_once=True)

    handle_stop_signals(on_signal)


def _this_node_for(run: LiveRun) -> Node:
    """Describe this machine, with the address at which the run reaches it."""
    require_reachable(run)
    node = this_node()
    is_shared = any(entry.node == node.name for entry in read_processes(run.run_dir))
    if node.gpus and is_shared and "CUDA_VISIBLE_DEVICES" not in os.environ:
        raise RunError("the run uses this machine's GPUs too; name free ones for these engines in CUDA_VISIBLE_DEVICES")
    host = run.router_host
    if ":" in host and ip_address(host).is_loopback:
        return node
    address = own_address(host)
    return replace(node, address=address, interface=interface_of(address))


async def _serve(
    run: LiveRun, config: RunConfig, own: RunDir, placement: Placement, node: Node, *, in_a_job: bool = False
) -> None:
    """Supervise the engines on `node`, and keep their units on the roster."""
    size = config.inference.parallel.data
    groups = [placement.engines[first : first + size] for first in range(0, len(placement.engines), size)]
    units = [[each.address for each in group] for group in groups if any(each.listener.node == node for each in group)]
    # A job's nodes would overwrite each other's lists.
    on_change = (lambda _: None) if in_a_job else partial(write_processes, own)
    stop = asyncio.Event()
    with supervising(
        config, own, placement, node, leftovers=[own.processes], say=say, on_change=on_change, shields=in_a_job
    ) as supervisor:
        membership = Membership(run, units, on_left=supervisor.retire)
        leave_on_signals(membership, supervisor.wind_down)

        async def stay() -> None:
            await membership.run()
            stop.set()

        async def leave_when_the_head_says() -> None:
            if in_a_job:
                await end_of_input().wait()
                signal.raise_signal(signal.SIGTERM)

        async with background(stay(), leave_when_the_head_says()):
            await supervisor.run(stop)
