"""What an engine and a live run must agree on before the engine joins it."""

import hmac
import json

from msgspec import Struct

from schemas.config.deployment import EngineRole
from schemas.config.inference import InferenceConfig
from schemas.config.routers import LlmdConfig
from schemas.config.run import RunConfig
from schemas.model.lora_serving import serves_adapter
from schemas.runtime.run_dir import RunDir

_VLLM_NUMERICS = ("dtype", "quantization", "kv_cache_dtype", "hf_overrides")
"""The arguments of vLLM that change what the model computes."""


class StartedWith(Struct, frozen=True, kw_only=True):
    """For which run, and how, an engine was started. Its middleware tells this to whoever has the credential."""

    run: str
    """The run's namespace."""
    role: EngineRole
    gated: bool
    rank: int
    group_size: int
    """The number of engines in its data-parallel group."""
    settings: dict[str, str]
    """From `shared_settings`."""


def started_with(config: RunConfig, run_dir: RunDir, rank: int, role: EngineRole, *, gated: bool) -> StartedWith:
    group_size, settings = config.inference.parallel.data, shared_settings(config)
    return StartedWith(
        run=run_dir.namespace, role=role, gated=gated, rank=rank, group_size=group_size, settings=settings
    )


def shared_settings(config: RunConfig) -> dict[str, str]:
    """Return, by config key and as text, the settings that every engine of a run must have alike."""
    inference, lora = config.inference, config.trainer.lora
    arguments = {name.lstrip("-").replace("-", "_"): value for name, value in inference.vllm.args.items()}
    adapter = [lora.rank, sorted(lora.targets)] if lora and serves_adapter(config) else None
    settings = {
        "model.name": config.model.name if config.model.random_init else config.model.source,
        "model.dtype": config.model.dtype,
        "inference.engine": inference.engine,
        "inference.max_model_len": inference.max_model_len,
        "inference.max_num_seqs": inference.max_num_seqs,  # Workers ask for this many choices at once.
        "inference.return_routed_experts": config.with_routes,
        "kept sets (sampling.top_p or top_k)": config.sampling.truncates,
        "the served adapter (trainer.lora)": adapter,
        **{f"inference.vllm.args.{name}": arguments.get(name) for name in _VLLM_NUMERICS},
    }
    return {
        key: "unset" if value is None else json.dumps(value, sort_keys=True, default=str)
        for key, value in settings.items()
    }


def settings_that_differ(engine: dict[str, str], run: RunConfig) -> str | None:
    """Say how an engine's `shared_settings` differ from the run's, or return None if they do not."""
    differences = [
        f"{key} is {engine.get(key, 'unknown')}, and the run's is {value}"
        for key, value in shared_settings(run).items()
        if engine.get(key) != value
    ]
    return "; ".join(differences) or None


def why_none_can_join(inference: InferenceConfig) -> str | None:
    """Say why no engine can join a run with this config, or return None if one can."""
    if inference.external:
        return "its router is not rollbus's to change (inference.external)"
    if inference.router == "None":
        return 'it has no router to share out requests (inference.router = "None")'
    if isinstance(inference.router, LlmdConfig):
        return "llm-d's picker reads its list of engines only once"
    if inference.disaggregated:
        return "vllm-router takes no new engine under prefill/decode"
    return None


def joining_proof(run_dir: RunDir, name: str, url: str) -> str:
    """Sign an entry of the roster with the run's credential. A user's own broker does not demand that credential."""
    entry = json.dumps([run_dir.namespace, name, url]).encode()
    return hmac.new(run_dir.credential.encode(), entry, "sha256").hexdigest()[:32]
