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
    """The address to listen on, when the run is on one machine. Under SLURM, the first inference node's address is used instead."""
    port: Port = 8000
    """The port to listen on. 0 takes a free port."""


class ParallelConfig(Section):
    tensor: PerCluster = 1
    """The tensor-parallel size, which is the number of GPUs of each engine."""
    data: PerCluster = 1
    """For MoE models: vLLM's data-parallel size. This many consecutive engines form one data-parallel group, which may span nodes."""
    expert: bool = False
    """Turn on vLLM's expert parallelism: each GPU of a data-parallel group holds whole experts, instead of a slice of every expert."""


class ExternalConfig(Section):
    url: Url
    """Where workers send generation requests, as `http://host:port`: your router, or your only engine."""
    engines: tuple[Url, ...] = Field(min_length=1)
    """The direct URL of every engine behind `url`, through which rollbus pauses the engine and updates its weights. With prefill/decode disaggregation, list only the decode engines here."""
    prefill_engines: tuple[Url, ...] = ()
    """With prefill/decode disaggregation: the direct URL of every prefill engine."""
    credential_file: InputPath | None = None
    """A file with the secret that the engines' admin routes require. `rollbus inference` writes such a file, named `credential`, in its directory."""


class InferenceConfig(Section):
    engine: Literal["embedded", "vllm"] = "embedded"
    """The inference engine. `embedded` is rollbus's own small engine, which also runs on a CPU. `vllm` starts stock vLLM."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    """The one address at which all engines are reached. The router listens on it."""
    router: RouterConfig = Field(default_factory=VllmRouterConfig)
    """The router is the HTTP proxy that spreads requests over the engines. `inference.router = "None"`, in place of this section, starts no router, and a single engine listens on `inference.server.port`. See [Deployment](deployment.md#routers)."""
    backend_port: Port = 8100
    """The `i`-th engine of a node listens on `backend_port + i`, counting from 0. With 0, each engine takes a free port."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    """How many engines run, and on how many nodes. See [Deployment](deployment.md#shapes)."""
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    """For vLLM: how the model is spread over the engines' GPUs."""
    external: ExternalConfig | None = None
    """With this section, rollbus starts no engine and no router, and uses [servers that you started](deployment.md#engines-that-you-started)."""
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    """How vLLM is started, for `inference.engine = "vllm"`. See [Engines](engines.md)."""
    max_model_len: PositiveInt | None = None
    """The context length: the most tokens in a prompt and its reply together. Unset: the model's own limit."""
    max_num_seqs: PositiveInt = 256
    """The most sequences that one engine decodes at the same time."""
    return_routed_experts: bool | None = None
    """For MoE models: whether the engines return each token's routes. Unset: they do, so that `route_disagreement` is measured even without routing replay. The exception is llm-d with prefill/decode disaggregation, where this key follows `trainer.replay_routes`."""
    routed_experts_replay_max_blocks: PositiveInt | None = None
    """For vLLM: the initial size, in KV cache blocks, of the store in which vLLM keeps the routes of cached prefixes. Unset: as many blocks as the KV cache has."""
    weight_transfer: Literal["filesystem", "nccl", "sparse_disk"] = "filesystem"
    """How [new weights reach the engines](engines.md#weight-updates). With `filesystem`, each engine reads them from the run directory. `nccl` broadcasts them, and `sparse_disk` writes a file of only the changed values; both need vLLM."""
    pause_mode: PauseMode = "keep"
    """What a weight update does to requests in flight. `keep` suspends them, and continues them with the new weights. `wait` lets them finish first. `abort` ends them, and the worker sends a new request to continue the reply. Decode engines treat `keep` as `abort`."""
    admin_timeout_s: PositiveFloat = 900
    """Replace an engine that takes longer than this to pause, or to load new weights."""
    stall_timeout_s: PositiveFloat = 300
    """Replace a vLLM engine whose engine core has not responded for this long, except while it loads weights. Set it above vLLM's slowest forward pass, which may include compiling kernels."""
    drain_timeout_s: PositiveFloat = 100
    """When an engine that [joined the live run](elastic-engines.md) leaves, it gets this long to finish its requests. Other engines then continue the unfinished requests. The default fits a preemption notice of two minutes."""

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
