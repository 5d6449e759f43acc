"""A log, with a part for each message. What is decoded goes through the ledgers, a packer's checks and the audit."""

import random

from msgspec import msgpack

from bus.ledger import Ledger, RankLedger
from bus.recording.audit import audit
from consumers.packer.checks import check_shape
from schemas.config.packer import PackerConfig
from schemas.events import Event, GroupFinished, SetAside, decode_event, encode_event
from tests.bus.histories import random_history
from tests.fuzz.samples import EVENT_TYPES, random_event, sample_group
from tests.groups import LAYOUT

_PACKER = PackerConfig(drop_no_signal=True)
_decoder = msgpack.Decoder(Event)


def seeds():
    one_of_each = [random_event(kind, random.Random(0)) for kind in EVENT_TYPES if kind is not SetAside]
    logs = [random_history(0, moves=40).events, random_history(1, moves=40).events, one_of_each, [sample_group()[0]]]
    return [list(map(encode_event, events)) for events in logs]


def check(parts, directory):
    events = [decode_event(_subject_of(part), part) for part in parts]
    whole, small, rank = Ledger(), Ledger(holds_steps=False), RankLedger(1, 0)
    for sequence, event in enumerate(events, start=1):
        recorded = encode_event(event)
        assert encode_event(decode_event(event.subject, recorded)) == recorded
        for ledger in whole, small, rank:
            ledger.apply(sequence, event.subject, event)
        assert whole.needed_from(event.subject) <= sequence
        if isinstance(event, GroupFinished):
            check_shape(event, LAYOUT, _PACKER, bus_bytes=1 << 20)
    assert (whole.pending, whole.dropped, whole.served_step) == (small.pending, small.dropped, small.served_step)
    assert all(committed.manifest.step == step for step, committed in whole.steps.items())
    for is_whole in True, False:
        audit(events, whole=is_whole)
    return not any(isinstance(event, SetAside) for event in events)


def _subject_of(message):
    """The subject on which a message would count."""
    try:
        return _decoder.decode(message).subject
    except Exception:
        return "results"
