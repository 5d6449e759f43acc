"""The engines and the router of one config, started as the launcher plans them."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
from safetensors.numpy import save_file

from consumers.engine_admin.transfer import Transfer
from consumers.engine_admin.unit import Weights
from deploy.local.placement import place_on
from deploy.planning.processes import plan
from deploy.planning.topology import Node
from router.generate import GenerateClient, Session
from router.generate_wire import Request
from schemas.config.loading import dump_config, load_config
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.config.run import demo_config_path
from schemas.runtime.mode import resolve_mode
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.consumers.engine_admin.fleets import running
from tests.deploy.launching import FREE_PORTS
from tests.producers.rollouts.scripted_engine import at_once

STUBS = Path(__file__).parent
_SETTINGS = [
    *FREE_PORTS,
    f"model.name={ModelConfig(name=TINY_MODEL).directory}",
    "model.dtype=bfloat16",
    "trainer.replay_routes=false",
    "inference.engine=vllm",
    "inference.return_routed_experts=false",
    "inference.max_model_len=30000",
    "inference.vllm.args.hf_overrides.max_position_embeddings=30000",
    "inference.vllm.args.worker_cls=stubs.Worker",
    "inference.vllm.args.distributed_executor_backend=uni",
    "inference.vllm.args.enforce_eager=true",
    "inference.vllm.args.block_size=16",
    "inference.vllm.args.max_num_batched_tokens=30000",  # The stub does not know chunked prefill.
    f"inference.vllm.env.PYTHONPATH={STUBS}",
    "inference.vllm.env.VLLM_WORKER_MULTIPROC_METHOD=fork",
    "inference.vllm.env.GLOO_SOCKET_IFNAME=lo",
]
ENDLESS = 29000
"""More tokens than the stub samples in the time that a test may take."""


class Cluster:
    def __init__(self, stack, python, directory, overrides):
        self._stack, self._processes = stack, {}
        self.wires, self.run_dir = directory / "wires", RunDir(directory / "run")
        self.wires.mkdir()
        self.run_dir.create()
        (self.run_dir.path / "logs").mkdir(exist_ok=True)
        ports = stack.enter_context(PortClaims())
        own = [f"python={python}", f"env.STUB_DIRECTORY={self.wires}"]
        own.append(f"env.STUB_GROUP_PORT={ports.claim('127.0.0.1', 0, key='the stubs')}")
        self.config = load_config(
            demo_config_path(), [*_SETTINGS, *(f"inference.vllm.{each}" for each in own), *overrides]
        )
        self.run_dir.config.write_text(dump_config(self.config))
        placement = place_on(Node("here", 1), self.config, ports, resolve_mode(self.run_dir, self.config.max_steps))
        self._specs = {spec.name: spec for spec in plan(self.config, self.run_dir, placement, scratch=directory)}
        self.url, self.engines = placement.addresses.url, placement.addresses.engines

    def start(self, name):
        spec = self._specs[name]
        log = self._stack.enter_context(self.run_dir.log(name).open("w"))
        env = os.environ | dict(spec.env) | {"STUB_ENGINE": name}
        self._processes[name] = self._stack.enter_context(
            subprocess.Popen(spec.command, env=env, stdout=log, stderr=log)
        )
        self._stack.callback(self._processes[name].kill)

    async def start_all(self):
        """Start the engines and then the router, and wait until all listen."""
        for engine in self.engines:
            self.start(engine.name)
        for engine in self.engines:
            await self.wait_for_status(engine.url, 200)
        if "router" in self._specs:
            self.start("router")
            await self.wait_for_status(self.url, 200)

    async def call(self, url, path, method="GET", **options):
        headers = {"Authorization": f"Bearer {self.run_dir.credential}"}
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=120) as http:
            return await http.request(method, url + path, headers=headers, **options)

    async def wait_for(self, condition):
        """Wait until the coroutine function `condition` is true. A process that ends meanwhile fails the test."""
        async with asyncio.timeout(400):
            while not await condition():
                self._require_alive()
                await asyncio.sleep(0.1)

    def _require_alive(self):
        for name, process in self._processes.items():
            assert process.poll() is None, self.run_dir.log(name).read_text()

    async def _keep_watching(self):
        while True:
            self._require_alive()
            await asyncio.sleep(0.5)

    async def wait_for_status(self, url, status):
        async def has_status():
            try:
                return (await self.call(url, "/health")).status_code == status
            except httpx.TransportError:
                return False

        await self.wait_for(has_status)

    async def wait_for_requests(self, engine, **counts):
        """Wait until vLLM's gauges show so many requests `running` or `waiting`."""

        async def has_counts():
            lines = (await self.call(engine.url, "/metrics")).text.splitlines()
            gauges = {line.partition("{")[0]: line.rpartition(" ")[2] for line in lines}
            return all(float(gauges.get(f"vllm:num_requests_{state}", -1)) == count for state, count in counts.items())

        await self.wait_for(has_counts)

    @asynccontextmanager
    async def admin(self):
        """Gives a running fleet. A process that ends meanwhile fails the test."""
        inference, run_dir = self.config.inference, self.run_dir
        transfer = None
        if inference.weight_transfer != "filesystem":
            transfer = partial(Transfer, inference, patches=run_dir.weight_patches, packages=run_dir.sender_packages)
        options = {"credential": run_dir.credential, "group_size": inference.parallel.data}
        async with (
            background(self._keep_watching()),
            running(self.engines, inference.pause_mode, transfer, **options) as fleet,
        ):
            yield fleet

    def weights(self, step):
        """Publish weights with which the stub samples the token `step`."""
        label = f"{step}-0000abcd"
        path = self.run_dir.weights / label
        path.mkdir(parents=True, exist_ok=True)
        save_file(
            {"token": np.array([step], np.float32), "unchanged": np.ones(4, np.float32)}, path / "model.safetensors"
        )
        return Weights(label, str(path), is_base=step == 0)

    @asynccontextmanager
    async def client(self, url=None):
        """Gives `generate(max_tokens)`, which starts a request of the worker's own client, and returns its task."""
        tasks = []

        async def sample(number, max_tokens, options):
            request = Request([number % 10, number // 10, *[1] * 38], max_tokens, temperature=1.0, **options)
            return (await client.generate(request, Session(str(number))))[0]

        def generate(max_tokens, **options):
            tasks.append(asyncio.create_task(sample(len(tasks), max_tokens, options)))
            return tasks[-1]

        async with GenerateClient(url or self.url, None, at_once) as client:
            try:
                yield generate
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
