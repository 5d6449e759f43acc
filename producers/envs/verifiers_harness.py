"""A harness for verifiers environments without tools. The stock one installs packages, and starts a process each turn."""

from typing import Any

import aiohttp
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["OneCall"]


class OneCall(Harness[HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> ProgramResult:
        system_prompt, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        messages += (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(message_to_wire, prompt or ())
        )
        body, headers = {"model": ctx.model, "messages": messages}, {"Authorization": f"Bearer {secret}"}
        # No time limit of its own: the group's deadline knows about pauses.
        async with aiohttp.request(
            "POST", f"{endpoint}/chat/completions", json=body, headers=headers, timeout=aiohttp.ClientTimeout()
        ) as response:
            return ProgramResult(
                exit_code=int(not response.ok), stdout="", stderr="" if response.ok else await response.text()
            )
