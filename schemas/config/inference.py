"""Config of the engines and the router in front of them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, PositiveFloat, PositiveInt, Tag, model_validator

from schemas.config.section import Port, Section
from schemas.live import EngineRole


class ServerConfig(Section):
    host: str = "127.0.0.1"
    """The address that the one public URL binds on a single machine."""
    port: Port = 8000
    """The port of the one public URL. 0 takes a free one."""


class VllmRouterConfig(Section):
    type: Literal["vllm-router"] = "vllm-router"
    """Which router stands in front of the engines."""
    policy: Literal[
        "sticky_least_loaded", "consistent_hash", "cache_aware", "power_of_two", "round_robin", "random"
    ] = "sticky_least_loaded"
    """How it picks an engine. The default deals groups out evenly and keeps each on one engine, and so on one prefix cache."""


def _router_kind(value: Any) -> str:
    return "no router" if isinstance(value, str) else "a router"


class DeploymentConfig(Section):
    type: Literal["single_node", "disaggregated"] = "single_node"
    """The shape of the deployment. `disaggregated` runs prompts and completions on separate engines."""
    engines_per_node: PositiveInt = 1
    """For `single_node`: how many engines."""
    prefill_engines: PositiveInt = 1
    """For `disaggregated`: engines that run prompts."""
    decode_engines: PositiveInt = 1
    """For `disaggregated`: engines that sample completions."""

    @model_validator(mode="after")
    def _roles_need_disaggregation(self) -> Self:
        if self.type != "disaggregated" and (self.prefill_engines, self.decode_engines) != (1, 1):
            raise ValueError('prefill_engines and decode_engines need type = "disaggregated"')
        return self

    @property
    def engine_roles(self) -> list[EngineRole]:
        """The role of each engine, by rank."""
        if self.type == "disaggregated":
            prefill: list[EngineRole] = ["prefill"] * self.prefill_engines
            return prefill + ["decode"] * self.decode_engines
        return ["both"] * self.engines_per_node


class InferenceConfig(Section):
    engine: Literal["embedded"] = "embedded"
    """What serves the model."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    router: Annotated[
        Annotated[VllmRouterConfig, Tag("a router")] | Annotated[Literal["None"], Tag("no router")],
        Discriminator(_router_kind),
    ] = Field(default_factory=VllmRouterConfig)
    """The router's section, or `"None"` for one bare engine on `server.port`."""
    backend_port: Port = 8100
    """Engines listen on this port plus their rank on their node. 0 takes free ones."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    max_model_len: PositiveInt | None = None
    """The longest prompt and completion together. Unset, the model's own limit."""
    max_num_seqs: PositiveInt = 256
    """Sequences that one engine decodes at once."""
    pause_mode: Literal["keep", "wait", "abort"] = "keep"
    """What a weight update does to requests in flight: freeze them, let them finish, or abort them for the worker to continue."""
    admin_timeout_s: PositiveFloat = 900
    """How long an engine may take over a pause or a reload."""

    @property
    def first_engine_port(self) -> int:
        return self.server.port if self.router == "None" else self.backend_port

    @model_validator(mode="after")
    def _engines_fit_behind_one_url(self) -> Self:
        engines = len(self.deployment.engine_roles)
        if self.router == "None":
            if engines > 1:
                raise ValueError(f'router = "None" serves one engine, and this deployment has {engines}')
        elif self.backend_port:
            last = self.backend_port + engines - 1
            if last > 65535:
                raise ValueError(f"{engines} engines from backend_port = {self.backend_port} run past port 65535")
            if self.backend_port <= self.server.port <= last:
                raise ValueError(
                    f"server.port = {self.server.port} is also an engine's port "
                    f"(backend_port gives them {self.backend_port} to {last})"
                )
        return self
