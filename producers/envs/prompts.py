"""The single-turn environment: a file of prompts, and a reward."""

from producers.envs.api import Chat, Task
from producers.envs.rewards import Reward
from producers.envs.task_files import read_tasks
from schemas.config.rollouts import EnvConfig
from schemas.errors import ConfigError


class Prompts:
    def __init__(self, config: EnvConfig, *, key: str, reward_timeout_s: float) -> None:
        if config.tasks is None:
            raise ConfigError(f"{key}.tasks is required: the file of prompts")
        self.tasks = read_tasks(config.tasks, config)
        self._reward = Reward(config.reward, config.args, key=f"{key}.reward", timeout_s=reward_timeout_s)

    async def rollout(self, task: Task, chat: Chat) -> float:
        reply = await chat.send(task.prompt)
        return await self._reward(reply.text, task)
