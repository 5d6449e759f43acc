"""Frames, of which the recording and its index are made.

A frame is the body's length (u32), that length's CRC-32 (u32), the body's XXH3 (u64), all little-endian, and the body
in MessagePack.
"""

import os
import struct
import zlib
from typing import Any, BinaryIO

import msgspec
from xxhash import xxh3_64_intdigest

_HEAD = struct.Struct("<IIQ")
_SEARCH_BYTES = 1 << 20
_SMALL_BYTES = 1 << 20


def frame(value: Any) -> bytes:
    body = msgspec.msgpack.encode(value)
    return _HEAD.pack(len(body), zlib.crc32(len(body).to_bytes(4, "little")), xxh3_64_intdigest(body)) + body


def read_frame(file: BinaryIO) -> bytes | None:
    """Read the frame at the file's offset and return its body, or None if no whole frame is there."""
    head = file.read(_HEAD.size)
    if (length := _length(head)) is None:
        return None
    if length > _SMALL_BYTES and length > os.fstat(file.fileno()).st_size:  # `read` would make room for it first.
        return None
    body = file.read(length)
    return body if xxh3_64_intdigest(body) == _HEAD.unpack(head)[2] else None


def find_frame(file: BinaryIO, damaged: int, first_byte: bytes) -> int | None:
    """Find the next whole frame after the damaged one at the offset `damaged`. Its body begins with `first_byte`."""
    file.seek(damaged)
    length = _length(file.read(_HEAD.size))
    # A body may hold any bytes, so it is not searched if its length is known.
    start = damaged + 1 if length is None else damaged + _HEAD.size + length
    while True:
        file.seek(start)
        block = file.read(_SEARCH_BYTES + _HEAD.size)
        found = block.find(first_byte, _HEAD.size)
        while found >= 0:
            if _length(block[found - _HEAD.size : found]) is not None:
                file.seek(candidate := start + found - _HEAD.size)
                if read_frame(file) is not None:
                    return candidate
            found = block.find(first_byte, found + 1)
        if len(block) < _SEARCH_BYTES + _HEAD.size:
            return None
        start += _SEARCH_BYTES


def _length(head: bytes) -> int | None:
    """The length that a frame's head gives, if that passes its check."""
    if len(head) < _HEAD.size:
        return None
    length, check, _ = _HEAD.unpack(head)
    return int(length) if zlib.crc32(head[:4]) == check else None
