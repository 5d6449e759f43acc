"""Reading a recorded transcript as messages.

A recording has tokens and no messages, so roles are read from the chat template's markers, and replies are read by the
parser that the workers use. Text under an unknown template stays whole, with the role `given`.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from deploy.inspection.views import Json
from producers.chat.parsing import ReplyFormat, parse_reply
from producers.envs.api import ToolCall
from schemas.dropped_payload import Passage

_HEADERS = {
    "ChatML": r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>)",
    "Llama": r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",
    "Granite": r"<\|start_of_role\|>([\w ]+)<\|end_of_role\|>",
    "gpt-oss": r"<\|start\|>(assistant|functions)|<\|start\|>(\w+)<\|message\|>",
    "GLM and Phi": r"<\|(system|user|assistant|observation)\|>",
    "DeepSeek": r"<｜(System|User|Assistant)｜>|<｜(tool)▁output▁begin｜>",
    "Gemma": r"<start_of_turn>(\w+)\n",
    "MiniMax": r"\]~b\](\w+)\n",
    "Kimi": r"<\|im_(?:system|user|assistant)\|>(\w+)<\|im_middle\|>",
}
"""What begins a message. The group that matches is the role."""
_ROLES = {
    "model": "assistant",
    "ai": "assistant",
    "developer": "system",
    "available_tools": "system",
    "tools": "system",
    "ipython": "tool",
    "observation": "tool",
    "functions": "tool",
    "tool_response": "tool",
}
_TOOL_RESULT = re.compile(r"<(tool_response|tool_result|response)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_AROUND_A_RESULT = re.compile(r"\A\.\S+ to=assistant<\|channel\|>\w+<\|message\|>|<｜tool▁outputs?▁(?:begin|end)｜>")
_NO_THINKING = "</think>"
"""Some templates begin a turn with this alone, to turn reasoning off."""
_ANY_TOOL = [{"type": "function", "function": {"name": "any"}}]
"""The tools that were offered are not recorded, and the parser reads calls only if there are some."""


class ConversationReader:
    def __init__(self, reply_format: ReplyFormat, special_tokens: Sequence[str]) -> None:
        self._format = reply_format
        self._special_tokens = tuple(sorted({*special_tokens, *reply_format.end_tokens} - {""}, key=len, reverse=True))

    def read(self, transcript: Sequence[Passage], *, cut: bool) -> list[list[Json]]:
        """Return the messages of each of a rollout's samples. `cut` says that its last turn ran out of tokens."""
        samples: list[list[Passage]] = []
        for passage in transcript:
            if passage.starts_sample or not samples:
                samples.append([])
            samples[-1].append(passage)
        return [list(self._messages(sample, cut=cut and sample is samples[-1])) for sample in samples]

    def _messages(self, sample: list[Passage], *, cut: bool) -> Iterator[Json]:
        stretches = [
            (is_sampled, "".join(passage.text for passage in passages))
            for is_sampled, passages in groupby(sample, key=lambda passage: passage.weights is not None)
        ]
        header = _header_of(stretches[0][1])
        lead = end = ""
        for number, (is_sampled, text) in enumerate(stretches):
            is_last = number == len(stretches) - 1
            if is_sampled:
                yield self._reply(lead + text, sampled=True, cut=cut and is_last)
                end = self._without_end(text)[1]
                continue
            # GLM ends a turn with the header of the next one.
            pieces = _split(end + text if header and header.fullmatch(end) else text, header)
            lead = "" if is_last else self._take_lead(pieces)
            for role, body in pieces:
                yield from self._given(role, body)

    def _take_lead(self, pieces: list[tuple[str, str]]) -> str:
        """Remove and return what the prompt has written of the next reply, such as `<think>`."""
        role, body = pieces[-1]
        if role == "assistant":
            return pieces.pop()[1].removeprefix(_NO_THINKING)
        if body.rstrip().endswith("<think>"):
            pieces[-1] = role, body.rstrip().removesuffix("<think>")
            return "<think>"
        return ""

    def _given(self, role: str, body: str) -> Iterator[Json]:
        if role == "assistant":
            yield self._reply(body.rstrip().removeprefix(_NO_THINKING), sampled=False, cut=False)
            return
        text = self._without_markers(_AROUND_A_RESULT.sub("", body))
        if role in ("user", "tool") and _TOOL_RESULT.match(text):
            yield from ({"role": "tool", "text": found[2].strip()} for found in _TOOL_RESULT.finditer(text))
            text = _TOOL_RESULT.sub("", text).strip()
        if text:
            yield {"role": role, "text": text}

    def _reply(self, written: str, *, sampled: bool, cut: bool) -> Json:
        text, end = self._without_end(written)
        parts = parse_reply(self._format, text, _ANY_TOOL, end=end, cut=cut)
        return {
            "role": "assistant",
            "sampled": sampled,
            "text": parts.content.strip(),
            "reasoning": parts.reasoning,
            "unfinished_reasoning": parts.unfinished_reasoning,
            "calls": [_call_view(call) for call in parts.calls],
            "malformed_calls": parts.malformed_calls,
        }

    def _without_end(self, text: str) -> tuple[str, str]:
        """Split off the special token at the end of `text`, if there is one."""
        end = next((token for token in self._special_tokens if text.endswith(token)), "")
        return text.removesuffix(end), end

    def _without_markers(self, text: str) -> str:
        """Strip white space and special tokens from both ends."""
        while True:
            text = text.strip()
            start = next((token for token in self._special_tokens if text.startswith(token)), "")
            text, end = self._without_end(text.removeprefix(start))
            if not start and not end:
                return text


def _call_view(call: ToolCall) -> Json:
    """An argument that is text, such as code, is shown as it is, and any other as JSON."""
    arguments = [
        [name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        for name, value in call.arguments.items()
    ]
    return {"name": call.name, "arguments": arguments}


def _header_of(prompt: str) -> re.Pattern[str] | None:
    """Choose the family whose header comes first, so that another family's markers in a message stay text."""
    found = [match for pattern in _HEADERS.values() if (match := re.search(pattern, prompt))]
    return min(found, key=lambda match: match.start()).re if found else None


def _split(text: str, header: re.Pattern[str] | None) -> list[tuple[str, str]]:
    """Cut given text into roles and bodies."""
    pieces, role, position = [], "given", 0
    for match in header.finditer(text) if header else ():
        pieces.append((role, text[position : match.start()]))
        name = match[match.lastindex or 0].lower()
        role, position = _ROLES.get(name, name), match.end()
    return [*pieces, (role, text[position:])]
