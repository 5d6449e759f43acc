"""A run's two streams on the broker: the log of events, and the chunks of their payloads.

Each filling of the broker is an epoch with subjects of its own, so that a process which slept through a refill can
write nothing into the new log.
"""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace

from nats.js.api import DiscardPolicy, StreamConfig, StreamInfo
from nats.js.errors import APIError, NotFoundError

from bus.connection import Connection, is_transient
from schemas.errors import BusError, ConfigError

_OPEN = "rollbus log, open"
_KEY_AT_FAULT = {10047: "bus.max_bytes", 10074: "bus.replicas"}
"""By error code, the key that the server cannot satisfy. It reports these as temporary, but no retry would help."""
TOO_MANY_CONSUMERS = 10026
_MAX_CONSUMERS = 100_000
"""Each trainer rank has a consumer on the log, and NATS 2.15 allows a stream 1,000 unless it asks for more."""


class LogReplaced(BusError):
    def __init__(self) -> None:
        super().__init__("the broker has lost events that this process saw; started again, it joins the refilled log")


@dataclass(frozen=True)
class Streams:
    connection: Connection
    namespace: str
    epoch: str

    @property
    def log(self) -> str:
        return f"rollbus-{self.namespace}-log"

    @property
    def data(self) -> str:
        return f"rollbus-{self.namespace}-data"

    @property
    def prefix(self) -> str:
        return f"rollbus.{self.namespace}.{self.epoch}"

    async def last_sequence(self) -> int:
        """The sequence of the log's last entry. Raises `LogReplaced` if the broker no longer holds this epoch."""
        info = await _log_info(self)
        if info is None or _epoch(info) != self.epoch:
            raise LogReplaced
        return info.state.last_seq

    async def open(self) -> None:
        """Let the other services in."""
        if (info := await _log_info(self)) is None:
            raise LogReplaced
        config = replace(_log_config(self), description=_OPEN, max_consumers=info.config.max_consumers)
        await self.connection.call("open the log", lambda: self.connection.js.update_stream(config))

    async def purge(self, stream: str, subject: str, *, before: int | None = None) -> None:
        if before is not None and before <= 1:
            return  # The server may take such a bound for none at all.
        # Server 2.9.10 moves every reader whose filter covers the purged subject on to that subject's first entry, past
        # the entries of other subjects. With a wildcard for its first token it matches the same, and no filter covers it.
        js, full = self.connection.js, f"*.{self.prefix.partition('.')[2]}.{subject}"
        await self.connection.call("trim the broker's store", lambda: js.purge_stream(stream, seq=before, subject=full))


async def find_streams(connection: Connection, namespace: str) -> Streams | None:
    """The run's streams, if the recorder has opened them."""
    streams = Streams(connection, namespace, epoch="")
    info = await _log_info(streams)
    return replace(streams, epoch=_epoch(info)) if info and info.config.description == _OPEN else None


async def create_streams(connection: Connection, namespace: str) -> Streams:
    """Create empty streams of a new epoch, in place of any others of this run. They are not yet open."""
    await delete_streams(connection, namespace)
    streams = Streams(connection, namespace, epoch=secrets.token_hex(4))
    data = StreamConfig(
        name=streams.data,
        subjects=[f"{streams.prefix}.data.>"],
        num_replicas=connection.config.replicas,
        max_bytes=connection.config.max_bytes,
        discard=DiscardPolicy.NEW,
        allow_direct=True,
    )
    await connection.call("create the payload stream", lambda: _add_stream(connection, data))
    await connection.call("create the log", lambda: _add_log(streams))
    return streams


async def delete_streams(connection: Connection, namespace: str) -> None:
    streams = Streams(connection, namespace, epoch="")

    async def delete() -> None:
        for name in streams.log, streams.data:
            with suppress(NotFoundError):
                await connection.js.delete_stream(name)

    await connection.call("delete the run's streams", delete)


async def _add_log(streams: Streams) -> None:
    try:
        await streams.connection.js.add_stream(replace(_log_config(streams), max_consumers=_MAX_CONSUMERS))
    except APIError as error:
        if is_transient(error) and error.err_code not in _KEY_AT_FAULT:
            raise
        # The account may have a lower limit, which a stream that asks for none gets. Any other refusal comes again.
        await _add_stream(streams.connection, _log_config(streams))


async def _add_stream(connection: Connection, config: StreamConfig) -> None:
    try:
        await connection.js.add_stream(config)
    except APIError as error:
        if key := _KEY_AT_FAULT.get(error.err_code or 0):
            raise ConfigError(f"{connection.name} cannot provide {key}: {error.description}") from None
        if not is_transient(error):
            raise BusError(f"{connection.name} refused the run's streams: {error.description}") from None
        raise


def _log_config(streams: Streams) -> StreamConfig:
    return StreamConfig(
        name=streams.log, subjects=[f"{streams.prefix}.log.>"], num_replicas=streams.connection.config.replicas
    )


async def _log_info(streams: Streams) -> StreamInfo | None:
    try:
        return await streams.connection.call("find the log", lambda: streams.connection.js.stream_info(streams.log))
    except NotFoundError:
        return None


def _epoch(info: StreamInfo) -> str:
    return (info.config.subjects or [""])[0].split(".")[2]
