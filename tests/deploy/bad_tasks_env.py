"""An environment in which chosen tasks block or kill their worker."""

import asyncio
import ctypes
import os
import resource
import signal
import time

from producers.envs.reverse_digits import ReverseDigits


def sleeps():
    time.sleep(600)


def holds_the_gil():
    ctypes.PyDLL(None).sleep(600)
    ctypes.PyDLL(None).sleep(600)  # The request for its stack cuts the first one short.


def spins():
    while True:
        pass


def exits():
    os._exit(0)


def segfaults():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


async def misbehave(how):
    """`how` names a function above, and may end in ` in a thread` or ` in a task`."""
    name, _, where = how.partition(" in a ")
    if where == "thread":
        await asyncio.to_thread(globals()[name])
    elif where == "task":
        await asyncio.gather(misbehave(name))
    else:
        globals()[name]()


class Poisoned(ReverseDigits):
    def __init__(self, count, bad):
        """`bad` has `misbehave`'s argument by the task's index."""
        super().__init__()
        self.tasks = self.tasks[:count]
        self.bad = {self.tasks[int(index)].prompt: how for index, how in bad.items()}

    async def rollout(self, task, chat):
        reward = await super().rollout(task, chat)
        if task.prompt in self.bad:
            await misbehave(self.bad[task.prompt])
        return reward
