"""Rewards and environments to record with, and to score again with. Most are async, which needs no process."""

import os
import random
import time
import zlib
from dataclasses import astuple
from itertools import count

from rollbus import Task

_calls = count()


def name(attribute):
    return f"{__name__}:{attribute}"


def checksum(*values):
    """A reward that differs if anything that it was given does."""
    return zlib.crc32(repr(values).encode()) / 2**32


async def of_everything(completion, task, reply, *, salt=0):
    return {"score": checksum(completion, task, astuple(reply), salt), "brief": len(completion) < 2}


def of_everything_in_a_process(completion, task, reply):
    print("a reward may print")
    return checksum(completion, task.fields.pop("answer"), astuple(reply))


async def of_the_group(completions, task, replies):
    return [checksum(place, completions, task, astuple(reply)) for place, reply in enumerate(replies)]


async def right(completion, task, *, plus=0, times=1):
    return times * float(completion == task.answer) + plus


async def wrong_for(completion, task, *, prompts):
    return float((completion == task.answer) != (task.prompt in prompts))


async def zero_for_odd_tasks(completion, task):
    return float(completion == task.answer and int(task.prompt) % 2 == 0)


async def fails_for_odd_tasks(completion, task):
    return float(completion == task.answer) / (1 - int(task.prompt) % 2)


def breaks_for(completion, task, *, hang, die):
    if (task.prompt, completion) == (hang, "3"):
        time.sleep(600)
    if (task.prompt, completion) == (die, "3"):
        os._exit(3)
    return float(completion == task.answer)


async def by_chance(completion, task):
    return random.random()


_seen = set()


async def once_for(completion, task, *, early, mended):
    """It is wrong the first time that it meets the task `early`, and gives the tasks `mended` far larger rewards."""
    is_new = (task.prompt, completion) not in _seen
    _seen.add((task.prompt, completion))
    times = -9 if task.prompt in mended else -1 if task.prompt == early and is_new else 1
    return times * float(completion == task.answer)


async def fails_for(completion, task, *, prompt, flipped):
    return float((completion == task.answer) != (task.prompt == flipped)) / (task.prompt != prompt)


async def by_the_clock(completion, task):
    return time.perf_counter() % 1


async def by_the_count_of_calls(completion, task):
    return next(_calls) % 2


def by_the_process(completion, task):
    return os.getpid()


class TwoTurns:
    def __init__(self, credit=1.0, then="=", stop=()):
        self.tasks = [Task(f"{number:03}") for number in range(8)]
        self._credit, self._then, self._stop = credit, then, stop

    async def rollout(self, task, chat):
        first = await chat.send(task.prompt, stop=self._stop)
        chat.credit(self._credit * checksum(astuple(first)))
        second = await chat.send(self._then)
        return checksum(astuple(second)) + (1 - self._credit) * checksum(astuple(first))


class RescorableTwoTurns(TwoTurns):
    rescorable = True
