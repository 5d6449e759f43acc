"""Reserving TCP ports for servers that have yet to start."""

import errno
import os
import random
import socket
from contextlib import ExitStack
from pathlib import Path

from schemas.errors import ConfigError

_FIRST_FREE_CHOICE = 10000
_LEAST_CHOICE = 1000


class PortClaims(ExitStack):
    """Ports that no other launcher will take until this closes or its process dies.

    A claim is a UDP socket on the same number. It leaves the TCP port to the server, across restarts too.
    """

    def claim(self, host: str, port: int, *, key: str) -> int:
        """`port`, or a free one for 0. `key` is what the user would change, for errors."""
        for candidate in [port] if port else _candidates():
            try:
                self._hold(host, candidate)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise ConfigError(f"{key}: cannot listen on {host}:{candidate}: {error.strerror}") from None
            else:
                return candidate
        if port:
            raise ConfigError(f"port {port} on {host} is already in use; set {key} to another, or to 0 for a free one")
        raise ConfigError(f"{key}: there is no free port on {host}")

    def _hold(self, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with ExitStack() as pending, socket.socket(family) as trial:
            pending.enter_context(socket.socket(family, socket.SOCK_DGRAM)).bind((host, port))
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As servers do, so TIME_WAIT is no obstacle.
            trial.bind((host, port))
            self.push(pending.pop_all())


def own_address(towards: str) -> str:
    """Return the address at which the host `towards` sees this machine. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 9))
        return str(probe.getsockname()[0])


def _candidates() -> list[int]:
    """Choose, in random order, ports that the kernel never gives to an outgoing connection, if it leaves enough of those."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    every = range(_FIRST_FREE_CHOICE, 65536)
    ports = [port for port in every if not low <= port <= high]
    return random.Random(os.urandom(8)).sample(ports if len(ports) >= _LEAST_CHOICE else every, _LEAST_CHOICE)
