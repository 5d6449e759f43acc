"""A TCP proxy on loopback that can hold back or swallow the bytes of chosen connections."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Cut:
    """A fault of the connections whose client's port `applies` accepts."""

    applies: Callable[[int], bool]
    until: float | None
    """When, by `time.monotonic`, the bytes that were held back are delivered. None swallows all bytes for good."""
    has_struck: bool = False
    """Whether it has met any bytes."""
    clients: set[object] = field(default_factory=set)
    """For a cut that swallows: the connections that were open when it was made."""


class Proxy:
    """Serves in a thread of its own. `server_port` is asked for each connection, since a resume moves the server."""

    def __init__(self, server_port):
        self._server_port = server_port
        self._clients = {}
        """The port of each open connection's client."""
        self._cuts = []
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._listener.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def client_ports(self):
        return set(self._clients.copy().values())

    def partition(self, applies, seconds):
        """Hold back all that these connections carry, new ones too, and deliver it afterwards as TCP would."""
        cut = Cut(applies, time.monotonic() + seconds)
        self._cuts.append(cut)
        return cut

    def half_open(self, applies):
        """Swallow all that the present connections carry, and never tell their client. New connections work."""
        cut = Cut(applies, None, clients={client for client, port in self._clients.copy().items() if applies(port)})
        self._cuts.append(cut)
        return cut

    def close(self):
        asyncio.run_coroutine_threadsafe(self._end_connections(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end_connections(self):
        self._listener.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, from_client, client):
        self._clients[client] = client.get_extra_info("peername")[1]
        try:
            with suppress(OSError, asyncio.CancelledError):
                from_server, server = await asyncio.open_connection("127.0.0.1", self._server_port())
                answering = asyncio.create_task(self._answer(client, from_server))
                try:
                    await self._forward(client, from_client, server)
                finally:
                    answering.cancel()
                    server.close()
        finally:
            del self._clients[client]
            client.close()

    async def _answer(self, client, from_server):
        await self._forward(client, from_server, client)
        if not any(client in cut.clients for cut in self._cuts):
            client.close()

    async def _forward(self, client, source, sink):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                if await self._passes(client):
                    sink.write(data)
                    await sink.drain()

    async def _passes(self, client):
        for cut in self._cuts:
            if client in cut.clients:
                cut.has_struck = True
                return False
            while cut.until and cut.until > time.monotonic() and cut.applies(self._clients[client]):
                cut.has_struck = True
                await asyncio.sleep(0.05)
        return True
