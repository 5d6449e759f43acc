"""An environment of two turns."""

from rollbus import Task


class Twice:
    tasks = (Task("34"), Task("56"))

    async def rollout(self, task, chat):
        await chat.send(task.prompt)
        await chat.send("7")
        return 1
