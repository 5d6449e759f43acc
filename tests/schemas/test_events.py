import random

import pytest
from msgspec import msgpack, to_builtins

from schemas.events import (
    EnginesReported,
    ModelAnnounced,
    SetAside,
    decode_event,
    encode_event,
    is_label,
    label_step,
    new_label,
)
from schemas.routed_experts import MoeLayout
from tests.bus.histories import checkpoint, finished, random_history, trained, weights
from tests.fuzz.samples import EVENT_TYPES, random_event

MOE = ModelAnnounced(layout=MoeLayout(3, (1, 2), 8, 2), vocab_size=16, max_positions=64)
EVENTS = [MOE, *random_history(0).events]


def altered(event, **fields):
    return event.subject, msgpack.encode(to_builtins(event, builtin_types=[bytes]) | fields)


def with_payload(**fields):
    return altered(finished(0), payload={"name": finished(0).payload.name, "extents": [[0, 1, 0]], **fields})


def test_events_come_back_as_they_were_sent():
    assert [decode_event(event.subject, encode_event(event)) for event in EVENTS] == EVENTS


@pytest.mark.parametrize("kind", EVENT_TYPES, ids=lambda kind: kind.__name__)
def test_any_values_of_an_events_fields_come_back_and_no_part_of_it_passes_for_an_event(kind):
    rng = random.Random(0)
    for _ in range(50):
        event = random_event(kind, rng)
        data = encode_event(event)

        assert decode_event(event.subject, data) == event
        cut = decode_event(event.subject, data[: (size := rng.randrange(len(data)))])
        assert (type(cut), cut.size) == (SetAside, size)


def test_a_missing_number_is_recorded_as_it_would_have_been_sent():
    sent = msgpack.encode({"type": "EnginesReported", "engines": [{"name": "a", "label": None}]})
    recorded = encode_event(decode_event(EnginesReported.topic, sent))

    assert isinstance(event := decode_event(EnginesReported.topic, recorded), EnginesReported)
    assert encode_event(event) == recorded


def test_a_field_from_a_later_version_is_ignored():
    assert decode_event(*altered(finished(0), added_later=1)) == finished(0)


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (("model", encode_event(trained(1))), "belongs on trained"),
        (altered(trained(1), type="Unknown"), "Unknown"),
        (altered(trained(1), step=-1), "$.step"),
        (altered(checkpoint(1), path="checkpoints/../../elsewhere"), "$.path"),
        (altered(weights(1), path="/elsewhere"), "$.path"),
        (altered(weights(1), label="1-0000abcd\n"), "$.label"),
        (with_payload(name="../elsewhere"), "$.payload.name"),
        (with_payload(extents=[[0, 1 << 60, 0]]), "$.payload.extents"),
        (with_payload(extents=[[1 << 63, 1, 0]]), "$.payload.extents"),
    ],
)
def test_an_invalid_event_is_set_aside_with_its_reason(message, reason):
    event = decode_event(*message)

    assert isinstance(event, SetAside)
    assert reason in event.reason


def test_no_damage_makes_decoding_raise_or_yields_what_cannot_be_recorded():
    rng = random.Random(0)
    for event in [MOE] * 500 + EVENTS * 5:
        data = bytearray(encode_event(event))
        data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0x90, 0xC0, 0xFF])
        decoded = decode_event(event.subject, bytes(data))
        assert type(decode_event(decoded.subject, encode_event(decoded))) is type(decoded)


def test_a_step_published_again_has_another_label():
    first, second = new_label(12), new_label(12)

    assert first != second
    assert (is_label(first), label_step(first), is_label("default")) == (True, 12, False)
