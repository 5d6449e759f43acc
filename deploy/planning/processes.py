"""From a config and a placement to the processes of a run. Nothing here touches the machine."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from deploy.planning.gpu_memory import memory_fraction
from deploy.planning.memory_advice import memory_advice
from deploy.planning.nats_server import nats_command
from deploy.planning.offline import cached_datasets_env
from deploy.planning.probes import HeartbeatProbe, HttpProbe, NatsProbe, Probe
from deploy.planning.process_spec import Lifetime, ProcessSpec
from deploy.planning.router_processes import plan_router
from deploy.planning.threads import torch_threads
from deploy.planning.topology import EnginePlace, Listener, Node, Placement, TeacherPlace, TrainingPlace
from schemas.config.run import RunConfig
from schemas.runtime.run_dir import RunDir


def plan(config: RunConfig, run_dir: RunDir, placement: Placement, *, scratch: Path) -> list[ProcessSpec]:
    """List every process on every node. `scratch` is a private directory on the broker's node."""
    engines = [_engine(config, run_dir, placement, engine) for engine in placement.engines]
    engine_probes = {spec.name: spec.probe for spec in engines}
    timeout_s = config.supervisor.startup_timeout_s
    specs = [*engines, *plan_router(config.inference, run_dir, placement, engine_probes, timeout_s)]
    specs += [_teacher(config, run_dir, placement, teacher) for teacher in placement.teachers]
    if training := placement.training:
        broker = [_broker(training.broker, training.bus_url, scratch)] if training.broker else []
        after = {spec.name: spec.probe for spec in broker}
        specs += [*broker, *_trainers(config, run_dir, placement, training, after)]
        specs += _services(config, run_dir, training, after, generates=placement.mode.generates)
    if placement.evaluator:
        specs.append(_evaluator(config, run_dir, placement.evaluator, after={spec.name: spec.probe for spec in specs}))
    return [replace(spec, memory_advice=memory_advice(config, spec.role)) for spec in specs]


def _engine(config: RunConfig, run_dir: RunDir, placement: Placement, engine: EnginePlace) -> ProcessSpec:
    inference = config.inference
    listener, data = engine.listener, inference.parallel.data
    # llm-d's sidecar reaches its engine at localhost, and the admin at the node's address.
    host = "0.0.0.0" if engine.sidecar else listener.host
    options = ["--host", host, "--port", str(listener.port), "--role", engine.role]
    options.append("--gated" if placement.training or placement.joins else "--no-gated")
    if placement.joins:
        options += ["--joins", str(placement.joins)]
    if inference.engine == "vllm":
        options += ["--rank", str(engine.rank), "--address", listener.node.address]
        if fraction := memory_fraction(placement, engine, receives_broadcast=inference.weight_transfer == "nccl"):
            options += ["--gpu-memory", str(fraction)]
    if engine.group:
        options += ["--group-address", engine.group.host, "--group-port", str(engine.group.port)]
    if engine.side_channel_port:
        options += ["--side-channel-port", str(engine.side_channel_port)]
    module = "producers.vllm" if inference.engine == "vllm" else "producers.engine"
    return ProcessSpec(
        name=engine.address.name,
        role="engine",
        node=listener.node.name,
        command=[sys.executable, *_module(module, run_dir), *options],
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=HttpProbe(f"{listener.url}/health"),
        env=_env(engine.gpus),
        default_env=torch_threads(config, placement, listener.node, "engines") | _gloo_interface(listener.node),
        url=listener.url,
        restart_group=f"engines-{engine.rank // data}" if engine.group else None,
        drains=placement.joins is not None,
    )


def _teacher(config: RunConfig, run_dir: RunDir, placement: Placement, teacher: TeacherPlace) -> ProcessSpec:
    assert config.teacher is not None
    listener = teacher.listener
    options = ["--teacher", "--rank", str(teacher.rank), "--host", listener.host, "--port", str(listener.port)]
    module = "producers.engine"
    if config.teacher_engine == "vllm":
        module = "producers.vllm"
        options += ["--address", listener.node.address]
        if fraction := memory_fraction(placement, teacher, receives_broadcast=False):
            options += ["--gpu-memory", str(fraction)]
    return ProcessSpec(
        name=f"teacher-{teacher.rank}",
        role="teacher",
        node=listener.node.name,
        command=[sys.executable, *_module(module, run_dir), *options],
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=HttpProbe(f"{listener.url}/health"),
        env=_env(teacher.gpus),
        default_env=torch_threads(config, placement, listener.node, "engines") | _gloo_interface(listener.node),
        url=listener.url,
    )


