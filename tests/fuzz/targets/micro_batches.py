"""The extents of one rank's micro-batches, which get new checksums: the index, and then the columns' arrays."""

import numpy as np

from schemas.columns import LOGPROBS, LOSS_MASK, TOKENS, Ragged, dense
from schemas.errors import PayloadError
from schemas.events import AcceptedGroup
from schemas.group_payload import decode_columns
from tests.fuzz.samples import build_batches, gather, sample_group
from tests.groups import LAYOUT

_STANDARD_TYPES = ["int32", "float32", "bool"]


def seeds():
    built = []
    for layout in LAYOUT, None:
        group, extents = sample_group(layout)
        stored = decode_columns(group, np.frombuffer(extents[0], np.uint8))
        built.append(build_batches(group, stored, AcceptedGroup(group.group, [-0.5, 0.5]), layout))
    return built


def check(parts, directory):
    try:
        batches = gather(parts, directory)
    except PayloadError:
        return False
    for batch in batches:
        tokens = sum(batch.lengths)
        assert min(batch.lengths) > 0
        assert len(batch.advantages) == len(batch.routed) == tokens
        assert batch.routes is None or len(batch.routes) == tokens
        assert [dense(batch.columns, each).dtype.name for each in (TOKENS, LOGPROBS, LOSS_MASK)] == _STANDARD_TYPES
        for rows in batch.columns.values():
            assert len(rows) == tokens
            assert not isinstance(rows, Ragged) or rows.counts.sum() == len(rows.values)
    return True
