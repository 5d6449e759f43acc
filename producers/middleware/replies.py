"""Putting the engine's name on generated replies, and counting the requests that have none yet."""

from collections.abc import Iterator
from contextlib import contextmanager

from producers.middleware.asgi import Message, Scope, Send, header
from schemas.engine_names import NAME_HEADER, is_engine_name

_NAME_HEADER = NAME_HEADER.encode()


class Replies:
    """The engine takes its name from the admin's calls, so the name is the one that the admin reports."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.in_flight = 0

    def take_name(self, admin_call: Scope) -> None:
        if is_engine_name(name := header(admin_call, _NAME_HEADER).decode("latin-1")):
            self.name = name

    @contextmanager
    def answering(self, send: Send) -> Iterator[Send]:
        """Count one request for the length of the block, and give a `send` that names the engine in its reply."""

        async def send_named(message: Message) -> None:
            if message["type"] == "http.response.start" and self.name:
                message = with_engine_name(message, self.name)
            await send(message)

        self.in_flight += 1
        try:
            yield send_named
        finally:
            self.in_flight -= 1


def with_engine_name(start: Message, name: str) -> Message:
    """Return the start of a response, with `name` in front of any engine's name that it has."""
    names = b",".join(filter(None, [name.encode(), header(start, _NAME_HEADER)]))
    others = [(key, value) for key, value in start.get("headers", ()) if key != _NAME_HEADER]
    return {**start, "headers": [*others, (_NAME_HEADER, names)]}
