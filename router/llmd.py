"""llm-d without Kubernetes: the files and command lines of its endpoint picker and its prefill/decode sidecars."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from schemas.config.routers import LlmdConfig, Scorer
from schemas.runtime.live import EngineAddress

Json = dict[str, Any]
_POOL = "rollbus"


def endpoint_list(engines: Sequence[EngineAddress]) -> Json:
    """List the engines for the picker: prefill first, then decode. A decode engine's URL is its sidecar's."""

    def endpoint(engine: EngineAddress) -> Json:
        url = urlsplit(engine.url)
        labels = {"llm-d.ai/pool": _POOL} | ({} if engine.role == "both" else {"llm-d.ai/role": engine.role})
        return {
            "name": engine.name,
            "namespace": _POOL,
            "address": url.hostname,
            "port": str(url.port),
            "labels": labels,
        }

    return {"endpoints": [endpoint(engine) for engine in sorted(engines, key=lambda engine: engine.role == "decode")]}


def picker_config(router: LlmdConfig, endpoints: Path, *, disaggregated: bool) -> Json:
    plugins: list[Json] = [{"type": "file-discovery", "parameters": {"path": str(endpoints), "watchFile": False}}]
    parsers = ["vllmhttp-parser", "openai-parser"]
    if disaggregated:
        profiles = [
            _profile("prefill", router.scorers | router.prefill_scorers, "prefill-filter"),
            _profile("decode", router.scorers | router.decode_scorers, "decode-filter"),
        ]
        handlers: list[Json] = [
            {"type": "prefix-based-pd-decider", "parameters": {"nonCachedTokens": router.non_cached_tokens}},
            {"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": "prefix-based-pd-decider"}}},
        ]
    else:
        profiles, handlers = [_profile("default", router.scorers)], [{"type": "single-profile-handler"}]
    used = dict.fromkeys([*parsers, *(plugin["pluginRef"] for profile in profiles for plugin in profile["plugins"])])
    return {
        "apiVersion": "llm-d.ai/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [*plugins, *({"type": name} for name in used), *handlers],
        "schedulingProfiles": profiles,
        "dataLayer": {"discovery": {"pluginRef": "file-discovery"}},
        "requestHandler": {"parsers": [{"pluginRef": name} for name in parsers]},
    }


def picker_command(router: LlmdConfig, config: Path, *, port: int, health_port: int, metrics_port: int) -> list[str]:
    return [
        router.epp,
        *(f"--pool-name={_POOL}", f"--pool-namespace={_POOL}", f"--config-file={config}"),
        *(f"--grpc-port={port}", f"--grpc-health-port={health_port}", f"--metrics-port={metrics_port}"),
        *("--secure-serving=false", "--metrics-endpoint-auth=false", "--tracing=false"),
    ]


def sidecar_command(router: LlmdConfig, *, port: int, engine_port: int) -> list[str]:
    """Build the command line of the sidecar in front of a decode engine.

    `--vllm-port` is deprecated from 0.10 on, but 0.9 does not have its successor, `--model-server-port`.
    """
    return [
        router.sidecar,
        *(f"--port={port}", f"--vllm-port={engine_port}", "--kv-connector=nixlv2", f"--inference-pool={_POOL}"),
        *("--secure-proxy=false", "--enable-ssrf-protection=false"),
    ]


def _profile(name: str, scorers: Mapping[Scorer, float], *filters: str) -> Json:
    plugins: list[Json] = [{"pluginRef": each} for each in filters]
    plugins += [{"pluginRef": scorer, "weight": weight} for scorer, weight in scorers.items()]
    return {"name": name, "plugins": [*plugins, {"pluginRef": "max-score-picker"}]}
