"""An HTTP engine whose replies a test can script and damage."""

import inspect
from contextlib import asynccontextmanager

import numpy as np
from aiohttp import web

from schemas.routed_experts import MoeLayout, encode_npy

LAYOUT = MoeLayout(num_layers=3, moe_layers=(1, 2), num_experts=8, top_k=2)
EOS = 11


def label(step):
    return f"{step}-0000abcd"


def routes(start, end, step=0, layout=LAYOUT):
    """Rows that tell their token's position, and the weights that computed them."""
    rows, layers, ranks = np.ix_(range(start, end), layout.moe_layers, range(layout.top_k))
    return ((rows + layers + ranks + 3 * step) % layout.num_experts).astype(layout.dtype)


class Engine:
    """Each request is answered by the next entry of `script`, and then by `default`.

    An entry is an HTTP status, arguments for `reply`, or a function from the request's body to either or to a response.
    """

    def __init__(self):
        self.script, self.default = [], {}
        self.layout = LAYOUT
        self.requests, self.sessions = [], []
        self.rows_sent = 0

    def reply(self, body, tokens=(1, 2, EOS), finish="stop", step=0, **replaced):
        sampling = body["sampling_params"]
        choice = {
            "token_ids": list(tokens),
            "finish_reason": finish,
            "logprobs": {"content": [{"logprob": -1 - token} for token in tokens]},
            "weight_versions": [{"version": label(step), "start": 0, "end": len(tokens)}] if tokens else [],
        }
        if tokens and "routed_experts_prompt_start" in sampling:
            end = len(body["token_ids"]) + len(tokens) - 1
            rows = routes(sampling["routed_experts_prompt_start"], end, step, self.layout)
            self.rows_sent += len(rows) * sampling["n"]
            choice["routed_experts"] = encode_npy(rows)
        return web.json_response({"choices": [{"index": i, **choice, **replaced} for i in range(sampling["n"])]})

    async def generate(self, request):
        body = await request.json()
        self.requests.append(body)
        self.sessions.append(request.headers.get("X-Session-ID"))
        entry = self.script.pop(0) if self.script else self.default
        entry = entry(body) if callable(entry) else entry
        entry = await entry if inspect.isawaitable(entry) else entry
        if isinstance(entry, int):
            return web.json_response({"error": {"message": f"scripted {entry}"}}, status=entry)
        return self.reply(body, **entry) if isinstance(entry, dict) else entry

    async def health(self, _):
        return web.Response()


@asynccontextmanager
async def serving(port=0):
    engine, app = Engine(), web.Application()
    app.add_routes([web.post("/inference/v1/generate", engine.generate), web.get("/health", engine.health)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        engine.port = runner.addresses[0][1]
        engine.url = f"http://127.0.0.1:{engine.port}"
        yield engine
    finally:
        await runner.cleanup()


async def at_once():
    """A `may_send` that never holds a request back."""