def _broker(listener: Listener, url: str | None, scratch: Path) -> ProcessSpec:
    return ProcessSpec(
        name="nats",
        role="nats",
        node=listener.node.name,
        command=nats_command(scratch, host=listener.host, port=listener.port),
        lifetime=Lifetime.UNTIL_STOPPED,
        probe=NatsProbe(listener.host, listener.port),
        url=url,
        written_in_go=True,
    )


def _trainers(
    config: RunConfig,
    run_dir: RunDir,
    placement: Placement,
    training: TrainingPlace,
    after: Mapping[str, Probe],
) -> Iterator[ProcessSpec]:
    nodes = len(training.trainers)
    for index, trainer in enumerate(training.trainers):
        ranks = trainer.ranks
        heartbeats, torchrun = ["trainer"], []
        if meet := training.rendezvous:
            heartbeats = [f"trainer-rank{index * ranks + rank}" for rank in range(ranks)]
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--max-restarts=0"]
            torchrun += [f"--nnodes={nodes}", f"--node-rank={index}"]
            torchrun += [f"--master-addr={meet.host}", f"--master-port={meet.port}"]
        yield ProcessSpec(
            name=f"trainer-node{index}" if index else "trainer",
            role="trainer",
            node=trainer.node.name,
            command=[sys.executable, *torchrun, *_module("consumers.trainer", run_dir), "--name", "trainer"],
            lifetime=Lifetime.ENDS_WITH_RUN if index else Lifetime.REQUIRED,
            probe=HeartbeatProbe(tuple(heartbeats)),
            after=after,
            env=_env(trainer.gpus),
            default_env=torch_threads(config, placement, trainer.node, "trainer")
            | (_gloo_interface(trainer.node) if nodes > 1 else {"GLOO_SOCKET_IFNAME": "lo"}),
            under_torchrun=bool(torchrun),
            restart_group="trainer" if nodes > 1 else None,
        )


def _services(
    config: RunConfig, run_dir: RunDir, training: TrainingPlace, after: Mapping[str, Probe], *, generates: bool
) -> Iterator[ProcessSpec]:
    beside = training.trainers[0]
    workers = {f"rollouts-{index}": node for index, node in enumerate(training.workers)}
    services = [(role, role, f"consumers.{role}") for role in ("recorder", "monitor")]
    services += [(f"packer-{index}", "packer", "consumers.packer") for index in range(config.packer.processes)]
    if generates:
        services.append(("engine_admin", "engine_admin", "consumers.engine_admin"))
        services += [(name, "rollouts", "producers.rollouts") for name in workers]
        if config.evaluates:
            services.append(("evaluator", "rollouts", "producers.rollouts.evaluator"))
    for name, role, module in services:
        yield ProcessSpec(
            name=name,
            role=role,
            node=workers.get(name, beside.node).name,
            command=[sys.executable, *_module(module, run_dir), "--name", name],
            lifetime=Lifetime.REQUIRED if role == "recorder" else Lifetime.ENDS_WITH_RUN,
            probe=HeartbeatProbe((name,)),
            after=after,
            # The admin broadcasts weights from a GPU that no engine has.
            env=_env(beside.gpus[:1] if role == "engine_admin" and config.inference.weight_transfer == "nccl" else ()),
            default_env={"OMP_NUM_THREADS": "1", **cached_datasets_env(config)},
        )


def _evaluator(config: RunConfig, run_dir: RunDir, node: Node, after: Mapping[str, Probe]) -> ProcessSpec:
    """The evaluator of `rollbus eval`, with which that ends."""
    return ProcessSpec(
        name="evaluator",
        role="rollouts",
        node=node.name,
        command=[sys.executable, *_module("producers.evaluation", run_dir), "--name", "evaluator"],
        lifetime=Lifetime.REQUIRED,
        probe=HeartbeatProbe(("evaluator",)),
        after=after,
        env=_env(),
        default_env={"OMP_NUM_THREADS": "1", **cached_datasets_env(config)},
    )


def _module(module: str, run_dir: RunDir) -> list[str]:
    return ["-m", module, str(run_dir.config), "--out", str(run_dir.path)]


def _env(gpus: tuple[str, ...] = ()) -> dict[str, str]:
    # Our packages have generic names, which files in the working directory must not hide.
    env = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else env


def _gloo_interface(node: Node) -> dict[str, str]:
    """Left alone, gloo binds whatever the host's name resolves to, which on Debian and Ubuntu is often 127.0.1.1."""
    return {"GLOO_SOCKET_IFNAME": node.interface} if node.interface else {}
