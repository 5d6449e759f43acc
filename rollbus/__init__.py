"""The names for writing an environment or a reward, and rollbus's errors. Importing it does not import torch.

`rollbus.trainer` has the names for losses and training loops, and `rollbus.routes` has those for reading routed experts
and planning micro-batches. Every other module is private.
"""

from typing import TYPE_CHECKING

from rollbus._shadowing import refuse_hidden_packages

refuse_hidden_packages("schemas", "producers")

from producers.envs.api import Chat, ConversationTooLong, DropGroup, Environment, Message, Reply, Task, ToolCall
from schemas.errors import (
    BusError,
    ConfigError,
    EngineError,
    ModelError,
    PayloadError,
    RecordingError,
    RollbusError,
    RoutingError,
    RunError,
)

if TYPE_CHECKING:
    from producers.envs.endpoint import ChatEndpoint

__all__ = [
    "BusError",
    "Chat",
    "ChatEndpoint",
    "ConfigError",
    "ConversationTooLong",
    "DropGroup",
    "EngineError",
    "Environment",
    "Message",
    "ModelError",
    "PayloadError",
    "RecordingError",
    "Reply",
    "RollbusError",
    "RoutingError",
    "RunError",
    "Task",
    "ToolCall",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `ChatEndpoint` on first use, so that each reward process does not pay for its web server."""
        if name != "ChatEndpoint":
            raise AttributeError(f"module 'rollbus' has no attribute {name!r}")
        from producers.envs.endpoint import ChatEndpoint

        return ChatEndpoint
