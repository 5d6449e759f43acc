"""The task of a run under faults. It gives every recipe something to do, for any number of steps."""

import random

from rollbus import Chat, Task


class SevenThenNoise:
    """Two turns. The first is credited for each 7 in its reply, which the tiny model learns within tens of steps.

    The second gets a small random reward, so that groups still have signal after that. One task in five always pays 1:
    its groups are dropped for lack of signal, and sampling by difficulty finds it easy.
    """

    def __init__(self) -> None:
        self.tasks = [Task(f"{number:02}", answer=7 if number % 5 else None) for number in range(60)]

    async def rollout(self, task: Task, chat: Chat) -> float:
        first = await chat.send(task.prompt)
        if task.answer is None:
            return 1
        await chat.send("0")
        chat.credit(0.5 * first.content.count("7") / 3, turn=0)
        return random.uniform(0, 0.05)
