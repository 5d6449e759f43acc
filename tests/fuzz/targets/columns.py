"""A finished group's event, and then its payload's extents, which get new checksums.

`inspect` reads any group's columns. A group that passes a packer's checks must also reach the trainer whole.
"""

from msgspec.structs import replace

from bus.payload_files import PayloadFiles
from consumers.packer.advantages import load_advantage
from consumers.packer.checks import check_shape, check_values, score
from schemas.errors import PayloadError
from schemas.events import Drop, GroupFinished, decode_event, encode_event
from schemas.group_payload import decode_columns
from schemas.runtime.run_dir import RunDir
from tests.fuzz.samples import PACKER, build_batches, gather, inline_payload, sample_group
from tests.groups import LAYOUT, VOCAB


def seeds():
    group, extents = sample_group()
    return [[encode_event(replace(group, payload=inline_payload([]))), *extents]]


def check(parts, directory):
    group = decode_event(GroupFinished.topic, parts[0])
    if not isinstance(group, GroupFinished) or len(parts) < 2:
        return False
    group = replace(group, payload=inline_payload(parts[1:]))
    try:
        stored = decode_columns(group, PayloadFiles(RunDir(directory)).read(group.payload, 0))
    except PayloadError:
        return False
    lengths = [sample.length for sample in group.samples()]
    assert all(len(rows[: sum(lengths)]) == sum(lengths) for rows in stored.values())
    if check_shape(group, LAYOUT, PACKER, bus_bytes=0) or check_values(group, stored, VOCAB):
        return False
    if isinstance(taken := score(group, load_advantage("mean")), Drop):
        return False
    batches = gather(build_batches(group, stored, taken), directory)
    assert sum(batch.routed.sum() for batch in batches) == sum(min(each, PACKER.max_tokens) - 1 for each in lengths)
    return True
