"""The model's tokenizer, its chat template and its reply format."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cachetools import LRUCache

from producers.chat.formats import FORMATS, choose_format
from producers.chat.messages import Normal, calls_of, tool_name
from producers.chat.tool_support import ToolSupport, probe_tools, with_arguments_as_text
from producers.envs.api import ConversationTooLong, Tool
from schemas.config.model import ModelConfig
from schemas.errors import ConfigError
from schemas.model.prompt_tokens import TooManyTokens, encode_prompt
from schemas.model.tokenizer import load_tokenizer

_OTHER_TEMPLATE = "change model.name, or give a template that does in sampling.chat_template_args.chat_template"


class Template:
    """Takes messages in the normal form of `producers.chat.messages`."""

    def __init__(self, model: ModelConfig, template_args: Mapping[str, Any], reply_format: str = "auto") -> None:
        self._name = model.name
        self._tokenizer = load_tokenizer(model)
        self.backend_tokenizer = self._tokenizer.backend_tokenizer
        # Whether the last message is continued depends on its role.
        self._args = {key: value for key, value in template_args.items() if key != "continue_final_message"}
        self._source = self._find_source()
        self.format = choose_format(reply_format, self._source, getattr(self._tokenizer, "response_template", None))
        self.reasoning_key = _reasoning_key(self._source)
        """The key of a message from which the template takes its reasoning, if it has one."""
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens = {number: token.content for number, token in added.items() if token.special}
        self._openings: LRUCache[str, tuple[str, list[int]]] = LRUCache(16)
        self.max_tokens: int | None = None
        """The model's length, once it is known. Encoding text that is far longer raises `ConversationTooLong`."""

    def render(self, messages: Sequence[Normal], tools: Sequence[Tool], *, continuing: bool = False) -> str:
        """Return the text that asks for the next reply or, if `continuing`, for the rest of the last message.

        Raises `ConfigError` if the template would leave out a tool, a call or a result.
        """
        if tools:
            self._check_tools(messages, tools)
        text = self._apply([self._adapt(message) for message in messages], tools, continuing=continuing)
        if missing := [name for name in map(tool_name, tools) if name not in text]:
            raise self._refusal(f"does not show the tool {missing[0]} to the model")
        return text

    def open(self, messages: Sequence[Normal], tools: Sequence[Tool]) -> tuple[str, list[int]]:
        """Return the text and tokens of a first prompt. A group's rollouts all begin with the same one."""
        key = repr((messages, tools))
        if key not in self._openings:
            text = self.render(messages, tools)
            self._openings[key] = (text, self.encode_prompt(text))
        opening: tuple[str, list[int]] = self._openings[key]
        return opening

    def encode_prompt(self, text: str) -> list[int]:
        # A template writes its own opening tokens.
        return self.encode(text, add_special_tokens=not self._source)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            return encode_prompt(self._tokenizer, text, self.max_tokens, add_special_tokens=add_special_tokens)
        except TooManyTokens as error:
            raise ConversationTooLong(error.counted, self.max_tokens or 0, counted_all=False) from None

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def _check_tools(self, messages: Sequence[Normal], tools: Sequence[Tool]) -> None:
        """Raise `ConfigError` unless the model would see the tools, and its calls could be read."""
        # DeepSeek V3's templates render calls, and leave it to the system message to describe the tools.
        if not self.tool_support.shows_tools and not _system_names_all(messages, tools):
            raise self._refusal("does not show tools to the model")
        if not self.tool_support.reads_calls:
            names = ", ".join(name for name, each in FORMATS.items() if each.calls)
            raise ConfigError(
                f"tools are offered, but the tool calls of {self._name} cannot be read in the format "
                f"{self.format.name!r}; set sampling.reply_format to one of {names}, or to your own file.py:parse"
            )

    @cached_property
    def tool_support(self) -> ToolSupport:
        return probe_tools(self._apply, self.format)

    @cached_property
    def closing_token(self) -> str:
        """The special token with which the template ends an assistant's turn, or "" if it writes none."""
        turns = [("user", "ProbeQuestion"), ("assistant", "ProbeAnswer"), ("user", "ProbeQuestion")]
        text = self._apply([{"role": role, "content": content} for role, content in turns], ())
        after = text.partition("ProbeAnswer")[2].lstrip()
        return max((token for token in self.special_tokens.values() if after.startswith(token)), key=len, default="")

    @cached_property
    def end_tokens(self) -> frozenset[str]:
        """The tokens with which the template may end an assistant's turn."""
        return frozenset(filter(None, [self.closing_token, self._tokenizer.eos_token, *self.format.end_tokens]))

    def _find_source(self) -> str:
        """Return the chat template's source, or "" for a base model. Of several templates, take the one for tools."""
        chosen = self._args.get("chat_template")
        if not chosen and not self._tokenizer.chat_template:
            return ""
        return str(self._tokenizer.get_chat_template(chosen, tools=[{}]))

    def _apply(self, messages: Sequence[Normal], tools: Sequence[Tool], *, continuing: bool = False) -> str:
        if not self._source:
            return "".join(message["content"] for message in messages)
        options: dict[str, Any] = {"tools": list(tools) or None, **self._args}
        options |= {"add_generation_prompt": not continuing, "continue_final_message": continuing}
        conversation: Any = list(messages)
        return str(self._tokenizer.apply_chat_template(conversation, tokenize=False, **options))

    def _adapt(self, message: Normal) -> Normal:
        """Put a message's calls and reasoning where this template looks for them."""
        if message["role"] == "tool" and not self.tool_support.shows_results:
            raise self._refusal("does not show a tool's result to the model")
        if "tool_calls" in message:
            message = self._adapt_calls(message)
        if "reasoning_content" in message and self.reasoning_key != "reasoning_content":
            message = dict(message)
            reasoning = message.pop("reasoning_content")
            if not self.reasoning_key:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
            elif self.format is FORMATS["gpt_oss"] and "tool_calls" in message and message["content"]:
                # Its template shows a call's content as reasoning, and refuses to be given both.
                message |= {self.reasoning_key: f"{reasoning}\n\n{message['content']}", "content": ""}
            else:
                message[self.reasoning_key] = reasoning
        return message

    def _adapt_calls(self, message: Normal) -> Normal:
        if self.shows_calls(len(message["tool_calls"])):
            return with_arguments_as_text(message) if self.tool_support.arguments_as_text else message
        if self.tool_support.calls_shown:
            # The model may write several calls at any time, so this costs one group, and not the run.
            raise ValueError(f"the chat template of {self._name} takes one tool call in a message; give each its own")
        if not self.format.write_calls:
            raise self._refusal("does not show an earlier tool call to the model")
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": message["content"] + self.format.write_calls(calls_of(message))}

    def shows_calls(self, count: int) -> bool:
        """Whether the template renders every call of a message that has `count`."""
        return self.tool_support.calls_shown >= min(count, 2)

    def _refusal(self, cause: str) -> ConfigError:
        subject = f"the chat template of {self._name}" if self._source else f"{self._name} has no chat template, and so"
        return ConfigError(f"{subject} {cause}; {_OTHER_TEMPLATE}")


def _system_names_all(messages: Sequence[Normal], tools: Sequence[Tool]) -> bool:
    system = "\n".join(message["content"] for message in messages if message["role"] == "system")
    return all(re.search(rf"(?<!\w){re.escape(tool_name(tool))}(?!\w)", system) for tool in tools)


def _reasoning_key(source: str) -> str | None:
    for key in ("reasoning_content", "thinking", "reasoning"):
        if re.search(rf"""\w\.{key}\b|(\[|get\()['"]{key}['"]""", source):
            return key
    return None
