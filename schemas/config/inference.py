"""Config of the engines and the router in front of them."""

from collections import Counter
from itertools import combinations, groupby
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, StringConstraints, model_validator

from schemas.config.deployment import DeploymentConfig
from schemas.config.routers import LlmdConfig, RouterConfig, VllmRouterConfig
from schemas.config.section import InputPath, PerCluster, Port, Section
from schemas.config.vllm import VllmConfig

PauseMode = Literal["keep", "wait", "abort"]
Url = Annotated[str, StringConstraints(pattern=r"^https?://[^/\s]+$")]


class ServerConfig(Section):
    host: str = "127.0.0.1"
    """The address that the one public URL binds on a single machine. Under SLURM it is the first inference node's."""
    port: Port = 8000
    """The port of the one public URL. 0 takes a free one."""


class ParallelConfig(Section):
    tensor: PerCluster = 1
    """GPUs of each engine."""
    data: PerCluster = 1
    """Engines of neighbouring ranks that form one vLLM data-parallel group, on one node or several. For MoE models."""
    expert: bool = False
    """Spread whole experts over the GPUs of a group, instead of slicing each."""


class ExternalConfig(Section):
    url: Url
    """A router that you started, or a bare engine, as `http://host:port`. With this section rollbus starts neither."""
    engines: tuple[Url, ...] = Field(min_length=1)
    """The own URL of every engine behind it, for admin calls. Under prefill/decode, the decode engines."""
    prefill_engines: tuple[Url, ...] = ()
    """The prefill engines."""
    credential_file: InputPath | None = None
    """What their admin routes demand, such as the `credential` in the directory of `rollbus inference`."""


class InferenceConfig(Section):
    engine: Literal["embedded", "vllm"] = "embedded"
    """What serves the model."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    router: RouterConfig = Field(default_factory=VllmRouterConfig)
    """The router's section, or `"None"` for one bare engine on `server.port`."""
    backend_port: Port = 8100
    """Engines listen on this port plus their rank on their node. 0 takes free ones."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    external: ExternalConfig | None = None
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    max_model_len: PositiveInt | None = None
    """The longest prompt and completion together. Unset, the model's own limit."""
    max_num_seqs: PositiveInt = 256
    """Sequences that one engine decodes at once."""
    return_routed_experts: bool | None = None
    """Whether rollouts carry their routes. Unset, they do, so that `route_disagreement` is known without replay too; under llm-d's prefill/decode, only with `trainer.replay_routes`."""
    routed_experts_replay_max_blocks: PositiveInt | None = None
    """For vLLM: the KV blocks whose routes it has room to keep for cached prefixes, at first. Unset, as many as its KV cache holds."""
    weight_transfer: Literal["filesystem", "nccl", "sparse_disk"] = "filesystem"
    """How new weights reach the engines. The last two are vLLM's own backends."""
    pause_mode: PauseMode = "keep"
    """What a weight update does to requests in flight: freeze them, let them finish, or abort them for the worker to continue. Decode engines abort where others freeze."""
    admin_timeout_s: PositiveFloat = 900
    """How long an engine may take over a pause or a reload. After that it is replaced."""
    stall_timeout_s: PositiveFloat = 300
    """Replace a vLLM engine whose core has answered nothing for this long, outside a reload. It must exceed the longest step, which may compile kernels."""
    drain_timeout_s: PositiveFloat = 100
    """How long a [joined engine](elastic-engines.md) that leaves may take to answer the requests that it has. Other engines then continue them. The default fits a notice of two minutes."""

    @property
    def first_engine_port(self) -> int:
        return self.server.port if self.router == "None" else self.backend_port

    @property
    def disaggregated(self) -> bool:
        return bool(self.external.prefill_engines) if self.external else self.deployment.type == "disaggregated"

    @property
    def router_counts_sessions(self) -> bool:
        """Whether the router measures load by open sessions, and so has to be told when each ends."""
        return getattr(self.router, "policy", None) == "sticky_least_loaded"

    def check_ports(self, *, engines: int) -> None:
        """Raise `ValueError` if the ports of a node with this many engines overlap."""
        ranges = {"server.port": (self.server.port, 1)}
        if self.router != "None":
            ranges["backend_port"] = self.backend_port, engines
        if isinstance(self.router, LlmdConfig) and self.disaggregated:
            ranges["router.sidecar_port"] = self.router.sidecar_port, self.deployment.decode_engines
        taken = {key: range(first, first + count) for key, (first, count) in ranges.items() if first}
        for key, ports in taken.items():
            if ports[-1] > 65535:
                raise ValueError(f"{len(ports)} ports from {key} = {ports[0]} run past port 65535")
        for (key, ports), (other, others) in combinations(taken.items(), 2):
            if shared := set(ports) & set(others):
                raise ValueError(f"{key} and {other} ({others[0]} to {others[-1]}) overlap at port {min(shared)}")

    @model_validator(mode="after")
    def _the_router_suits_the_shape(self) -> Self:
        deployment, slots = self.deployment, self.deployment.slots
        if self.router == "None" and deployment.type != "single_node":
            raise ValueError(f'deployment.type = "{deployment.type}" needs a router, and router is "None"')
        if self.router == "None" and len(slots) > 1:
            raise ValueError(f'router = "None" serves one engine, and deployment.engines_per_node is {len(slots)}')
        if isinstance(self.router, LlmdConfig) and deployment.node_count == 1 and not self.external:
            raise ValueError("llm-d needs SLURM and several inference nodes; on one node use vllm-router")
        self.check_ports(engines=max(Counter(slot.node for slot in slots).values()))
        return self

    @model_validator(mode="after")
    def _the_engine_can_do_what_is_asked(self) -> Self:
        only_vllm = {"parallel", "vllm", "routed_experts_replay_max_blocks", "weight_transfer"}
        if self.engine != "vllm" and (asked := self.model_dump(include=only_vllm, exclude_defaults=True)):
            raise ValueError(f'{min(asked)} needs engine = "vllm"')
        if self.external and self.weight_transfer != "filesystem":
            raise ValueError('engines that you started take weight_transfer = "filesystem" alone')
        roles = [slot.role for slot in self.deployment.slots]
        if self.external:
            roles = ["prefill" for _ in self.external.prefill_engines]
            roles += ["decode" if self.disaggregated else "both" for _ in self.external.engines]
        for role, slots in groupby(roles):
            if (count := len(list(slots))) % self.parallel.data:
                kind = "engines" if role == "both" else f"{role} engines of a replica"
                raise ValueError(f"parallel.data = {self.parallel.data} does not divide the {count} {kind}")
        return self
