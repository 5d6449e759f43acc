"""Publishing to the log, and following it in order."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from time import monotonic
from typing import NamedTuple

import msgspec
import nats.errors
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError
from xxhash import xxh3_64_intdigest

from bus.connection import REQUEST_TIMEOUT_S
from bus.streams import TOO_MANY_CONSUMERS, LogReplaced, Streams
from schemas.errors import BusError, RunError
from schemas.events import MAX_EVENT_BYTES, Event, SetAside, decode_event, encode_event

_CONFLICT = {10071, 10164}
_PULL_MESSAGES = 1024
_PULL_BYTES = 16 << 20
_PULL_S = 1
_PULL_EXPIRED = "408"
_SILENT_PULLS = 4
_FILL_MESSAGES = 1024
_FILL_BYTES = 4 << 20
_FILL_POLL_S = 0.005

logger = logging.getLogger("rollbus.bus")


class Entry(NamedTuple):
    sequence: int
    time: float
    """When the broker stored it, in seconds since 1970."""
    subject: str
    event: Event
    digest: int


class EventTooLarge(RunError):
    pass


class Log:
    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._connection = streams.connection
        self._prefix = f"{streams.prefix}.log."

    async def publish(self, event: Event) -> int:
        """Append `event`, perhaps more than once, and return its sequence."""
        return await self._publish(event, None)

    async def fill(self, events: Iterable[Event]) -> int:
        """Append `events` once each to an empty log that has no other writer, and return their number.

        It awaits no answer for each event, but checks the log's length after each batch. Raises `BusError` if an event
        is lost on the way, and the log must then be made anew.
        """
        count = unconfirmed_bytes = 0
        for count, event in enumerate(events, start=1):
            data = _encode(event)
            try:
                await self._connection.client.publish(self._prefix + event.subject, data)
            except (nats.errors.Error, OSError) as error:
                raise BusError(f"could not fill the log on {self._connection.name}: {error}") from None
            unconfirmed_bytes += len(data)
            if count % _FILL_MESSAGES == 0 or unconfirmed_bytes >= _FILL_BYTES:
                await self._confirm_length(count)
                unconfirmed_bytes = 0
        await self._confirm_length(count)
        return count

    async def publish_after(self, event: Event, sequence: int) -> int | None:
        """Append `event` if its subject's last entry is still the one at `sequence` (0 for none).

        None means that the subject has moved on, possibly by an earlier try of this very call. Read the log to learn.
        """
        deadline = monotonic() + self._connection.config.timeout_s
        while True:
            try:
                return await self._publish(event, {"Nats-Expected-Last-Subject-Sequence": str(sequence)})
            except APIError as error:
                if error.err_code not in _CONFLICT:
                    raise
                # The server also reports a conflict when it fails to read the last entry, or has one in flight.
                if await self.end(event.subject) > sequence:
                    return None
                refusal = f"{self._connection.name} refused an entry after {sequence}, the last on {event.subject}"
                if monotonic() > deadline:
                    raise BusError(f"{refusal}: {error.description}") from None
                logger.warning("%s (%s); trying again", refusal, error.description)
            await asyncio.sleep(0.2)

    async def last(self, subject: str) -> Entry | None:
        """The last valid event on `subject`, so that a malformed message hides nothing."""
        end = await self._last_message(subject)
        if end is None or not isinstance(end.event, SetAside):
            return end
        valid = None
        async with aclosing(self.follow(subject)) as batches:
            async for batch in batches:
                valid = next((entry for entry in reversed(batch) if not isinstance(entry.event, SetAside)), valid)
                if batch[-1].sequence >= end.sequence:
                    break
        return valid

    async def end(self, subject: str) -> int:
        """The sequence of the last entry on `subject`, valid or not, or 0."""
        entry = await self._last_message(subject)
        return entry.sequence if entry else 0

    async def holds(self, sequence: int, digest: int | None) -> bool:
        """Whether the broker still has the history in which `sequence` had this digest."""
        if await self.streams.last_sequence() < sequence:
            return False
        if digest is None:
            return True
        js, stream = self._connection.js, self.streams.log
        try:
            message = await self._connection.call("read the log", lambda: js.get_msg(stream, seq=sequence))
        except NotFoundError:
            return True  # Trimmed, which happens only behind a checkpoint.
        return xxh3_64_intdigest(message.data or b"") == digest

    async def follow(self, subject: str = ">", *, after: int = 0) -> AsyncGenerator[list[Entry], None]:
        """Yield every entry on `subject` past the sequence `after`, once and in order, for ever, in batches as they arrive.

        Nothing is acknowledged. The reader's place is a number held here, and the server's consumer is made again from
        it whenever anything is amiss.
        """
        sequence, digest = after, None
        while True:
            if not await self.holds(sequence, digest):
                raise LogReplaced
            async with aclosing(self._pull(subject, sequence + 1)) as batches:
                async for batch in batches:
                    sequence, digest = batch[-1].sequence, batch[-1].digest
                    yield batch

    async def read(self, subject: str) -> AsyncGenerator[Entry, None]:
        """Yield the entries that `subject` has now, and perhaps a few that come meanwhile."""
        if not (end := await self.end(subject)):
            return
        async with aclosing(self.follow(subject)) as batches:
            async for batch in batches:
                for entry in batch:
                    yield entry
                if batch[-1].sequence >= end:
                    return

    async def _last_message(self, subject: str) -> Entry | None:
        js, stream, full = self._connection.js, self.streams.log, self._prefix + subject
        try:
            message = await self._connection.call("read the log", lambda: js.get_msg(stream, subject=full))
        except NotFoundError:
            await self.streams.last_sequence()  # A log that has gone must not pass for an empty one.
            return None
        return self._entry(message.seq or 0, 0, message.subject or "", message.data or b"")

    async def _confirm_length(self, count: int) -> None:
        """Wait while the log grows towards `count` entries, and raise `BusError` unless it ends at exactly that many."""
        before, grew_at = -1, 0.0
        while (stored := await self.streams.last_sequence()) < count:
            if stored > before:
                before, grew_at = stored, monotonic()
            elif monotonic() - grew_at > REQUEST_TIMEOUT_S:
                break
            await asyncio.sleep(_FILL_POLL_S)
        if stored != count:
            raise BusError(
                f"{self._connection.name} stored {stored} of the {count} events that were sent to fill the log; "
                "its connection was cut, or its storage is full"
            )

    async def _publish(self, event: Event, headers: dict[str, str] | None) -> int:
        data = _encode(event)

        async def send() -> int:
            try:
                return (await self._connection.js.publish(self._prefix + event.subject, data, headers=headers)).seq
            except NoStreamResponseError:
                await self.streams.last_sequence()
                raise TimeoutError("the log has no leader") from None

        return await self._connection.call(f"publish {type(event).__name__}", send)

    async def _pull(self, subject: str, start: int) -> AsyncGenerator[list[Entry], None]:
        """Yield entries from one ephemeral consumer, until it skips a message or falls silent."""
        client, stream = self._connection.client, self.streams.log
        config = ConsumerConfig(
            filter_subject=self._prefix + subject,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=start,
            ack_policy=AckPolicy.NONE,
            inactive_threshold=30,
            mem_storage=True,
            num_replicas=1,
        )
        try:
            info = await self._connection.call(
                "follow the log", lambda: self._connection.js.add_consumer(stream, config)
            )
        except APIError as error:
            await self.streams.last_sequence()
            if error.err_code == TOO_MANY_CONSUMERS:
                raise BusError(
                    f"{self._connection.name} allows no more readers of the log, and each service and trainer rank is "
                    "one; raise max_consumers for its account, to at least twice their number"
                ) from None
            raise
        arrived: asyncio.Queue[Msg] = asyncio.Queue()
        inbox = client.new_inbox()
        subscription = await client.subscribe(inbox, cb=arrived.put)
        request = msgspec.json.encode({"batch": _PULL_MESSAGES, "max_bytes": _PULL_BYTES, "expires": _PULL_S * 10**9})
        delivered = owed = silent_pulls = 0
        renew_at = 0.0
        try:
            while silent_pulls < _SILENT_PULLS:
                # Pulls are renewed on a timer: server 2.9.10 does not say that a pull has expired if a message arrives just then.
                if not owed or monotonic() >= renew_at:
                    await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{info.name}", request, reply=inbox)
                    owed, renew_at = _PULL_MESSAGES, monotonic() + 0.9 * _PULL_S
                try:
                    async with asyncio.timeout(renew_at - monotonic()):
                        messages, silent_pulls = [await arrived.get()], 0
                except TimeoutError:
                    owed, silent_pulls = 0, silent_pulls + 1
                    continue
                messages += [arrived.get_nowait() for _ in range(arrived.qsize())]
                batch, broken = [], False
                for message in messages:
                    if not message.reply:
                        status = message.headers or {}
                        if "MaxBytes" in status.get("Description", ""):
                            owed = 0
                        else:
                            broken = status.get("Status") != _PULL_EXPIRED
                    else:
                        metadata = message.metadata
                        delivered, owed = delivered + 1, max(owed - 1, 0)
                        broken = metadata.sequence.consumer != delivered
                        if not broken:
                            stored_at = metadata.timestamp.timestamp()
                            batch.append(
                                self._entry(metadata.sequence.stream, stored_at, message.subject, message.data)
                            )
                    if broken:
                        break
                if batch:
                    yield batch
                if broken:
                    return
        except (TimeoutError, nats.errors.Error):
            return
        finally:
            with suppress(nats.errors.Error):
                await subscription.unsubscribe()

    def _entry(self, sequence: int, time: float, full_subject: str, data: bytes) -> Entry:
        subject = full_subject.removeprefix(self._prefix)
        event = decode_event(subject, data)
        if isinstance(event, SetAside):
            logger.warning("set aside a message of %d bytes on %r: %s", event.size, event.found_on, event.reason)
        return Entry(sequence, time, subject, event, xxh3_64_intdigest(data))


def _encode(event: Event) -> bytes:
    data = encode_event(event)
    if len(data) > MAX_EVENT_BYTES:
        raise EventTooLarge(f"{type(event).__name__} takes {len(data)} bytes, and the limit is {MAX_EVENT_BYTES}")
    return data
