"""The normal form of messages and tools, whichever form an environment or an OpenAI client gave them in.

A normal message has a `role`, a `content` that is a string, and no null. An assistant's may have `reasoning_content`,
and `tool_calls` whose arguments are objects. Any other key is passed on.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from producers.envs.api import Message, Tool, ToolCall

Normal = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def normal_message(message: Message) -> Normal:
    """Return a copy of `message` in the normal form. Raises `ValueError`, naming what cannot be used."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message must be an object with a role, not {message!r:.80}")
    normal = {key: value for key, value in message.items() if value is not None}
    # Many templates leave out a message whose role they do not know, without a word.
    if (role := normal["role"].strip().lower()) in _ROLES:
        normal["role"] = role
    normal["content"] = _text(normal.get("content", ""), normal["role"])
    if normal["role"] != "assistant":
        return normal
    thoughts = [thought for key in _REASONING_KEYS if (thought := normal.pop(key, None))]
    if thoughts:
        normal["reasoning_content"] = _text(thoughts[0], "assistant")
    # Some templates take the mere key for a call.
    if calls := normal.pop("tool_calls", None):
        normal["tool_calls"] = [_normal_call(call) for call in calls]
    return normal


def normal_tools(tools: Sequence[Any]) -> list[Tool]:
    """Return the tools' JSON schemas. A Python function is described by its signature and docstring."""
    from transformers.utils.chat_template_utils import get_json_schema

    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    for tool in schemas:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"a tool must be a function's JSON schema, with a name, not {tool!r:.80}")
    return [dict(tool) for tool in schemas]


def tool_name(tool: Tool) -> str:
    return str(tool.get("function", tool)["name"])


def call_entry(call: ToolCall) -> Normal:
    """Write a call as an entry of a normal message's `tool_calls`."""
    entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"id": call.id, **entry} if call.id else entry


def calls_of(message: Normal) -> list[ToolCall]:
    return [
        ToolCall(entry["function"]["name"], entry["function"]["arguments"], entry.get("id", ""))
        for entry in message.get("tool_calls", ())
    ]


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    is_parts = isinstance(content, list | tuple) and all(_is_part(part, role) for part in content)
    # A tool's empty list is data, such as a search that found nothing.
    if is_parts and (content or role != "tool"):
        return "".join(_part_text(part) for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise ValueError(f"a message's content must be text or a list of text parts, not {content!r:.80}")


def _is_part(part: Any, role: str) -> bool:
    """Whether an item of a list is a content part. A tool's result may also be a list of plain data."""
    if role != "tool":
        return isinstance(part, str | Mapping)
    kind = part.get("type") if isinstance(part, Mapping) else None
    return isinstance(kind, str) and (kind in part or kind in ("image", "audio", "video") or kind.endswith("_text"))


def _part_text(part: str | Mapping[str, Any]) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or next((key for key, value in part.items() if value is not None), None)
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise ValueError(
            f"a message has a part of type {kind!r:.40} that is not text, and rollbus trains on text alone"
        )
    return str(part["text"])


def _normal_call(call: Any) -> Normal:
    if isinstance(call, ToolCall):
        return call_entry(call)
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(f"a tool call must be an object with a function's name, not {call!r:.80}")
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"the arguments of a call to {name} must be a JSON object, not {given!r:.80}")
    return call_entry(ToolCall(name, dict(arguments), call.get("id") or ""))
