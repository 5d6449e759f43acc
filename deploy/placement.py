"""Where each process of a run goes: its node, its port and its GPUs."""

from dataclasses import dataclass

from router.endpoints import engine_name, http_url
from schemas.live import Addresses, EngineAddress, EngineRole


@dataclass(frozen=True)
class Node:
    name: str
    cores: int
    gpus: tuple[str, ...] = ()
    """As `CUDA_VISIBLE_DEVICES` names them."""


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

    @property
    def address(self) -> EngineAddress:
        return EngineAddress(engine_name(self.rank, self.role), self.listener.url, self.role)


@dataclass(frozen=True)
class RouterPlace:
    listener: Listener
    metrics_port: int


@dataclass(frozen=True)
class BrokerPlace:
    listener: Listener
    program: str

    @property
    def url(self) -> str:
        return f"nats://{self.listener.host}:{self.listener.port}"


@dataclass(frozen=True)
class TrainingPlace:
    """Everything that a run has beyond its router and engines."""

    broker: BrokerPlace | None
    """None when `bus.url` names a server."""
    services_node: Node
    trainer_node: Node
    trainer_gpus: tuple[str, ...]
    rendezvous: Listener | None
    """Where torchrun's ranks meet. None for a single rank."""


@dataclass(frozen=True)
class Placement:
    engines: tuple[EnginePlace, ...]
    router: RouterPlace | None
    """None for one bare engine."""
    training: TrainingPlace | None
    """None when only inference is served."""

    @property
    def addresses(self) -> Addresses:
        broker = self.training.broker if self.training else None
        return Addresses(
            url=(self.router or self.engines[0]).listener.url,
            engines=[engine.address for engine in self.engines],
            own_bus_url=broker.url if broker else None,
        )
