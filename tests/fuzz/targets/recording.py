"""A recording with no index. Each part is the body of a frame, which gets a new checksum, unless it is a directive."""

from msgspec.msgpack import encode

from bus.recording.segments import BEGINNING, MAGIC, Header, Record, position_of
from tests.bus.histories import random_history
from tests.fuzz.recordings import emptied, framed, read_and_append

_NEW_SEGMENT = b"segment"
_UNFRAMED = b"raw"
"""The rest of a part that begins with this is written as it is, like a torn or overwritten record."""


def seeds():
    events = random_history(3, moves=60).events
    records = [encode(Record(0, event, number, number)) for number, event in enumerate(events, start=1)]
    first = [encode(Header(format=3, epoch="a", sequence=0)), *records[:-4]]
    abandoning = [
        Header(format=3, epoch="b", sequence=0, abandoned_stretches=[(BEGINNING + 5000, position_of(2))]),
        Header(format=1, epoch="b", sequence=0, abandoned=[len(records) - 4]),
    ]
    in_two = [[*first, _NEW_SEGMENT, encode(header), *records[-5:]] for header in abandoning]
    return [[*first, _UNFRAMED + framed(records[-4])[:20]], *in_two]


def check(parts, directory):
    run_dir, segments = emptied(directory), [[MAGIC]]
    for part in parts:
        if part == _NEW_SEGMENT:
            segments.append([MAGIC])
        else:
            segments[-1].append(part.removeprefix(_UNFRAMED) if part.startswith(_UNFRAMED) else framed(part))
    for number, pieces in enumerate(segments, start=1):
        (run_dir.recording / f"{number:06}.log").write_bytes(b"".join(pieces))
    return read_and_append(run_dir)
