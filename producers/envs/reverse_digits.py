"""The demo's task, which a tiny model learns from random weights."""

from producers.envs.api import Chat, Task


class ReverseDigits:
    """Asked `123`, answer `321`. The reward is the share of positions that are right."""

    rescorable = True

    def __init__(self, digits: int = 3) -> None:
        prompts = [f"{number:0{digits}}" for number in range(10**digits)]
        self.tasks = [Task(prompt, answer=prompt[::-1]) for prompt in prompts]

    async def rollout(self, task: Task, chat: Chat) -> float:
        reply = await chat.send(task.prompt)
        return sum(got == wanted for got, wanted in zip(reply.content, task.answer, strict=False)) / len(task.answer)
