"""Partitions and half-open connections, between a service and the broker, or the admin or the router and an engine."""

from contextlib import suppress
from functools import cache

import psutil

from tests.chaos.journal import Fault

BROKERS_CLIENTS = [
    "rollouts-0",
    "rollouts-1",
    "evaluator",
    "packer-0",
    "packer-1",
    "trainer",
    "engine_admin",
    "recorder",
    "monitor",
]
ENGINES_CLIENTS = ["engine_admin", "router"]


def partition(target, rng, server):
    """Cut one client off from `server`, which is "broker" or "engine", for longer than some time-outs and not others."""
    seconds = rng.uniform(0.5, 7)
    if not (link := _choose_link(target, rng, server)):
        return None
    what, proxy, is_clients = link
    cut = proxy.partition(is_clients, seconds)
    return Fault(f"{what} for {seconds:.1f} s", lambda: cut.has_struck)


def half_open(target, rng, server):
    if not (link := _choose_link(target, rng, server)):
        return None
    what, proxy, is_clients = link
    cut = proxy.half_open(is_clients)
    return Fault(what, lambda: cut.has_struck) if cut.clients else None


def _choose_link(target, rng, server):
    """Draw a client and its server. Return their names, the proxy between them, and a test of the client's ports."""
    client = rng.choice(BROKERS_CLIENTS if server == "broker" else ENGINES_CLIENTS)
    name = "nats" if server == "broker" else rng.choice(target.engines)
    rank = rng.randrange(target.config.trainer.ranks)
    if not (process := target.rank(rank) if client == "trainer" else target.process(client)):
        return None

    proxy = target.proxies[name]
    open_ports, clients_ports = proxy.client_ports(), _ports_of(process)

    @cache
    def is_clients(port):  # Listing a process's ports is slow, so it is repeated only for new connections.
        return port in (clients_ports if port in open_ports else _ports_of(process))

    return f"{client} from {name}", proxy, is_clients


def _ports_of(process):
    with suppress(psutil.Error):
        return {connection.laddr.port for connection in process.net_connections("tcp4")}
    return set()
