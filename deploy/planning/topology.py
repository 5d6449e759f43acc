"""Where each process of a run goes: its node, its ports and its GPUs."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from router.endpoints import engine_name, http_url
from schemas.config.deployment import EngineRole
from schemas.runtime.live import Addresses, EngineAddress
from schemas.runtime.mode import RunMode

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    gpus: tuple[str, ...] = ()
    """Its GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
    address: str = LOOPBACK
    """The address that its services bind."""
    interface: str | None = "lo"
    """The network interface that has `address`, if that is known."""


@dataclass(frozen=True)
class Listener:
    node: Node
    host: str
    port: int

    @property
    def url(self) -> str:
        return http_url(self.host, self.port)


@dataclass(frozen=True)
class EnginePlace:
    rank: int
    role: EngineRole
    listener: Listener
    gpus: tuple[str, ...]
    group: Listener | None = None
    """Where the ranks of its data-parallel group meet."""
    side_channel_port: int | None = None
    """The port of NIXL's side channel, under prefill/decode."""
    sidecar: Listener | None = None
    """llm-d's sidecar, in front of a decode engine."""
    joins_as: str | None = None
    """Its name in the live run that it joins."""

    @property
    def address(self) -> EngineAddress:
        return EngineAddress(self.joins_as or engine_name(self.rank, self.role), self.listener.url, self.role)


@dataclass(frozen=True)
class TeacherPlace:
    """One replica of the teacher."""

    rank: int
    listener: Listener
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class RouterPlace:
    listener: Listener
    metrics_port: int
    picker_ports: tuple[int, ...] = ()
    """The service port and the health port of llm-d's endpoint picker."""


@dataclass(frozen=True)
class TrainerPlace:
    node: Node
    ranks: int
    """How many of the trainer's ranks run on this node."""
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class TrainingPlace:
    """Everything that a run has beyond its router and engines."""

    trainers: tuple[TrainerPlace, ...]
    """The trainer's nodes. The services other than workers run on the first."""
    workers: tuple[Node, ...]
    """The node of each worker."""
    broker: Listener | None
    """The run's own NATS server. None when `bus.url` names a server."""
    rendezvous: Listener | None
    """Where torchrun's ranks meet. None for a single rank."""

    @property
    def bus_url(self) -> str | None:
        return f"nats://{self.broker.host}:{self.broker.port}" if self.broker else None


@dataclass(frozen=True)
class Placement:
    mode: RunMode
    engines: tuple[EnginePlace, ...]
    router: RouterPlace | None
    training: TrainingPlace | None
    addresses: Addresses
    evaluator: Node | None = None
    """Where the evaluator of `rollbus eval` runs."""
    teachers: tuple[TeacherPlace, ...] = ()
    joins: Path | None = None
    """The directory of the live run that these engines join."""

    @cached_property
    def engine_counts(self) -> Counter[Node]:
        """How many engines and replicas of the teacher each node has."""
        listeners = [each.listener for each in self.engines] + [each.listener for each in self.teachers]
        return Counter(listener.node for listener in listeners)
