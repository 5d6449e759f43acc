"""reasoning-gym's generated tasks, by name."""

import json
import re
from functools import cache
from typing import Any

from producers.envs.api import Chat, Task
from producers.envs.rewards import Reward
from producers.envs.tasks import with_system_prompt
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig
from schemas.user_code import require_extra

_SIZE = 1000


class ReasoningGym(Reward):
    """The answer is the last `<answer>...</answer>` of a reply, or else all of it. The task's own verifier scores that."""

    def __init__(self, settings: EnvConfig, config: RunConfig, *, key: str) -> None:
        require_extra("reasoning_gym", "reasoning-gym", key=key)
        # Its item `i` has the seed `seed + i`, so neighbouring seeds would share nearly all their tasks.
        seed = (2 * config.seed + key.startswith("eval.")) * 10_000_000
        options = {"size": _SIZE, "seed": seed, **settings.args}
        items = _dataset(str(settings.name), json.dumps(options))
        self.tasks = [
            Task(with_system_prompt(item["question"], settings.system_prompt), item["answer"], item) for item in items
        ]
        super().__init__(f"{__name__}:score", {"name": settings.name, "options": options}, config.rollouts, key=key)

    async def rollout(self, task: Task, chat: Chat) -> float:
        return await self.score((await chat.send(task.prompt)).text, task)


def score(completion: str, task: Task, *, name: str, options: dict[str, Any]) -> float:
    answer = [completion, *re.findall(r"<answer>(.*?)</answer>", completion, re.DOTALL)][-1]
    return float(_dataset(name, json.dumps(options)).score_answer(answer.strip(), task.fields))


@cache
def _dataset(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **json.loads(options))
