"""The environments that score: those of the present config, and the tasks that they had before a fork changed them."""

import asyncio
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from deploy.rescoring.request import TASK_KEYS, Request
from producers.envs.api import Environment
from producers.envs.loading import load_environment
from producers.envs.single_turn import SingleTurn
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError


class Environments:
    """Leaving its `async with` block leaves every environment, which stops the rewards' processes."""

    def __init__(self, request: Request) -> None:
        """Load the requested environments. Raises `ConfigError` if one that was named cannot be rescored, or none can."""
        self._request = request
        config = request.config
        # The environments share the processes, so that memory does not grow with their number.
        processes = max(config.rollouts.reward_processes // max(len(request.envs), 1), 1)
        self._limits = config.rollouts.model_copy(update={"reward_processes": processes})
        self.present: dict[str, Environment] = {}
        self.refused: dict[str, str] = {}
        """Why each of the others cannot be rescored."""
        self._earlier: dict[str, Environment | None] = {}
        self._loading = asyncio.Lock()
        self._stack = AsyncExitStack()
        for name in request.envs:
            self._load_present(name)
        for name, reason in self.refused.items():
            if name in request.named or not (self.present or request.changes_packer):
                raise ConfigError(f"env.{name} cannot be rescored: {reason}")

    async def __aenter__(self) -> "Environments":
        await self._stack.__aenter__()
        for env in self.present.values():
            await self._enter(env)
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    async def restart_reward_processes(self) -> None:
        """Stop the rewards' processes. The next calls start new ones."""
        for env in (*self.present.values(), *self._earlier.values()):
            if isinstance(env, SingleTurn):
                await env.reward.__aexit__()

    def has_new_tasks(self, name: str) -> bool:
        """Whether the overrides change where the environment's tasks come from."""
        stored, config = self._request.stored.env[name], self._request.config.env[name]
        return _task_settings(stored) != _task_settings(config)

    async def earlier(self, name: str, then: RunConfig) -> Environment | None:
        """The environment with the tasks of the config `then`, if those were others and can still be loaded."""
        stored = self._request.stored
        if name not in then.env:
            return None
        tasks = _task_settings(then.env[name])
        if (tasks, then.seed) == (_task_settings(stored.env[name]), stored.seed):
            return None
        async with self._loading:
            if (key := repr((name, tasks, then.seed))) not in self._earlier:
                self._earlier[key] = env = self._load_earlier(name, tasks, then.seed)
                if env is not None:
                    await self._enter(env)
        return self._earlier[key]

    def _load_present(self, name: str) -> None:
        config, settings = self._request.config, self._request.config.env[name]
        if settings.type == "verifiers":
            self.refused[name] = (
                "a verifiers environment computes its reward as it runs its agent, from state that is not recorded"
            )
            return
        if settings.type != "prompts" and settings.reward != self._request.stored.env[name].reward:
            raise ConfigError(
                f'env.{name}.reward is only for type = "prompts". {settings.type} computes its reward in its own '
                "rollout, so a reward function cannot take its place; docs/rescoring.md says what can be rescored"
            )
        env = load_environment(f"env.{name}", settings, self._limits, config.seed)
        if getattr(env, "rescorable", False) is True:
            self.present[name] = env
        else:
            self.refused[name] = (
                f"{settings.type} computes its reward in its own rollout, which may rest on tools or on state that is "
                "not recorded. If it depends only on the task and the replies, give the class `rescorable = True`"
            )

    def _load_earlier(self, name: str, tasks: dict[str, Any], seed: int) -> Environment | None:
        settings = self._request.config.env[name].model_copy(update=tasks)
        try:
            env = load_environment(f"env.{name}", settings, self._limits, seed)
        except ConfigError:
            return None  # Its groups are reported as those whose tasks were not found.
        present = self.present[name]
        if settings.type == "prompts" and isinstance(env, SingleTurn) and isinstance(present, SingleTurn):
            env.reward = present.reward  # It is the same function, and so needs no processes of its own.
        return env

    async def _enter(self, env: Environment) -> None:
        if isinstance(env, SingleTurn):
            env.reward.batch_calls()
        if isinstance(env, AbstractAsyncContextManager):
            await self._stack.enter_async_context(env)


def _task_settings(settings: EnvConfig) -> dict[str, Any]:
    """The settings that decide an environment's tasks. The `args` of `prompts` are its reward's."""
    keys = TASK_KEYS if settings.type == "prompts" else TASK_KEYS | {"args"}
    return {key: getattr(settings, key) for key in sorted(keys)}
