"""Config of how vLLM is started."""

from typing import Any

from pydantic import Field

from schemas.config.section import Program, Section


class VllmRoleConfig(Section):
    args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of `vllm serve`, such as `gpu_memory_utilization = 0.9`. `name = true` passes `--name`, `name = false` passes `--no-name`, and a table is passed as JSON."""
    env: dict[str, str | int | float] = Field(default_factory=dict)
    """Environment variables for the vLLM processes."""


class VllmConfig(VllmRoleConfig):
    python: Program | None = None
    """The Python interpreter that runs vLLM. Its environment does not need rollbus. Unset: the interpreter that runs rollbus."""
    prefill: VllmRoleConfig = Field(default_factory=VllmRoleConfig)
    """Settings for prefill engines only. They are merged over the `args` and `env` of `[inference.vllm]`."""
    decode: VllmRoleConfig = Field(default_factory=VllmRoleConfig)
    """Settings for decode engines only. They are merged over the `args` and `env` of `[inference.vllm]`."""
