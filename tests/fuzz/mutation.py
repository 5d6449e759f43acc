"""Changing a fuzzer's input.

An input is a list of *parts*, such as the events of a log, joined by a separator. A part that is MessagePack or JSON is
mostly changed as a value, since changed bytes seldom get past its decoder.
"""

import json
from contextlib import suppress

import msgspec

SEPARATOR = b"\n%%\n"

_INTEGERS = [0, 1, 2, 3, -1, 255, 256, 65535, 65536, 2**31, 2**32, 2**40, 2**41, 2**48, 2**63 - 1, 2**64 - 1, -(2**63)]
_VALUES = [*_INTEGERS, None, True, 0.5, 1e308, float("nan"), float("inf"), "", "\0", "é", [], {}, [[]], [None]]
_SYNTAX = [bytes([byte]) for byte in b"\0\t\n\r \"'\\,;.=[]{}#-09\xff"]
_SYNTAX += [b"```\n", "\ufeff".encode(), "\u00a0".encode(), b"\\ud83d", b"true", b"nan", b"1e999", b"[" * 1100]
_CODECS = [(lambda part: json.loads(part.decode()), lambda value: json.dumps(value).encode())]
_CODECS += [(msgspec.msgpack.decode, msgspec.msgpack.encode)]


def join(parts):
    return SEPARATOR.join(parts)


def split(data):
    return data.split(SEPARATOR)


def mutate(data, rng, mutate_bytes=None):
    """Return `data` with one change. `mutate_bytes(part)` is a fuzzer's own way to change bytes."""
    parts = split(data)
    at, choice = rng.randrange(len(parts)), rng.random()
    if choice < 0.1:
        _mutate_list(parts, rng)
    elif choice < 0.7 and (changed := _mutate_as_value(parts[at], rng)) is not None:
        parts[at] = changed
    elif mutate_bytes and rng.random() < 0.7:
        parts[at] = mutate_bytes(parts[at])
    else:
        start = rng.randint(0, len(parts[at]))
        new = rng.choice([b"", rng.randbytes(1), rng.choice(_SYNTAX)])
        parts[at] = parts[at][:start] + new + parts[at][start + rng.choice([0, 1, 1, 4, 1000]) :]
    return join(parts)


def _mutate_as_value(part, rng):
    """Change one value somewhere within `part`. None if it is neither JSON nor MessagePack."""
    for decode, encode in _CODECS:
        with suppress(ValueError, TypeError, OverflowError, RecursionError, MemoryError):
            root = [decode(part)]
            places = list(_places(root))
            holder, key = rng.choice(places)
            other_holder, other_key = rng.choice(places)
            holder[key] = _mutate_value(holder[key], decode(encode(other_holder[other_key])), rng)
            return encode(root[0])
    return None


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _mutate_value(value, from_elsewhere, rng):
    if rng.random() < 0.2:
        return rng.choice([from_elsewhere, rng.choice(_VALUES)])
    if type(value) is int:
        return rng.choice([value - 1, value + 1, value * 2, rng.choice(_INTEGERS), rng.choice(_INTEGERS)])
    if isinstance(value, list) and value:
        _mutate_list(value, rng)
        return value
    if isinstance(value, dict) and value:
        del value[rng.choice(list(value))]
        return value
    return rng.choice([each for each in [from_elsewhere, *_VALUES] if type(each) is type(value)] or _VALUES)


def _mutate_list(items, rng):
    """Remove, repeat or move one item."""
    at = rng.randrange(len(items))
    item = items[at] if rng.random() < 0.4 else items.pop(at)
    if rng.random() < 0.7:
        items.insert(rng.randint(0, len(items)), item)
