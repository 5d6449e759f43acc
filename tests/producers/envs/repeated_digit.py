"""An environment written for verifiers alone: it asks for a digit, and then for the same one again."""

import verifiers.v1 as vf

__all__ = ["Digits", "TwoTurns"]


class Repeat(vf.Task):
    @vf.reward
    async def repeated(self, trace: vf.Trace) -> float:
        first, second = (message.content for message in trace.branches[-1].messages if message.role == "assistant")
        return float(first == second)


class Digits(vf.Taskset[Repeat, vf.TasksetConfig]):
    def load(self):
        return [Repeat(vf.TaskData(prompt=None, name=str(digit))) for digit in range(10)]


class OneAgent(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class TwoTurns(vf.Env[OneAgent]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as conversation:
            await conversation.turn(task.data.name)
            await conversation.turn("0")
