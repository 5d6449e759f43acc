"""A plain client of vLLM's HTTP API, which shares no code with any engine."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

from schemas.events import new_label

GENERATE = "/inference/v1/generate"
PROMPT = [1, 10, 20, 30, 40, 50]
ENDLESS = 8000
"""More tokens than any test waits for."""


@dataclass(frozen=True)
class Server:
    """A running engine behind the gated middleware."""

    url: str
    credential: str
    model: str
    tolerance: float
    """How far its logprobs and router logits may be from transformers' in float32."""
    outliers: float = 0
    """The share that may be further. In bfloat16 a near tie of experts falls the other way now and then."""


def request_body(prompt=PROMPT, **sampling):
    return {"token_ids": prompt, "sampling_params": {"max_tokens": 8, "logprobs": 0, "ignore_eos": True, **sampling}}


def events(text):
    *data, done = [line.removeprefix("data: ") for line in text.splitlines() if line]
    assert done == "[DONE]"
    return [json.loads(each) for each in data]


def joined(chunks):
    """The choice that a stream of one choice adds up to."""
    parts = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    tokens = [token for part in parts for token in part["token_ids"]]
    return {**parts[-1], "token_ids": tokens, "logprobs": {"content": logprobs}}


class Engine:
    def __init__(self, server, http):
        self.server = server
        self.http = http
        self.authorization = {"Authorization": f"Bearer {server.credential}"}
        self.label = None

    async def admin(self, path, body=None, method="POST"):
        return _ok(await self.http.request(method, path, json=body, headers=self.authorization))

    async def post(self, path, body):
        return _ok(await self.http.post(path, json=body))

    async def generate(self, prompt=PROMPT, **sampling):
        return await self.post(GENERATE, request_body(prompt, **sampling))

    async def choice(self, prompt=PROMPT, **sampling):
        [choice] = (await self.generate(prompt, **sampling))["choices"]
        return choice

    async def load(self, checkpoint):
        await self.admin(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint.path)}}
        )
        self.label = new_label(1)
        await self.admin("/update_weight_version", {"new_version": self.label})

    async def update(self, checkpoint, mode="keep"):
        await self.admin(f"/pause?mode={mode}&clear_cache=true")
        await self.load(checkpoint)
        await self.admin("/resume")

    async def gauge(self, name):
        lines = (await self.http.get("/metrics")).text.splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"vllm:{name}{{"))

    async def until(self, **gauges):
        """Wait until `num_requests_running` and its like have these values."""
        async with asyncio.timeout(120):
            while {name: await self.gauge(f"num_requests_{name}") for name in gauges} != gauges:
                await asyncio.sleep(0.01)

    @asynccontextmanager
    async def under_way(self, **sampling):
        """Enters once a request has its first token. Gives a function that waits for its whole choice."""
        body = request_body(**{"max_tokens": ENDLESS, "seed": 0, **sampling}) | {"stream": True}
        async with self.http.stream("POST", GENERATE, json=body) as response:
            assert response.status_code == 200
            lines = response.aiter_lines()
            first = await anext(lines)

            async def result():
                return joined(events("\n".join([first, *[line async for line in lines]])))

            yield result


def _ok(response):
    assert response.status_code == 200, response.text
    return response.json()
