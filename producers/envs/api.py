"""What an environment is, and what it is given."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from schemas.errors import RollbusError

Message = Mapping[str, Any]
"""A chat message, such as `{"role": "user", "content": "..."}`.

OpenAI's forms of content parts, reasoning and tool calls are accepted.
"""
Tool = Mapping[str, Any]
"""A tool's JSON schema, in OpenAI's form: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
Score = float | Mapping[str, Any]
"""A reward: a number, or a dict with the total under `reward` or `score`.

Each other number in the dict is reported as the metric `env/NAME/KEY`.
"""


@dataclass(frozen=True)
class Task:
    """One problem of an environment: a prompt, and whatever the reward needs to score a reply to it."""

    prompt: str | Sequence[Message]
    """The text of a user message, or a list of chat messages."""
    answer: Any = None
    """The reference answer, for the reward. For a task from a file, it comes from `env.NAME.answer_column`."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Any other data. For a task from a file, it is the whole row, by column name."""


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, parsed from the model's reply. The environment runs the tool, and sends back the result."""

    name: str
    """The name of the tool, as the model wrote it."""
    arguments: Mapping[str, Any]
    """The parsed arguments, by name."""
    id: str = ""
    """The call's id. Give it as the `tool_call_id` of the `tool` message that carries the result."""


_ALL_OF_TEXT: Any = object()


@dataclass(frozen=True)
class Reply:
    """What the model generated in one turn, as raw text and split into reasoning, content and tool calls."""

    text: str
    """The whole reply, with its reasoning, its tool calls and their markup, but without the token or stop string that ended it."""
    finish_reason: str
    """`stop` if the model or a stop string ended the reply, or `length` if the reply ran out of tokens."""
    prompt_tokens: int = 0
    """The length in tokens of the prompt that this reply followed, with all earlier turns."""
    completion_tokens: int = 0
    """The number of tokens that were sampled."""
    token_ids: tuple[int, ...] = field(default=(), compare=False, repr=False)
    """The ids of the sampled tokens, including the token that ended the reply."""
    reasoning: str = ""
    """The model's reasoning, such as the text between `<think>` and `</think>`. It is empty if there is none."""
    content: str = _ALL_OF_TEXT
    """What the model says to the user: `text` without its reasoning and its tool calls. It defaults to `text`."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The tool calls that could be parsed, in order."""
    malformed_calls: int = 0
    """The number of tool calls that could not be parsed. Their text stays in `content`."""
    unfinished_reasoning: bool = False
    """Whether the reply ended inside its reasoning, and so has no answer."""

    def __post_init__(self) -> None:
        if self.content is _ALL_OF_TEXT:
            object.__setattr__(self, "content", self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message in OpenAI's form, to append to a history for `Chat.complete`."""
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
    """One rollout's conversation with the model, which rollbus passes to `Environment.rollout`.

    Every token that the model generates through it is trained on. Prompts and tool results are not.
    """

    async def send(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Tool] | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Add `messages` to the conversation, sample the model's reply, add that too, and return it.

        A string stands for one user message. If the last message is an assistant's, the model continues that message.
        `tools` stay on offer in later turns, until other tools are given. `stop` adds to `sampling.stop` for this turn.
        Raises `ConversationTooLong` if the conversation leaves no room for a reply.
        """

    async def complete(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] = (), stop: str | Sequence[str] = ()
    ) -> Reply:
        """Sample the model's reply to `messages`, which are the whole conversation so far.

        Use it in place of `send` if the environment keeps or edits the history itself.
        """

    def set_column(self, name: str, values: float | Sequence[float], *, turn: int = -1) -> None:
        """Attach numbers to the tokens of a reply, for your own loss to read as `tokens.columns[name]`.

        `values` is one number for the whole reply, or a number for each of its `token_ids`. `turn` picks the reply as a
        list index would: 0 is the first, and -1 the latest. Tokens that are given no value have 0.
        """

    def credit(self, reward: float, *, turn: int = -1) -> None:
        """Give a reward to one turn. It counts in the return of that turn and earlier turns, but not of later turns.

        It is also added to the rollout's total reward. `turn` picks the reply as a list index would: 0 is the first,
        and -1 the latest.
        """


class Environment(Protocol):
    """What your own environment class must have: its tasks, and a method that runs one task.

    The class need not inherit from this protocol. Name it in `env.NAME.type`, and its constructor gets `env.NAME.args`.
    If it is an async context manager, each worker enters it once.

    A class that sets `rescorable = True` promises that its `rollout` depends only on the task and the model's replies,
    and does no harm when it is run again. `rollbus rescore` then runs it on recorded replies.
    """

    @property
    def tasks(self) -> Sequence[Task]:
        """All tasks, which must be the same and in the same order in every process. A plain attribute will do."""

    async def rollout(self, task: Task, chat: Chat) -> Score:
        """Run `task` once, talking to the model through `chat`, and return the reward.

        Many rollouts run at the same time on one event loop, so this method must not block.

        If the class also has a method `score_group(task, results)`, `rollout` may return anything. `score_group` gets
        the list of what a group's rollouts returned, and returns the list of their rewards.
        """


class DropGroup(RollbusError):
    """Raise it from a rollout to discard all rollouts of the task's group. Another task takes the group's place."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason = str(reason)
        """A short name, under which the drop is counted as `dropped/REASON`."""
        self.detail = str(detail)
        """Free text about this drop, which is recorded with the group."""


class ConversationTooLong(DropGroup):
    """Raised by a `Chat` when a prompt of `tokens` tokens leaves no room for a reply within the context length `limit`.

    Catch it to score the rollout as it stands. Otherwise the group is dropped as `too_long`. If `counted_all` is false,
    the prompt has at least `tokens` tokens.
    """

    def __init__(self, tokens: int, limit: int, *, counted_all: bool = True) -> None:
        count = tokens if counted_all else f"at least {tokens}"
        super().__init__("too_long", f"a prompt of {count} tokens fills the model's {limit}")
