"""The OpenAI-compatible endpoint under OpenAI's own client, and the example that calls a tool."""

import openai
import pytest

from examples.calculator import Calculator
from producers.envs.api import ConversationTooLong, Reply
from producers.envs.endpoint import ChatEndpoint

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = 'Let me see. <tool_call>{"name":"add",  "arguments":{"a":1}}</tool_call>'


class ScriptedChat:
    def __init__(self, *replies):
        self.replies, self.asked = list(replies), []

    async def complete(self, messages, *, tools=()):
        self.asked.append(messages)
        if not self.replies:
            raise ConversationTooLong(9, 8)
        return Reply(self.replies.pop(0), "stop")

    send = complete


async def test_an_agent_calls_a_tool_and_its_history_comes_back_as_the_text_that_was_sampled():
    chat, messages = ScriptedChat(CALL, "2"), [{"role": "user", "content": [{"type": "text", "text": "1+1?"}]}]
    async with ChatEndpoint() as endpoint:
        with endpoint.serving(chat) as url:
            ask = openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0).chat.completions.create
            [first] = (await ask(model="any", messages=messages, tools=TOOLS)).choices
            [call] = first.message.tool_calls
            messages += [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "2"}]
            chunks = [chunk async for chunk in await ask(model="any", messages=messages, tools=TOOLS, stream=True)]

            with pytest.raises(openai.BadRequestError, match="context_length_exceeded"):
                await ask(model="any", messages=messages)
            with pytest.raises(openai.BadRequestError, match="not supported"):
                await ask(model="any", messages=messages, n=2)
        with pytest.raises(openai.NotFoundError):
            await ask(model="any", messages=messages)

    assert (first.finish_reason, call.function.name, call.function.arguments) == ("tool_calls", "add", '{"a": 1}')
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["2"]
    assert [message["content"] for message in chat.asked[1]] == ["1+1?", CALL, "2"]


async def test_the_calculator_answers_a_call_and_scores_the_last_reply():
    env = Calculator(count=1)
    task, chat = env.tasks[0], ScriptedChat("calc(12 * -3)", f"It is {env.tasks[0].answer}.")

    assert await env.rollout(task, chat) == 1
    assert chat.asked[1] == "The calculator says -36."
    assert await env.rollout(task, ScriptedChat("calc(__import__('os'))")) == 0
