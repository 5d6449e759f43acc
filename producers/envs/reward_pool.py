"""The processes in which a worker calls one synchronous reward: started when needed, and replaced when they go bad."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from producers.envs.api import DropGroup
from producers.envs.reward_process import ProcessDied, RewardProcess, Usage
from schemas.config.rollouts import RolloutsConfig

logger = logging.getLogger("rollbus.rollouts")
_LEAKED_FILES = 256
_ATTEMPTS = 2
"""A call is tried again if its process dies, since the kernel or a person may have killed that for another reason."""


@dataclass(eq=False)
class _Member:
    process: RewardProcess
    is_prepared: bool = False
    first_usage: Usage | None = None
    """What the process held after its first call, which is when a reward usually loads what it needs."""


class RewardPool:
    def __init__(self, name: str, prepare: Callable[[], None], limits: RolloutsConfig) -> None:
        """`prepare` is called in each new process, with no time limit. `name` is the reward's, for the log."""
        self._name = name
        self._prepare = prepare
        self._limits = limits
        self._places = asyncio.Semaphore(limits.reward_processes)
        self._members: set[_Member] = set()
        self._idle: list[_Member] = []

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`. Raises `TimeoutError`, or `DropGroup` if the call keeps ending its process.

        A call that does not return, also because it is cancelled, takes its process and that one's children with it.
        """
        async with self._places:
            for _ in range(_ATTEMPTS):
                member = await self._take()
                try:
                    value, usage = await self._call(member, function, arguments)
                except ProcessDied:
                    code = await self._replace_dead(member)
                except BaseException:
                    await self._remove(member)
                    raise
                else:
                    await self._give_back(member, usage)
                    return value
        raise DropGroup("reward_failed", f"its process ended with code {code}")

    async def close(self) -> None:
        self._idle.clear()
        await asyncio.gather(*map(self._remove, list(self._members)))

    async def _call(self, member: _Member, function: Callable[..., Any], arguments: Any) -> tuple[Any, Usage]:
        if not member.is_prepared:
            await member.process.call(self._prepare)
            member.is_prepared = True
        async with asyncio.timeout(self._limits.reward_timeout_s):
            return await member.process.call(function, *arguments)

    async def _take(self) -> _Member:
        while self._idle:
            if (member := self._idle.pop()).process.is_alive:
                return member
            await self._replace_dead(member)
        member = _Member(RewardProcess.start())
        self._members.add(member)
        return member

    async def _give_back(self, member: _Member, usage: Usage) -> None:
        first = member.first_usage = member.first_usage or usage
        megabytes, files = (usage.memory_bytes - first.memory_bytes) / 1e6, usage.open_files - first.open_files
        if megabytes <= self._limits.reward_leak_mb and files <= _LEAKED_FILES:
            self._idle.append(member)
            return
        growth = f"{files} open files" if files > _LEAKED_FILES else f"{megabytes:.0f} MB (rollouts.reward_leak_mb)"
        logger.warning("replacing a process of the reward %s, which has grown by %s", self._name, growth)
        await self._remove(member)

    async def _replace_dead(self, member: _Member) -> int | None:
        code = await self._remove(member)
        logger.warning("replacing a process of the reward %s, which ended with code %s", self._name, code)
        return code

    async def _remove(self, member: _Member) -> int | None:
        self._members.discard(member)
        return await member.process.close()
