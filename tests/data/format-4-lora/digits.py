"""The environment of this run."""

import os
import signal

from rollbus import DropGroup, Task


class Digits:
    """The reward is 1 for a reply that begins below 5. In training, task 1 is dropped and task 2 kills its worker."""

    def __init__(self, held_out=False):
        numbers = range(6, 10) if held_out else range(6)
        self.tasks = [Task(f"{number:03}", str(number), {"parity": number % 2}) for number in numbers]

    async def rollout(self, task, chat):
        reply = await chat.send(task.prompt)
        if task.answer == "1":
            raise DropGroup("unwanted")
        if task.answer == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        return float(reply.text[:1] < "5")
