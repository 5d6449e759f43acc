"""Placing a whole run on the machine that we are on."""

import math
import os
import subprocess
from itertools import cycle, islice
from pathlib import Path

from deploy.nats_server import find_nats_server
from deploy.placement import BrokerPlace, EnginePlace, Listener, Node, Placement, RouterPlace, TrainingPlace
from router.ports import PortClaims
from schemas.config.inference import InferenceConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError

_LOOPBACK = "127.0.0.1"


def this_node() -> Node:
    return Node(os.uname().nodename, _count_cores(), _find_gpus())


def place_on(node: Node, config: RunConfig, ports: PortClaims, *, training: bool) -> Placement:
    """Claims every port. Only the public URL can be reached from other machines, and only if `server.host` says so."""
    inference, server = config.inference, config.inference.server
    roles = inference.deployment.engine_roles
    engine_gpus, trainer_gpus = share_gpus(node.gpus, engines=len(roles), ranks=config.trainer.ranks if training else 0)
    public = Listener(node, server.host, ports.claim(server.host, server.port, key="inference.server.port"))
    if inference.router == "None":
        listeners, router = [public], None
    else:
        listeners = [_behind_router(node, inference, rank, ports) for rank in range(len(roles))]
        router = RouterPlace(public, _private(node, ports, "the router's metrics").port)
    return Placement(
        tuple(EnginePlace(rank, role, listeners[rank], engine_gpus[rank]) for rank, role in enumerate(roles)),
        router,
        _place_training(node, config, ports, trainer_gpus) if training else None,
    )


def share_gpus(gpus: tuple[str, ...], *, engines: int, ranks: int) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """Each engine's GPUs, and the trainer's. Where there are too few, engines share; ranks cannot, under NCCL."""
    if not gpus:
        return [()] * engines, ()
    if ranks > len(gpus):
        raise ConfigError(f"trainer.ranks = {ranks} needs {ranks} GPUs, and this machine shows {len(gpus)}")
    spare = len(gpus) - ranks
    return [(gpu,) for gpu in islice(cycle(gpus[:spare] or gpus), engines)], gpus[spare:]


def _place_training(node: Node, config: RunConfig, ports: PortClaims, gpus: tuple[str, ...]) -> TrainingPlace:
    return TrainingPlace(
        broker=None if config.bus.url else BrokerPlace(_private(node, ports, "nats-server"), find_nats_server()),
        services_node=node,
        trainer_node=node,
        trainer_gpus=gpus,
        rendezvous=_private(node, ports, "torchrun") if config.trainer.ranks > 1 else None,
    )


def _behind_router(node: Node, inference: InferenceConfig, rank: int, ports: PortClaims) -> Listener:
    port = inference.backend_port + rank if inference.backend_port else 0
    return Listener(node, _LOOPBACK, ports.claim(_LOOPBACK, port, key="inference.backend_port"))


def _private(node: Node, ports: PortClaims, user: str) -> Listener:
    return Listener(node, _LOOPBACK, ports.claim(_LOOPBACK, 0, key=user))


def _count_cores() -> int:
    """The cores that we may run on, or a container's quota if that is less."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return cores
    return min(cores, math.ceil(quota / period))


def _find_gpus() -> tuple[str, ...]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return tuple(gpu for gpu in visible.replace(" ", "").split(",") if gpu not in ("", "-1"))
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return tuple(subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.split())
    except (OSError, subprocess.SubprocessError):
        return ()
