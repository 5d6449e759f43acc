"""Config of the one router in front of the engines."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, NonNegativeInt, PositiveFloat, Tag

from schemas.config.section import Port, Program, Section, refuse_moved

Scorer = Literal[
    "active-request-scorer",
    "kv-cache-utilization-scorer",
    "latency-scorer",
    "load-aware-scorer",
    "lora-affinity-scorer",
    "precise-prefix-cache-scorer",
    "prefix-cache-scorer",
    "queue-scorer",
    "running-requests-size-scorer",
    "session-affinity-scorer",
    "token-load-scorer",
]


class VllmRouterConfig(Section):
    type: Literal["vllm-router"] = "vllm-router"
    """Selects vllm-router, which is the default router."""
    policy: Literal[
        "sticky_least_loaded", "consistent_hash", "cache_aware", "power_of_two", "round_robin", "random"
    ] = "sticky_least_loaded"
    """How the router picks an engine for a request. `sticky_least_loaded` and `consistent_hash` keep all of a group's requests on one engine, so that they share its prefix cache. `sticky_least_loaded` also sends each new group to the least loaded engine."""


class LlmdConfig(Section):
    type: Literal["llm-d"]
    """Selects Envoy with llm-d's endpoint picker. It needs SLURM and several inference nodes."""
    scorers: dict[Scorer, PositiveFloat] = Field(default={"prefix-cache-scorer": 3, "active-request-scorer": 2})
    """The scorers by which the endpoint picker ranks engines, each with its weight."""
    prefill_scorers: dict[Scorer, PositiveFloat] = Field(default={"queue-scorer": 2, "kv-cache-utilization-scorer": 2})
    """Scorers for picking a prefill engine. They are merged over `scorers`."""
    decode_scorers: dict[Scorer, PositiveFloat] = Field(default_factory=dict)
    """Scorers for picking a decode engine. They are merged over `scorers`."""
    non_cached_tokens: NonNegativeInt = 16
    """A prompt with fewer uncached tokens than this skips the prefill engines, and goes straight to a decode engine."""
    sidecar_port: Port = 8300
    """The sidecar of a node's `i`-th decode engine listens on `sidecar_port + i`. With 0, each sidecar takes a free port."""
    envoy: Program = "envoy"
    """The Envoy program, as a path or a name on `PATH`."""
    epp: Program = "epp"
    """The endpoint picker's program, from llm-d-router 0.9 or later."""
    sidecar: Program = "pd-sidecar"
    """The program of the prefill/decode sidecar, from the same release as `epp`."""


def _spelt_out(router: Any) -> Any:
    if router in ("vllm-router", "llm-d"):
        return {"type": router}
    return refuse_moved(router, "inference.router", {"port": "inference.server.port", "host": "inference.server.host"})


def _kind(router: Any) -> str:
    kind = router.get("type", "vllm-router") if isinstance(router, dict) else getattr(router, "type", router)
    return f"a {kind}"  # Never a key's name, so that messages can leave it out.


RouterConfig = Annotated[
    Annotated[VllmRouterConfig, Tag("a vllm-router")]
    | Annotated[LlmdConfig, Tag("a llm-d")]
    | Annotated[Literal["None"], Tag("a None")],
    Discriminator(
        _kind,
        custom_error_type="router",
        custom_error_message='expected a type of "vllm-router" or "llm-d", or "None" in place of the section',
    ),
    BeforeValidator(_spelt_out),
]
