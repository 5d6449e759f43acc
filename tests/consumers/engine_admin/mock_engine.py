"""An engine's admin endpoints on loopback, which fail on request and record every call."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer

from schemas.engine_health import ROTATION_HEADER
from schemas.runtime.live import EngineAddress
from tests.consumers.engine_admin.fake_vllm.stand_ins import ENGINE_SIDE

_TRANSFER_FIELDS = {"init_weight_transfer_engine": "init_info", "update_weights": "update_info"}


class MockEngine:
    def __init__(self, name, role="both", calls=None, backend=None):
        self.name, self.role = name, role
        self.calls = [] if calls is None else calls
        """The name and the path of each call that changes something. Engines may share the list."""
        self.requests = []
        self.replies = {}
        """By path, the status and the text to answer with instead."""
        self.backend = backend
        self.patches = {}
        """By version, the patch files that the last `sparse_disk` update found."""
        self.group = None
        """A barrier that a pause waits at, as the ranks of a data-parallel group wait for each other."""
        self.held = {}
        """By path, an event that calls wait for before they take effect."""
        self.hung_at = set()
        """The paths at which a call has been held."""
        self.rotation = None
        """What the admin last said of its place in the rotation."""
        self.restart()

    def restart(self):
        self.label, self.weights, self.paused = "default", "base", False

    @asynccontextmanager
    async def serve(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        async with TestServer(app, host="127.0.0.1") as server:
            self.address = EngineAddress(self.name, f"http://127.0.0.1:{server.port}", self.role)
            try:
                yield self
            finally:
                for event in self.held.values():
                    event.set()

    def hold(self, *paths):
        """Make calls to `paths` hang until the event that this returns is set."""
        event = asyncio.Event()
        self.held |= dict.fromkeys(paths, event)
        return event

    def called(self):
        return [path for name, path in self.calls if name == self.name]

    def _receive(self, field, body):
        """Parse a transfer's request as vLLM does, which refuses a field that is missing or unknown."""
        info = ENGINE_SIDE[self.backend][field](**body[field])
        if self.backend == "sparse_disk" and field == "init_info":
            self._patch_dir = Path(info.patch_dir)
        elif self.backend == "sparse_disk":
            self.patches = {int(path.name): json.loads(path.read_text()) for path in self._patch_dir.iterdir()}

    async def _handle(self, request):
        path, body = request.match_info["path"], await request.json() if request.can_read_body else None
        self.requests.append((path, dict(request.query), body, request.headers.get("Authorization")))
        if request.method == "POST" and path != "rollbus/read_ahead":
            self.calls.append((self.name, path))
        self.rotation = request.headers.get(ROTATION_HEADER, self.rotation)
        if path in self.held:
            self.hung_at.add(path)
            await self.held[path].wait()
        if path == "collective_rpc":
            self.weights = "broken"  # As a failed reload leaves vLLM.
        if path in self.replies:
            return web.Response(status=self.replies[path][0], text=self.replies[path][1])
        try:
            if path in _TRANSFER_FIELDS:
                self._receive(_TRANSFER_FIELDS[path], body)
            if path == "pause" and self.group:
                await asyncio.wait_for(self.group.wait(), 20)
        except (KeyError, TypeError, ValueError, TimeoutError) as error:
            return web.Response(status=500, text=repr(error))
        match path:
            case "pause" | "resume":
                self.paused = path == "pause"
            case "collective_rpc" if self.paused:
                self.weights = body["kwargs"]["weights_path"]
            case "rollbus/load_adapter" if self.paused:
                self.weights = f"base + {body['path']}"
            case "update_weight_version":
                self.label = body["new_version"]
        return web.json_response({"weight_version": self.label, "is_paused": self.paused})
