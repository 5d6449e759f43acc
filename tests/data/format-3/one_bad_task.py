"""The environment of this run: its first task fails after the model's reply."""

from rollbus import Task


class OneBadTask:
    def __init__(self):
        self.tasks = [Task(f"{number:03}", answer=str(number)) for number in range(8)]

    async def rollout(self, task, chat):
        reply = await chat.send(task.prompt)
        if task is self.tasks[0]:
            raise ValueError("this task always fails")
        return reply.token_ids[0] % 2
