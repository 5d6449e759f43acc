"""Payloads on the broker, where each is cut into chunks that fit a message."""

import asyncio
from collections.abc import Iterator

from nats.js.errors import APIError, NoStreamResponseError, NotFoundError

from bus.payload_extents import Bytes
from bus.streams import Streams
from schemas.payload import Payload

_CHUNK_BYTES = 512 << 10
_CHUNKS_IN_FLIGHT = 16
"""A server disconnects a client with about 32 MB in flight."""
_STREAM_FULL = 10077


class PayloadChunks:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._connection = streams.connection
        self._window = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)

    async def put(self, payload: Payload, pieces: list[list[Bytes]]) -> bool:
        """Store the arrays of each extent. False if the stream is full."""

        async def put_chunk(offset: int, slices: list[memoryview]) -> bool:
            async def send() -> bool:
                try:
                    await self._connection.js.publish(self._subject(payload, offset), b"".join(slices))
                except NoStreamResponseError:
                    await self._streams.last_sequence()
                    raise TimeoutError("the payload stream has no leader") from None
                except APIError as error:
                    if error.err_code != _STREAM_FULL:
                        raise
                    return False
                return True

            async with self._window:
                return await self._connection.call("store a payload", send)

        chunks = [
            put_chunk(extent.offset + index * _CHUNK_BYTES, slices)
            for extent, arrays in zip(payload.extents, pieces, strict=True)
            for index, slices in enumerate(_chunks(arrays))
        ]
        return all(await asyncio.gather(*chunks))

    async def get(self, payload: Payload, out: Bytes) -> bool:
        """Fill `out` with a payload of one extent, without checking it. False if a chunk is not there."""
        js, stream = self._connection.js, self._streams.data

        async def get_chunk(start: int) -> bool:
            subject = self._subject(payload, payload.extents[0].offset + start)

            async def fetch() -> bytes | None:
                # A direct get is far cheaper, but a replica that is behind may answer it. The leader has the last word.
                for direct in True, False:
                    try:
                        return (await js.get_msg(stream, subject=subject, direct=direct)).data
                    except NotFoundError:
                        continue
                return None

            async with self._window:
                data = await self._connection.call("read a payload", fetch)
            if data is None or len(data) != min(_CHUNK_BYTES, len(out) - start):
                return False
            out.data[start : start + len(data)] = data
            return True

        return all(await asyncio.gather(*map(get_chunk, range(0, len(out), _CHUNK_BYTES))))

    async def purge_buckets(self, kind: str, *, below: int) -> None:
        """Delete oldest first. A bucket stored later than one that stays goes in a later call."""
        while (bucket := await self._oldest_bucket(kind)).isdecimal() and int(bucket) < below:
            await self._streams.purge(self._streams.data, f"data.{kind}.{bucket}.>")

    async def _oldest_bucket(self, kind: str) -> str:
        js, stream, prefix = self._connection.js, self._streams.data, f"{self._streams.prefix}.data.{kind}."
        try:
            chunk = await self._connection.call(
                "trim the broker's store", lambda: js.get_msg(stream, seq=1, subject=f"{prefix}*.>", next=True)
            )
        except NotFoundError:
            return ""
        return (chunk.subject or "").removeprefix(prefix).partition(".")[0]

    def _subject(self, payload: Payload, offset: int) -> str:
        return f"{self._streams.prefix}.data.{payload.name.replace('/', '.')}.{offset}"


def _chunks(arrays: list[Bytes]) -> Iterator[list[memoryview]]:
    """The slices that make up each chunk of the arrays' concatenation."""
    slices: list[memoryview] = []
    room = _CHUNK_BYTES
    for array in arrays:
        rest = array.data
        while len(rest) >= room:
            yield [*slices, rest[:room]]
            rest, slices, room = rest[room:], [], _CHUNK_BYTES
        if rest:
            slices.append(rest)
            room -= len(rest)
    if slices:
        yield slices
