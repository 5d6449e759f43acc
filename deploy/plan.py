"""From a config and a placement to the processes of a run. Nothing here touches the machine."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from deploy.nats_server import nats_command
from deploy.placement import BrokerPlace, EnginePlace, Node, Placement, TrainingPlace
from deploy.probes import HeartbeatProbe, HttpProbe, NatsProbe, Probe
from router.vllm_router import LIVENESS_PATH, ROUTER_ENV, router_command
from schemas.config.run import RunConfig
from schemas.run_dir import RunDir


class Lifetime(Enum):
    DECIDES = auto()
    """The run has succeeded once all of these have exited 0."""
    FOLLOWS = auto()
    """Exits 0 by itself when the run is finished."""
    SERVES = auto()
    """Runs until it is stopped, so any exit is a fault."""


STOP_ORDER = (
    ("rollouts", "packer", "trainer", "engine_admin"),
    ("recorder", "monitor", "router"),
    ("engine", "nats"),
)
"""Roles that stop together. Each outlives its clients, and the recorder outlives the writers."""


@dataclass(frozen=True, kw_only=True)
class ProcessSpec:
    name: str
    role: str
    node: str
    command: list[str]
    lifetime: Lifetime
    probe: Probe
    after: Mapping[str, Probe] = field(default_factory=dict)
    """By name, what must be healthy before each start. These may be on other nodes."""
    env: Mapping[str, str] = field(default_factory=dict)
    default_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that the user's own override."""
    url: str | None = None
    under_torchrun: bool = False


def plan(config: RunConfig, run_dir: RunDir, placement: Placement, *, scratch: Path) -> list[ProcessSpec]:
    """Every process on every node. `scratch` is a private directory on the broker's node."""
    engines = [_engine(config, run_dir, placement, engine) for engine in placement.engines]
    specs = [*engines, *_router(config, placement, engines)]
    if training := placement.training:
        broker = [_broker(training.broker, scratch)] if training.broker else []
        after = {spec.name: spec.probe for spec in broker}
        specs += [*broker, _trainer(config, run_dir, placement, after), *_services(config, run_dir, training, after)]
    return specs


def _engine(config: RunConfig, run_dir: RunDir, placement: Placement, engine: EnginePlace) -> ProcessSpec:
    listener = engine.listener
    return ProcessSpec(
        name=engine.address.name,
        role="engine",
        node=listener.node.name,
        command=[
            *(sys.executable, *_module("producers.engine", run_dir)),
            *("--host", listener.host, "--port", str(listener.port), "--role", engine.role),
            "--gated" if placement.training else "--no-gated",
        ],
        lifetime=Lifetime.SERVES,
        probe=HttpProbe(f"{listener.url}/health"),
        env=_env(engine.gpus),
        default_env=_torch_threads(config, placement, listener.node),
        url=listener.url,
    )


def _router(config: RunConfig, placement: Placement, engines: list[ProcessSpec]) -> Iterator[ProcessSpec]:
    if placement.router is None or config.inference.router == "None":
        return
    listener = placement.router.listener
    yield ProcessSpec(
        name="router",
        role="router",
        node=listener.node.name,
        command=router_command(
            config.inference.router,
            placement.addresses.engines,
            host=listener.host,
            port=listener.port,
            metrics_port=placement.router.metrics_port,
            startup_timeout_s=config.supervisor.startup_timeout_s,
        ),
        lifetime=Lifetime.SERVES,
        probe=HttpProbe(listener.url + LIVENESS_PATH),
        after={engine.name: engine.probe for engine in engines},
        env=ROUTER_ENV,
        url=listener.url,
    )


def _broker(broker: BrokerPlace, scratch: Path) -> ProcessSpec:
    listener = broker.listener
    return ProcessSpec(
        name="nats",
        role="nats",
        node=listener.node.name,
        command=nats_command(broker.program, scratch, host=listener.host, port=listener.port),
        lifetime=Lifetime.SERVES,
        probe=NatsProbe(listener.host, listener.port),
        url=broker.url,
    )


def _trainer(config: RunConfig, run_dir: RunDir, placement: Placement, after: Mapping[str, Probe]) -> ProcessSpec:
    assert placement.training
    training, ranks = placement.training, config.trainer.ranks
    heartbeats, torchrun = ["trainer"], []
    if meet := training.rendezvous:
        heartbeats = [f"trainer-rank{rank}" for rank in range(ranks)]
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--max-restarts=0"]
        torchrun += [f"--master-addr={meet.host}", f"--master-port={meet.port}"]
    return ProcessSpec(
        name="trainer",
        role="trainer",
        node=training.trainer_node.name,
        command=[sys.executable, *torchrun, *_module("consumers.trainer", run_dir), "--name", "trainer"],
        lifetime=Lifetime.DECIDES,
        probe=HeartbeatProbe(tuple(heartbeats)),
        after=after,
        env=_env(training.trainer_gpus),
        default_env=_torch_threads(config, placement, training.trainer_node),
        under_torchrun=bool(torchrun),
    )


def _services(
    config: RunConfig, run_dir: RunDir, training: TrainingPlace, after: Mapping[str, Probe]
) -> Iterator[ProcessSpec]:
    services = [
        *((role, role, f"consumers.{role}") for role in ("recorder", "monitor", "engine_admin")),
        *((f"packer-{index}", "packer", "consumers.packer") for index in range(config.packer.processes)),
        *((f"rollouts-{index}", "rollouts", "producers.rollouts") for index in range(config.rollouts.processes)),
    ]
    for name, role, module in services:
        yield ProcessSpec(
            name=name,
            role=role,
            node=training.services_node.name,
            command=[sys.executable, *_module(module, run_dir), "--name", name],
            lifetime=Lifetime.DECIDES if role == "recorder" else Lifetime.FOLLOWS,
            probe=HeartbeatProbe((name,)),
            after=after,
            env=_env(),
            default_env={"OMP_NUM_THREADS": "1"},
        )


def _module(module: str, run_dir: RunDir) -> list[str]:
    return ["-m", module, str(run_dir.config), "--out", str(run_dir.path)]


def _env(gpus: tuple[str, ...] = ()) -> dict[str, str]:
    # Our packages have generic names, which files in the working directory must not hide.
    env = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else env


def _torch_threads(config: RunConfig, placement: Placement, node: Node) -> dict[str, str]:
    """An equal share of the node's cores. Threads that outnumber the cores spin against each other."""
    processes = sum(engine.listener.node == node for engine in placement.engines)
    if placement.training and placement.training.trainer_node == node:
        processes += config.trainer.ranks
    return {"OMP_NUM_THREADS": str(max(1, node.cores // processes))}
