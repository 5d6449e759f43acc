"""A payload that passes its checksums, and still does not fit its description, is named as malformed."""

import numpy as np
import pytest
from msgspec import msgpack
from msgspec.structs import replace

from schemas import columns
from schemas.columns import Ragged
from schemas.errors import PayloadError
from schemas.group_payload import decode_columns, row_bytes
from schemas.micro_batches import Index, PackedBatch, PlacedSample, decode_batches
from tests.fuzz.samples import inline_payload, sample_group
from tests.groups import LAYOUT

SAMPLE = PlacedSample(3, 0.5, inline_payload([bytes(2 * row_bytes(LAYOUT))]), group=7, rollout=0)
STORED = {
    "tokens": np.arange(4, dtype=np.int32),
    "logprobs": np.zeros(4, np.float32),
    "loss_mask": np.ones(4, np.bool_),
    "choices": Ragged(np.array([0, 2, 0, 1], np.int32), np.arange(3, dtype=np.int32)),
}


def extents(sample=SAMPLE, padding=1, **changed):
    stored = {name: rows for name, rows in (STORED | changed).items() if rows is not None}
    index = Index(LAYOUT, [PackedBatch([sample], padding)], tuple(columns.describe(stored)))
    return [np.frombuffer(data, np.uint8) for data in [msgpack.encode(index), *columns.to_arrays(stored)]]


def test_sound_micro_batches_come_back():
    index, stored = decode_batches(extents())

    assert index.batches == [PackedBatch([SAMPLE], 1)]
    assert (stored["tokens"].tolist(), stored["choices"][1:2].values.tolist()) == ([0, 1, 2, 3], [0, 1])


@pytest.mark.parametrize(
    ("malformed", "message"),
    [
        ([], "cannot be read"),
        (extents(padding=-1), "cannot be read"),
        (extents(padding=2**40), "do not have the sizes"),
        (extents()[:-1], "do not have the sizes"),
        (extents(loss_mask=None), "is missing"),
        (extents(turn_credit=STORED["choices"]), "not a column of floats"),
        (extents(replace(SAMPLE, routes=None)), "group 7 has too few routes"),
        (extents(replace(SAMPLE, length=4), padding=0), "group 7 has too few routes"),
        (extents(choices=Ragged(np.array([4, -1, 0, 0], np.int32), STORED["choices"].values)), "do not add up"),
    ],
)
def test_malformed_micro_batches_are_refused(malformed, message):
    with pytest.raises(PayloadError, match=message):
        decode_batches(malformed)


def test_a_groups_columns_must_fill_their_extent():
    group, (first, *_) = sample_group()

    with pytest.raises(PayloadError, match=f"need {len(first)} bytes, and have {len(first) - 1}"):
        decode_columns(group, np.frombuffer(first[:-1], np.uint8))
