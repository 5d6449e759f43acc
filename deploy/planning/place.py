"""Placing a run on its nodes. A local run is the case of one node."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice

from deploy.planning.topology import (
    LOOPBACK,
    EnginePlace,
    Listener,
    Node,
    Placement,
    RouterPlace,
    TeacherPlace,
    TrainerPlace,
    TrainingPlace,
)
from router.endpoints import external_addresses
from schemas.config.bus import BusConfig
from schemas.config.inference import InferenceConfig
from schemas.config.routers import LlmdConfig
from schemas.config.run import RunConfig
from schemas.config.teacher import TeacherConfig
from schemas.config.trainer import TrainerConfig
from schemas.errors import ConfigError
from schemas.runtime.live import Addresses
from schemas.runtime.mode import RunMode

Claim = Callable[[Listener, str], int]
"""Gives the listener's port, or a free one for 0. The text is what the user would change, for errors."""


def starts_engines(inference: InferenceConfig, mode: RunMode) -> bool:
    return mode.needs_engines and not inference.external


def starts_teachers(config: RunConfig, mode: RunMode) -> bool:
    return mode.generates and config.teacher_replicas > 0


def place(
    config: RunConfig,
    mode: RunMode,
    claim: Claim,
    *,
    inference_nodes: Sequence[Node],
    trainer_nodes: Sequence[Node],
    public_host: str,
    teacher_nodes: Sequence[Node] = (),
) -> Placement:
    """Give each process a node, ports and GPUs.

    The lists may share a node. Without `teacher_nodes`, a teacher goes on the trainer's first node.
    Equal arguments make the same calls to `claim`, in the same order.
    """
    inference = config.inference
    training = None
    if mode.trains:
        workers = _place_workers(config.rollouts.processes, trainer_nodes, [*inference_nodes, *teacher_nodes])
        training = _place_training(config.trainer, config.bus, trainer_nodes, workers, claim)
    engines: tuple[EnginePlace, ...] = ()
    router = None
    taken = Counter({trainer.node: len(trainer.gpus) for trainer in training.trainers} if training else {})
    teachers: tuple[TeacherPlace, ...] = ()
    if config.teacher and starts_teachers(config, mode):
        teachers = _place_teachers(config.teacher, teacher_nodes or trainer_nodes[:1], taken, claim)
    for teacher in teachers:
        taken[teacher.listener.node] += len(teacher.gpus)
    if starts_engines(inference, mode):
        public = _listen(claim, inference_nodes[0], "inference.server.port", inference.server.port, public_host)
        engines = _place_engines(inference, inference_nodes, public, taken, claim)
        _check_nccl_ranks(inference, engines, training)
        router = _place_router(inference, public, claim)
        addresses = Addresses(url=public.url, engines=[engine.address for engine in engines])
    elif mode.needs_engines and inference.external:
        addresses = external_addresses(inference.external)
    else:
        addresses = Addresses(url="", engines=[])
    own_bus_url = training.bus_url if training else None
    teacher_urls = [teacher.listener.url for teacher in teachers]
    if mode.generates and config.teacher and config.teacher.url:
        teacher_urls = [config.teacher.url]
    addresses = Addresses(url=addresses.url, engines=addresses.engines, teachers=teacher_urls, own_bus_url=own_bus_url)
    evaluator = trainer_nodes[0] if mode.only_evaluates else None
    return Placement(mode, engines, router, training, addresses, evaluator, teachers)


