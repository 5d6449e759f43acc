"""Config of how vLLM is started."""

from typing import Any

from pydantic import Field

from schemas.config.section import Program, Section


class VllmRoleConfig(Section):
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of `vllm serve`, such as `gpu_memory_utilization = 0.9`. `true` and `false` give `--name` and `--no-name`, and a table gives JSON."""
    env: dict[str, str | int | float] = Field(default_factory=dict)
    """Environment variables."""


class VllmConfig(VllmRoleConfig):
    python: Program | None = None
    """The interpreter of an environment that has vLLM. It needs no rollbus. Unset, the one that runs rollbus."""
    prefill: VllmRoleConfig = Field(default_factory=VllmRoleConfig)
    """Merged over `args` and `env` for prefill engines."""
    decode: VllmRoleConfig = Field(default_factory=VllmRoleConfig)
    """The same for decode engines."""
