"""What an environment is, and what it is given."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from schemas.errors import RollbusError

Message = Mapping[str, Any]
"""A chat message: `{"role": "user", "content": "..."}`. OpenAI's forms of content, reasoning and calls are accepted."""
Tool = Mapping[str, Any]
"""A tool's JSON schema, in OpenAI's form: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
Score = float | Mapping[str, Any]
"""A reward, or a dict with the total as `reward` or `score`. Each of its other numbers is the metric `env/NAME/KEY`."""


@dataclass(frozen=True)
class Task:
    prompt: str | Sequence[Message]
    answer: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """For a task from a file, its whole row."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""
    """What a tool's message names as its `tool_call_id`."""


_ALL_OF_TEXT: Any = object()


@dataclass(frozen=True)
class Reply:
    text: str
    """The whole reply, with its reasoning, its calls and their markers, and without the token or string that ended it."""
    finish_reason: str
    """`stop`, or `length` if it ran out of tokens."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    token_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The ids that were sampled, with the one that ended the reply."""
    reasoning: str = ""
    content: str = _ALL_OF_TEXT
    """What the model says to the user: `text` without its reasoning and its tool calls."""
    tool_calls: tuple[ToolCall, ...] = ()
    malformed_calls: int = 0
    """Calls that could not be read. Their text stays in `content`."""
    unfinished_reasoning: bool = False
    """Whether the reply ended inside its reasoning, and so has no answer."""

    def __post_init__(self) -> None:
        if self.content is _ALL_OF_TEXT:
            object.__setattr__(self, "content", self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message in OpenAI's form, to append to a history for `Chat.complete`."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
                }
                for call in self.tool_calls
            ]
        return message


class Chat(Protocol):
    """One rollout's conversation with the model. Everything that it samples is trained on."""

    async def send(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Add messages, or a user's text, to the conversation, and then the model's reply.

        `tools` stay on offer in later turns, until others are given. `stop` adds to `sampling.stop` for this turn.
        If the last message is an assistant's, the model continues it.
        """

    async def complete(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] = (), stop: str | Sequence[str] = ()
    ) -> Reply:
        """The reply to a whole conversation, for environments that keep or edit the history themselves."""

    def set_column(self, name: str, values: float | Sequence[float], *, turn: int = -1) -> None:
        """Attach numbers to a reply's tokens, for a loss to read as `tokens.columns[name]`.

        `values` is one number for the whole reply, or one for each of its `token_ids`. `turn` counts this chat's
        replies as a list index does. Tokens that are given no value have 0.
        """

    def credit(self, reward: float, *, turn: int = -1) -> None:
        """Give a reward to one turn, so that later turns get none of it. It is added to the rollout's reward.

        `turn` counts this chat's replies as a list index does.
        """


class Environment(Protocol):
    """Tasks, and how to run one.

    A class that sets `rescorable = True` promises that its `rollout` depends only on the task and the model's replies,
    and does no harm when it is run again. `rollbus rescore` then runs it on recorded replies.
    """

    @property
    def tasks(self) -> Sequence[Task]:
        """The same in every process. A plain attribute will do."""

    async def rollout(self, task: Task, chat: Chat) -> Score:
        """Run `task` once, and return the reward. Many of these run at once on one event loop, so do not block.

        An environment that also has `score_group(task, results)` may return anything here. That method gets the list
        of what a group's rollouts returned, and returns a list of their rewards.
        """


class DropGroup(RollbusError):
    """Raise it from a rollout to drop its group, which is then counted under `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = str(reason)
        self.detail = str(detail)


class ConversationTooLong(DropGroup):
    """The conversation leaves the model no room to reply. Catch it to score the rollout as it stands."""

    def __init__(self, tokens: int, limit: int, *, counted_all: bool = True) -> None:
        count = tokens if counted_all else f"at least {tokens}"
        super().__init__("too_long", f"a prompt of {count} tokens fills the model's {limit}")
