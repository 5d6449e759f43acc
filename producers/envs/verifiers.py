"""Running environments written for verifiers, unchanged. They sample through a `ChatEndpoint`, and give the rewards."""

import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean
from typing import Any, Self

import verifiers.v1 as vf

from producers.envs import verifiers_harness
from producers.envs.api import Chat, DropGroup, Score, Task
from producers.envs.endpoint import ChatEndpoint
from producers.envs.scores import MAX_NAME_LENGTH, MAX_PARTS
from schemas.compat.verifiers import DEFAULT_URL_VARIABLE, PRIME_INFERENCE_HOST, register_harness, taskset_class
from schemas.errors import ConfigError

_HARNESS = "rollbus_chat"
_KEY_VARIABLE = "ROLLBUS_ENDPOINT_KEY"
_NO_SERVICE = "base-url-not-set:"
"""An unusable URL that replaces the hosted service as every judge's default, also where no config shows the judge."""
_ENDLESS_TASKS = 10_000
"""How many tasks are taken from an unbounded taskset."""


class Verifiers:
    def __init__(self, name: str, settings: dict[str, Any], *, key: str) -> None:
        register_harness(_HARNESS, verifiers_harness)
        os.environ.setdefault(_KEY_VARIABLE, "none")  # Else it would send the user's key for its hosted service.
        os.environ.setdefault(DEFAULT_URL_VARIABLE, _NO_SERVICE)
        if name.endswith(".py"):
            sys.path.append(str(Path(name).parent))
            name = Path(name).stem
        config = vf.resolve_env_config(_with_local_defaults(name, settings))
        resolved = config.model_dump_json()
        if _NO_SERVICE in resolved or (PRIME_INFERENCE_HOST in resolved and PRIME_INFERENCE_HOST not in repr(settings)):
            raise ConfigError(
                f"{key}: a judge or an agent of {name} would call {PRIME_INFERENCE_HOST}; set its base_url in args"
            )
        self._env = vf.load_environment(config)
        taskset = self._env.taskset
        source = taskset if taskset.bounded else taskset.take(_ENDLESS_TASKS)
        self.tasks = [
            Task(task.data.model_dump_json(exclude={"idx", "id", "name"}), fields={"task": task}) for task in source
        ]
        self._endpoint = ChatEndpoint()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._stack.enter_async_context(self._endpoint)
        await self._stack.enter_async_context(self._env.serving())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def rollout(self, task: Task, chat: Chat) -> Score:
        with self._endpoint.serving(chat) as url:
            context = vf.ModelContext("policy", vf.EvalClientConfig(base_url=url, api_key_var=_KEY_VARIABLE))
            episode = await self._env.run_episode(task.fields["task"], context)
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise DropGroup("env_failed", "; ".join(f"{error.type}: {error.message}" for error in errors))
        if any(not trace.agent.trainable and trace.agent.config.client.base_url == url for trace in episode.traces):
            raise DropGroup("env_failed", "an agent that must not be trained used the policy; give it a client in args")
        return _score([trace for trace in episode.traces if trace.agent.trainable])


def _score(traces: list[Any]) -> dict[str, float]:
    """Average over the traces their total, their metrics, and each of their rewards before its weight."""
    figures: dict[str, list[float]] = {}
    for trace in traces:
        rewards = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        for name, value in (trace.metrics | rewards).items():
            if value is not None:
                figures.setdefault("reward_part" if name == "reward" else name[:MAX_NAME_LENGTH], []).append(value)
    parts = {name: mean(values) for name, values in list(figures.items())[:MAX_PARTS]}
    return {"reward": float(mean(trace.reward for trace in traces)), **parts}


def _with_local_defaults(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Give each agent a local runtime and a harness that runs no code, unless `settings` chooses its own.

    verifiers' defaults are a hosted sandbox, and a harness that runs what the model writes.
    """
    settings = {**settings, "taskset": {**settings.get("taskset", {}), "id": name}}
    declared = vf.resolve_env_config(settings)
    has_tools = bool(taskset_class(name).task_type().toolsets(declared.taskset.task))
    for role, agent in declared:
        if isinstance(agent, vf.AgentConfig):
            defaults: dict[str, Any] = {"runtime": {"type": "subprocess"}}
            if agent.harness is None and vf.default_harness_id(name) != name:
                defaults["harness"] = {"id": "null" if has_tools else _HARNESS}
            settings[role] = defaults | settings.get(role, {})
    return settings