def _place_workers(count: int, trainer_nodes: Sequence[Node], engine_nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Deal the workers out over the nodes without a trainer rank, as one rank that lacks a core holds up all others.

    If every node has ranks, all take workers. The last node comes first, since the first has the router or the services.
    """
    nodes = [node for node in engine_nodes if node not in trainer_nodes] or trainer_nodes
    return tuple(islice(cycle(reversed(nodes)), count))


def _place_training(
    trainer: TrainerConfig, bus: BusConfig, nodes: Sequence[Node], workers: tuple[Node, ...], claim: Claim
) -> TrainingPlace:
    ranks = trainer.ranks // len(nodes)
    for node in nodes:
        if 0 < len(node.gpus) < ranks:  # NCCL lets no two ranks share one.
            raise ConfigError(f"trainer.ranks needs {ranks} GPUs on {node.name}, which shows {len(node.gpus)}")
    return TrainingPlace(
        trainers=tuple(TrainerPlace(node, ranks, node.gpus[-ranks:]) for node in nodes),
        workers=workers,
        broker=None if bus.url else _listen(claim, nodes[0], "nats-server"),
        rendezvous=_listen(claim, nodes[0], "torchrun") if trainer.ranks > 1 else None,
    )


def _place_teachers(
    teacher: TeacherConfig, nodes: Sequence[Node], taken: Counter[Node], claim: Claim
) -> tuple[TeacherPlace, ...]:
    """Place the replicas on the last GPUs that the trainer leaves. On a node with too few they share, as engines do."""
    places, count = [], teacher.tensor_parallel
    for rank in range(teacher.replicas):
        local_rank, index = divmod(rank, len(nodes))
        node = nodes[index]
        if 0 < len(node.gpus) < count:
            raise ConfigError(
                f"teacher.tensor_parallel needs {count} GPUs on {node.name}, which shows {len(node.gpus)}"
            )
        free = max(len(node.gpus) - taken[node], count)
        end = free - local_rank % (free // count) * count
        listener = _listen(claim, node, "teacher.port", _nth_port(teacher.port, rank))
        places.append(TeacherPlace(rank, listener, node.gpus[end - count : end]))
    return tuple(places)


def _place_engines(
    inference: InferenceConfig, nodes: Sequence[Node], public: Listener, taken: dict[Node, int], claim: Claim
) -> tuple[EnginePlace, ...]:
    """Place the engines. `taken` has the number of GPUs that the trainer and the teacher use on each node."""
    engines: list[EnginePlace] = []
    on_node: Counter[Node] = Counter()
    for rank, slot in enumerate(inference.deployment.slots):
        node = nodes[slot.node % len(nodes)]
        local_rank, on_node[node] = on_node[node], on_node[node] + 1
        listener = public
        if inference.router != "None":
            port = _nth_port(inference.backend_port, local_rank)
            listener = _listen(claim, node, "inference.backend_port", port)
        gpus = _engine_gpus(node, local_rank, inference.parallel.tensor, taken.get(node, 0))
        engine = EnginePlace(rank, slot.role, listener, gpus)
        if inference.parallel.data > 1:
            group = (
                engines[-1].group if rank % inference.parallel.data else _listen(claim, node, "a data-parallel group")
            )
            engine = replace(engine, group=group)
        if inference.engine == "vllm" and slot.role != "both":
            engine = replace(engine, side_channel_port=_listen(claim, node, "NIXL").port)
        if isinstance(inference.router, LlmdConfig) and slot.role == "decode":
            port = _nth_port(inference.router.sidecar_port, local_rank)
            engine = replace(engine, sidecar=_listen(claim, node, "inference.router.sidecar_port", port))
        engines.append(engine)
    return tuple(engines)


def _engine_gpus(node: Node, local_rank: int, count: int, taken: int) -> tuple[str, ...]:
    """Choose an engine's GPUs. On a node with too few, engines share with each other first, then with the trainer."""
    if not node.gpus:
        return ()
    if count > len(node.gpus):
        raise ConfigError(f"inference.parallel.tensor needs {count} GPUs on {node.name}, which shows {len(node.gpus)}")
    first = local_rank % max((len(node.gpus) - taken) // count, 1) * count
    return node.gpus[first : first + count]


def _check_nccl_ranks(
    inference: InferenceConfig, engines: Sequence[EnginePlace], training: TrainingPlace | None
) -> None:
    """Raise `ConfigError` if two ranks of one NCCL communicator would share a GPU, which NCCL refuses."""
    gpus = [[(engine.listener.node.name, gpu) for gpu in engine.gpus] for engine in engines]
    data = inference.parallel.data
    for first in range(0, len(engines), data):
        if shared := _used_twice(gpus[first : first + data]):
            raise ConfigError(
                f"inference.parallel.data = {data} needs GPUs of its own for each engine of a group, and two would "
                f"share {shared}; start fewer engines or trainer ranks, or set it to 1"
            )
    if training and inference.weight_transfer == "nccl":
        sender = training.trainers[0]
        if shared := _used_twice([*gpus, [(sender.node.name, gpu) for gpu in sender.gpus[:1]]]):
            raise ConfigError(
                'inference.weight_transfer = "nccl" needs GPUs of its own for each engine and for the first trainer '
                f'rank, and two would share {shared}; start fewer engines or trainer ranks, or use "filesystem"'
            )


def _used_twice(gpus: Sequence[Sequence[tuple[str, str]]]) -> str | None:
    """Name a GPU that is in two of the lists, each of which has pairs of a node's name and a GPU."""
    uses = Counter(chain.from_iterable(gpus))
    return next((f"GPU {gpu} of {node}" for (node, gpu), count in uses.items() if count > 1), None)


def _place_router(inference: InferenceConfig, public: Listener, claim: Claim) -> RouterPlace | None:
    if inference.router == "None":
        return None
    count = 3 if isinstance(inference.router, LlmdConfig) else 1
    metrics, *picker = (_listen(claim, public.node, "the router's own ports", host=LOOPBACK).port for _ in range(count))
    return RouterPlace(public, metrics, tuple(picker))


def _nth_port(first: int, index: int) -> int:
    """Count on from the port `first`, unless it is 0, which asks for a free port."""
    return first + index if first else 0


def _listen(claim: Claim, node: Node, key: str, port: int = 0, host: str | None = None) -> Listener:
    wanted = Listener(node, host or node.address, port)
    return replace(wanted, port=claim(wanted, key))
