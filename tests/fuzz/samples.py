"""Valid events and payloads for fuzzers to start from, and the way from a group to a trainer without a broker."""

import asyncio
import re
from itertools import accumulate
from typing import get_args

import numpy as np
from msgspec import inspect
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from bus.committed_steps import CommittedStep
from bus.payload_files import PayloadFiles
from consumers.packer.building import StepBuilder
from consumers.trainer.client.gathering import gather_batches
from schemas.columns import Ragged
from schemas.config.packer import PackerConfig
from schemas.events import Event, RankPlan, StepCommitted, Totals
from schemas.group_payload import encode_group
from schemas.payload import Extent, Payload
from schemas.runtime.run_dir import RunDir
from tests.groups import LAYOUT, group_with_prompt

EVENT_TYPES = get_args(Event)
PACKER = PackerConfig(max_tokens=6, pad_multiple=4)
"""It truncates the first sample of `sample_group`."""
_PAYLOAD_NAME = f"groups/000000/{0:032}"
_PATTERNED = ["12-0000abcd", "weights/12-0000abcd", _PAYLOAD_NAME, "tokens"]


def random_event(kind, rng):
    """An event with a random value in every field, drawn from the field's type."""
    return _random_value(inspect.type_info(kind), rng)


def _random_value(kind, rng):
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: _random_value(field.type, rng) for field in kind.fields})
        case inspect.DataclassType() if kind.cls is type(LAYOUT):
            return LAYOUT
        case inspect.UnionType():
            return _random_value(rng.choice(kind.types), rng)
        case inspect.ListType() | inspect.VarTupleType():
            items = [_random_value(kind.item_type, rng) for _ in range(rng.randrange(kind.min_length or 0, 3))]
            return items if isinstance(kind, inspect.ListType) else tuple(items)
        case inspect.TupleType():
            return tuple(_random_value(item, rng) for item in kind.item_types)
        case inspect.DictType():
            return {_random_value(kind.key_type, rng): _random_value(kind.value_type, rng) for _ in range(2)}
        case inspect.StrType() if kind.pattern:
            return next(text for text in _PATTERNED if re.search(kind.pattern, text))
        case inspect.StrType():
            return "".join(rng.choices("a é\0\n日🙂", k=rng.randrange(5)))
        case inspect.IntType():
            return rng.choice([kind.ge or 0, 1, 2, kind.le or 2**63 - 1])
        case inspect.FloatType() if kind.le:
            return rng.choice([kind.le, rng.uniform(kind.gt, 1)])
        case inspect.FloatType():
            return rng.choice([0.0, rng.uniform(-1, 1), 1e300, float("inf")])
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.BoolType():
            return rng.random() < 0.5
        case inspect.BytesType():
            return rng.randbytes(rng.randrange(5))
        case inspect.NoneType():
            return None
    raise NotImplementedError(f"add a case for {kind}")


def inline_payload(extents):
    """A payload of these bytes, with the right checksums."""
    offsets = accumulate(map(len, extents), initial=0)
    described = [Extent(at, len(data), xxh3_64_intdigest(data)) for at, data in zip(offsets, extents, strict=False)]
    return Payload(name=_PAYLOAD_NAME, extents=described, inline=b"".join(extents))


def sample_group(layout=LAYOUT):
    """A group with a shared prompt, a ragged column and credit for turns, and the bytes of its payload's extents."""
    rng, group = np.random.default_rng(0), group_with_prompt(0, [0.0, 1.0], prompt=2, reply=5, layout=layout)
    short = group.samples[1]
    short.tokens, short.logprobs, short.spans = short.tokens[:3], short.logprobs[:3], [(2, 3)]
    short.routes = None if layout is None else short.routes[:2]
    for sample in group.samples:
        counts = rng.integers(0, 3, len(sample.tokens), np.int32)
        sample.columns["choices"] = Ragged(counts, rng.random(counts.sum(), np.float32))
        sample.columns["credit_turn"] = (sample.logprobs < 0).astype(np.int32)
    columns, arrays = encode_group([sample.arrays() for sample in group.samples])
    extents = _as_bytes(arrays)
    more = {"metrics": {"acc": [None, 1.0]}, "turn_returns": [[0.0], [0.5]], "masked": [1], "split": "easy"}
    return replace(group.unstored(), columns=columns, payload=inline_payload(extents), **more), extents


def build_batches(group, stored, taken, layout=LAYOUT):
    """The bytes of the extents that a packer builds for a step of this one group."""
    unplanned = RankPlan(max_tokens=PACKER.max_tokens, ranks=[])
    manifest = StepCommitted(taken=[taken], drops=[], plan=unplanned, totals=Totals(step=1))
    builder = StepBuilder(CommittedStep(manifest, [group]), layout, PACKER, data_ranks=1)
    builder.metrics()
    return _as_bytes(builder.build(0, {group.group: stored}))


def gather(extents, directory):
    """Read micro-batches as a trainer does."""
    return asyncio.run(gather_batches(_StoreWithoutBroker(directory), inline_payload(extents)))


class _StoreWithoutBroker:
    def __init__(self, directory):
        self._files = PayloadFiles(RunDir(directory))

    async def read_into(self, parts):
        self._files.read_into(parts)


def _as_bytes(extents):
    return [b"".join(array.tobytes() for array in arrays) for arrays in extents]
