"""Reads requests and writes responses in the form of OpenAI's Chat Completions API."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any

from producers.envs.api import Message, Reply
from producers.envs.media import find_media_part
from schemas.errors import RollbusError
from schemas.nesting import MAX_DEPTH, nests_too_deeply
from schemas.request_limits import MAX_MESSAGES, MAX_TOOLS, TOO_MANY_VALUES, has_too_many_values

Json = dict[str, Any]

_UNCONSTRAINED = "the policy is sampled without constraints"
_TEXT_ONLY = "rollbus trains on text alone"
_REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "a request is one turn of one rollout"),
    "response_format": ([{"type": "text"}], _UNCONSTRAINED),
    "structured_outputs": ([], _UNCONSTRAINED),
    "guided_json": ([], _UNCONSTRAINED),
    "guided_regex": ([], _UNCONSTRAINED),
    "guided_choice": ([], _UNCONSTRAINED),
    "guided_grammar": ([], _UNCONSTRAINED),
    "functions": ([], "send them as tools"),
    "modalities": ([["text"]], _TEXT_ONLY),
    "audio": ([], _TEXT_ONLY),
}
"""By field, the values that ask for nothing special, and why any other is refused."""


class BadRequest(RollbusError):
    """A request that the endpoint refuses. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True)
class Turn:
    """What a request asks of the chat."""

    messages: list[Message]
    tools: list[Json]
    stop: list[str]


def parse_body(raw: bytes) -> Any:
    """Parse a request's JSON. Raises `BadRequest` if it is malformed or past a limit."""
    if has_too_many_values(raw):
        raise BadRequest(TOO_MANY_VALUES)
    too_deep = BadRequest(f"The request's body nests more than {MAX_DEPTH} deep.")
    try:
        body = json.loads(raw)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadRequest(f"The request's body is not JSON: {error}") from None
    if nests_too_deeply(body):
        raise too_deep
    return body


def read_request(body: Any) -> Turn:
    """Check a request's body. Raises `BadRequest`, which names each field that is refused."""
    if not isinstance(body, dict):
        raise BadRequest("The request's body must be a JSON object.")
    refused = {
        name: f"{name} = {json.dumps(body[name]):.80} is not supported: {reason}."
        for name, (allowed, reason) in _REFUSED.items()
        if body.get(name) not in (None, [], {}, *allowed)
    }
    if refused:
        raise BadRequest(" ".join(refused.values()), next(iter(refused)))
    messages, tools, stop = body.get("messages"), body.get("tools") or [], body.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not messages or not _is_list_of(dict, messages):
        raise BadRequest("messages must be a list of one or more objects.", "messages")
    if media := find_media_part(messages):
        raise BadRequest(f"messages: {media}, which is not supported: {_TEXT_ONLY}.", "messages")
    if not _is_list_of(dict, tools):
        raise BadRequest("tools must be a list of objects.", "tools")
    for name, count, limit in ("messages", len(messages), MAX_MESSAGES), ("tools", len(tools), MAX_TOOLS):
        if count > limit:
            raise BadRequest(f"A request has at most {limit} {name}, and this one has {count}.", name)
    if not _is_list_of(str, stop) or "" in stop:
        raise BadRequest("stop must be a string or a list of strings, none of them empty.", "stop")
    # Sampling is never constrained, so the only way to ask for no call is to offer no tool.
    return Turn(messages, [] if body.get("tool_choice") == "none" else tools, stop)


def completion(body: Json, reply: Reply) -> Json:
    """The response to a request that is not streamed."""
    choice = {"index": 0, "finish_reason": _finish_reason(reply), "message": _message(reply)}
    return {**_header(body, "chat.completion"), "choices": [choice], "usage": _usage(reply)}


def completion_chunks(body: Json, reply: Reply) -> list[Json]:
    """The chunks of a streamed response. The first has the whole reply."""
    header, delta = _header(body, "chat.completion.chunk"), _message(reply)
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    chunk = {**header, "choices": [{"index": 0, "finish_reason": _finish_reason(reply), "delta": delta}]}
    options = body.get("stream_options")
    if isinstance(options, dict) and options.get("include_usage"):
        return [chunk, {**header, "choices": [], "usage": _usage(reply)}]
    return [{**chunk, "usage": _usage(reply)}]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _header(body: Json, kind: str) -> Json:
    model = body.get("model", "policy")
    return {"id": f"chatcmpl-{secrets.token_hex(8)}", "object": kind, "created": int(time.time()), "model": model}


def _message(reply: Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:  # Clients look for it under either name.
        message["reasoning_content"] = message["reasoning"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(dict(call.arguments), ensure_ascii=False)},
            }
            for call in reply.tool_calls
        ]
    return message


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason != "stop":
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
