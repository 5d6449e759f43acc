"""The OpenAI-compatible endpoint under OpenAI's client and smolagents, in front of the real chat."""

import asyncio
import io
import json
import socket

import aiohttp
import openai
import pytest
import smolagents
from smolagents import tool

from producers.envs.endpoint import MAX_BODY_BYTES, ChatEndpoint
from schemas.errors import ConfigError
from schemas.events import GroupDropped

TOOLS = [{"type": "function", "function": {"name": "add", "strict": True, "parameters": {"type": "object"}}}]
QUESTION = [{"role": "user", "content": [{"type": "text", "text": "1+1?"}]}]
CALLS = '<|tool_call|>[{"name":"add",  "arguments":{"a":1}}, {"name": "add", "arguments": {"a": "é"}}]'


@pytest.fixture
async def endpoint():
    async with ChatEndpoint() as endpoint:
        yield endpoint


@pytest.fixture
def talk(endpoint, as_granite):
    """`await talk(agent, *replies)`: run `agent(client)` as a rollout, and return its samples."""

    async def talk(agent, *replies):
        async def rollout(task, chat):
            with endpoint.serving(chat) as url:
                async with openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0) as client:
                    await agent(client.chat.completions)
            return 1

        result = await as_granite(rollout, *replies)
        assert not isinstance(result, GroupDropped), result
        return result[1]

    return talk


async def whole(client, **request):
    return await client.create(model="any", **request)


async def streamed(client, **request):
    async with client.stream(model="any", stream_options={"include_usage": True}, **request) as stream:
        await stream.until_done()
        return stream.current_completion_snapshot


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_a_reply_has_its_parts_and_sending_it_back_continues_the_sample(talk, engine, ask):
    responses = []

    async def agent(client):
        responses.append(await ask(client, messages=QUESTION, tools=TOOLS))
        message = responses[0].choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "2"} for call in message.tool_calls]
        responses.append(await ask(client, messages=[*QUESTION, message.model_dump(), *results], tools=TOOLS))

    [sample] = await talk(agent, f"<think>Add.</think>{CALLS}", "It is 2.")

    first, second = (response.choices[0] for response in responses)
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert first.message.reasoning_content == first.message.reasoning == "Add."
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("add", {"a": 1}),
        ("add", {"a": "é"}),
    ]
    assert len({call.id for call in calls} - {""}) == 2
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == ("stop", "It is 2.", None)
    usages = [(each.usage.prompt_tokens, each.usage.completion_tokens, each.usage.total_tokens) for each in responses]
    assert usages == [(start, end - start, end) for start, end, _ in sample.spans]


async def test_a_reply_cut_off_in_its_reasoning_has_no_content_and_no_call(talk):
    async def agent(client):
        [choice] = (await whole(client, messages=QUESTION, tools=TOOLS)).choices
        assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("length", "", None)
        assert choice.message.reasoning == f"Maybe {CALLS}"

    await talk(agent, f"<think>Maybe {CALLS}...")


@pytest.mark.parametrize("stop", ["END", ["END"]])
async def test_stop_holds_for_one_turn_and_the_sampling_settings_are_the_runs(talk, engine, stop):
    ignored = {"temperature": 0, "top_p": 0.1, "max_tokens": 1, "seed": 3, "logprobs": True, "n": 1}

    async def agent(client):
        assert (await whole(client, messages=QUESTION, stop=stop)).choices[0].message.content == "2 "
        await whole(client, messages=QUESTION, **ignored)
        await whole(client, messages=QUESTION)

    await talk(agent, "2 END", "2", "2")

    stopped, asked, plain = (request["sampling_params"] for request in engine.requests)
    assert (stopped["stop"], plain.get("stop") or None) == (["END"], None)
    assert asked == plain


@pytest.mark.parametrize(("choice", "offered"), [("none", False), ("required", True), ("auto", True)])
async def test_tools_are_offered_unless_tool_choice_is_none(talk, engine, granite_tokenizer, choice, offered):
    async def agent(client):
        message = (await whole(client, messages=QUESTION, tools=TOOLS, tool_choice=choice)).choices[0].message
        assert (bool(message.tool_calls), message.content) == (offered, None if offered else CALLS)

    await talk(agent, CALLS)

    assert ('"add"' in granite_tokenizer.decode(engine.requests[0]["token_ids"])) == offered


