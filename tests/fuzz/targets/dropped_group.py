"""The payload of a dropped group."""

from schemas.dropped_payload import DroppedGroup, Passage, decode_dropped, encode_dropped
from schemas.errors import PayloadError


def seeds():
    transcript = [Passage("1 + 1?", starts_sample=True), Passage("2", "0-0000abcd")]
    group = DroppedGroup(prompt=[{"role": "user"}], answer=2, fields={"é": 0.5}, transcripts=[transcript], stack="here")
    return [[encode_dropped(group)]]


def check(parts, directory):
    try:
        group = decode_dropped(b"".join(parts))
    except PayloadError:
        return False
    assert all(isinstance(passage.text, str) for transcript in group.transcripts for passage in transcript)
    return True