async def test_each_refusal_names_its_field(talk, engine):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}
    refusals = [
        ({"n": 2}, "n", "n = 2 is not supported"),
        ({"n": 2, "response_format": {"type": "json_object"}}, "n", "n = 2 .* response_format = .*json_object"),
        ({"functions": [{"name": "add"}]}, "functions", "send them as tools"),
        ({"extra_body": {"guided_regex": "2"}}, "guided_regex", "guided_regex = "),
        ({"modalities": ["text", "audio"]}, "modalities", "text alone"),
        ({"messages": [*QUESTION, image]}, "messages", "message 2 has a part of type .*image_url"),
        ({"messages": []}, "messages", "one or more"),
        ({"stop": [""]}, "stop", "none of them empty"),
        ({"tools": "add"}, "tools", "a list of objects"),
        ({"messages": [{"role": "user", "content": "1 " * 8000}]}, None, "context_length_exceeded"),
        (
            {"messages": [{"role": "user", "content": "1 " * 5_000_000}]},
            None,
            r"at least \d{5} tokens.*length_exceeded",
        ),
        ({"extra_body": {"messages": [{}] * 10_001}}, "messages", "at most 10000 messages"),
        ({"extra_body": {"tools": [{}] * 1001}}, "tools", "at most 1000 tools"),
    ]

    async def agent(client):
        for request, param, message in refusals:
            with pytest.raises(openai.BadRequestError, match=message) as refusal:
                await whole(client, **{"messages": QUESTION, **request})
            assert refusal.value.param == param
        await whole(client, messages=QUESTION, response_format={"type": "text"})

    await talk(agent, "2")

    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("piece", "times", "message"),
    [
        (b"{", 1, "is not JSON"),
        (b"[", 200_000, "nests more than 64 deep"),
        (b"[" * 100 + b"]" * 100, 1, "nests more than 64 deep"),
        (b"[],", 3_000_000, "more than 4194304 JSON values"),
        (b" ", MAX_BODY_BYTES + 1, "over the limit of 67108864 bytes"),
    ],
    ids=["malformed", "very deep", "deep", "many values", "large"],
)
async def test_a_body_past_a_limit_never_reaches_the_chat(endpoint, piece, times, message):
    async with aiohttp.ClientSession() as http:
        with endpoint.serving(chat=None) as url:
            response = await http.post(f"{url}/chat/completions", data=io.BytesIO(piece * times))

            assert response.status == 400
            assert message in (await response.json())["error"]["message"]


async def test_a_url_ends_with_its_rollout(endpoint):
    with endpoint.serving(chat=None) as url:
        client = openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0)

    async with client:
        with pytest.raises(openai.NotFoundError):
            await whole(client.chat.completions, messages=QUESTION)


async def test_tools_that_the_model_cannot_use_stop_the_run_though_the_agent_swallows_the_error(endpoint, play):
    told = []

    async def rollout(task, chat):
        with endpoint.serving(chat) as url:
            async with openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0) as client:
                try:
                    await whole(client.chat.completions, messages=QUESTION, tools=TOOLS)
                except openai.BadRequestError as error:
                    told.append(error.body["message"])
        await chat.send("5")
        return 1

    with pytest.raises(ConfigError, match="tools") as refusal:
        await play(rollout)

    assert told == [str(refusal.value)]


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("kind", "replies"),
    [
        (
            smolagents.ToolCallingAgent,
            [
                '<|tool_call|>[{"name": "multiply", "arguments": {"a": 123, "b": 456}}]',
                '<|tool_call|>[{"name": "final_answer", "arguments": {"answer": "56088"}}]',
            ],
        ),
        (
            smolagents.CodeAgent,
            [
                "Thought: Multiply.\n<code>\nproduct = multiply(123, 456)\nprint(product)\n</code>",
                "Thought: Done.\n<code>\nfinal_answer(str(product))\n</code>",
            ],
        ),
    ],
    ids=["ToolCallingAgent", "CodeAgent"],
)
async def test_smolagents_runs_as_shipped(endpoint, as_granite, engine, granite_tokenizer, kind, replies, stream):
    async def rollout(task, chat):
        with endpoint.serving(chat) as url:
            model = smolagents.OpenAIServerModel("policy", api_base=url, api_key="any")
            agent = kind([multiply], model, max_steps=2, verbosity_level=-1, stream_outputs=stream)
            return await asyncio.to_thread(agent.run, "What is 123 times 456?") == "56088"

    event, samples = await as_granite(rollout, *replies)

    trained = [sample.tokens[start:end] for sample in samples for start, end, _ in sample.spans]
    assert [rollout.reward for rollout in event.rollouts] == [1]
    assert [granite_tokenizer.decode(tokens).removesuffix("<|end_of_text|>") for tokens in trained] == replies
    assert "56088" in granite_tokenizer.decode(engine.requests[1]["token_ids"])
    assert all("Observation:" in request["sampling_params"]["stop"] for request in engine.requests)


async def test_the_url_of_an_ipv6_host_reaches_the_endpoint():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")

    async with ChatEndpoint("::1") as endpoint:
        with endpoint.serving(None) as url:
            async with aiohttp.request("GET", f"{url}/models") as response:
                assert response.status == 200
