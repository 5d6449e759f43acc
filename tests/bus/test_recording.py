import random

import pytest

import bus.recording.segments
from bus.recording.fates import drops_since_rewind, fate_of, fates, fates_in, last_totals
from bus.recording.frames import frame
from bus.recording.history import History
from bus.recording.index import Index
from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING, MAGIC, Damaged, Header, Record, Segments, position_of, segment_and_offset
from bus.recording.writer import RecordingWriter
from schemas.errors import RecordingError, RunError
from schemas.events import DropsCommitted, EnginesReported, EngineState, GroupDropped, GroupFinished, StepCommitted
from tests.bus import histories as h

RECORDS = [Record(float(n), h.trained(n), n, digest=2**64 - n) for n in (1, 2, 3)]


def begin(run_dir, epoch="epoch", abandoned=()):
    return RecordingWriter(Recording(run_dir)).begin_segment(epoch, 0, abandoned)


def records(run_dir):
    return [record for _, record in Recording(run_dir).history()]


@pytest.fixture
def segment(run_dir):
    """An unsynced segment's path, and the offsets at which its records begin and end."""
    writer = begin(run_dir)
    writer.append(RECORDS)
    starts = [segment_and_offset(position)[1] for position, _ in Recording(run_dir).history()]
    return writer.path, [*starts, writer.path.stat().st_size]


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


@pytest.mark.parametrize("tail", [b"", bytes(500)], ids=["kill", "power cut"])
def test_a_tail_torn_at_any_byte_loses_only_what_was_torn(run_dir, segment, tail):
    path, offsets = segment
    whole = path.read_bytes()
    for cut in range(offsets[0], len(whole)):
        path.write_bytes(whole[:cut] + tail)
        assert records(run_dir) == RECORDS[: sum(end <= cut for end in offsets[1:])]
        assert Recording(run_dir).index.lost_tail is None


def test_writing_goes_on_after_a_torn_tail_and_cuts_nothing_off(run_dir, segment):
    path, _ = segment
    path.write_bytes(torn := path.read_bytes()[:-3])

    writer = RecordingWriter(Recording(run_dir))
    progress = writer.recording.index.progress
    assert (writer.can_append, progress.epoch, progress.sequence, progress.digest) == (False, "epoch", 2, 2**64 - 2)
    writer.begin_segment("epoch", 2).append(RECORDS[2:])

    assert (records(run_dir), path.read_bytes()) == (RECORDS, torn)


def test_a_hole_in_the_unsynced_tail_ends_the_history_and_is_named(run_dir, segment):
    path, offsets = segment
    whole = path.read_bytes()
    for place in range(offsets[1], offsets[2]):
        path.write_bytes(flipped(whole, place))
        assert records(run_dir) == RECORDS[:1]
        assert Recording(run_dir).index.lost_tail.endswith(f"at byte {offsets[1]}")

    begin(run_dir, "next").append(RECORDS[1:2])
    assert (records(run_dir), Recording(run_dir).index.lost_tail) == (RECORDS[:2], None)


@pytest.mark.parametrize("proof", ["the index", "a checkpoint", "a later segment"])
def test_a_flipped_bit_in_what_was_synced_is_reported_with_its_place_and_hides_no_other_record(run_dir, segment, proof):
    path, offsets = segment
    writer = RecordingWriter(Recording(run_dir))
    if proof == "the index":
        writer.sync()
    elif proof == "a checkpoint":
        writer.append([Record(0, h.checkpoint(3))])
    else:
        writer.begin_segment("next", 0)
    whole = path.read_bytes()
    for place in range(offsets[0], offsets[-1]):
        path.write_bytes(flipped(whole, place))
        number = sum(end <= place for end in offsets[1:])
        with pytest.raises(Damaged, match=f"at byte {offsets[number]}$"):
            records(run_dir)
        recording = Recording(run_dir)
        readable = recording.readable(recording.index.marks("trained"), warn=lambda _: None)
        assert [record for _, record in readable] == RECORDS[:number] + RECORDS[number + 1 :]


def test_a_damaged_header_or_a_missing_segment_is_named(run_dir, segment):
    path, offsets = segment
    whole = path.read_bytes()
    begin(run_dir, "next")
    for place in range(offsets[0]):
        path.write_bytes(flipped(whole, place))
        with pytest.raises(RecordingError, match="not a rollbus recording" if place < len(MAGIC) else "its header"):
            records(run_dir)
    path.unlink()
    with pytest.raises(RecordingError, match=r"000001\.log is missing"):
        records(run_dir)


def test_a_header_that_abandons_what_follows_it_is_damaged(run_dir, segment):
    begin(run_dir, "next", [(BEGINNING, position_of(3))])

    with pytest.raises(RecordingError, match=r"000002\.log is damaged in its header"):
        records(run_dir)


def test_an_index_that_abandons_what_follows_it_hides_no_record(run_dir, segment):
    writer = RecordingWriter(Recording(run_dir))
    writer.recording.index.abandon([(BEGINNING, position_of(2))])
    writer.sync()

    assert records(run_dir) == RECORDS


def test_a_recording_that_is_shorter_than_its_index_says_so(run_dir, segment):
    path, offsets = segment
    RecordingWriter(Recording(run_dir)).sync()
    path.write_bytes(path.read_bytes()[: offsets[1]])

    assert (records(run_dir), Recording(run_dir).index.lost_tail) == (RECORDS[:1], f"{path} has lost its end")


def test_what_the_index_said_of_lost_records_is_gone_from_the_disk_before_writing_goes_on(
    run_dir, segment, monkeypatch
):
    path, offsets = segment
    RecordingWriter(Recording(run_dir)).sync()
    path.write_bytes(path.read_bytes()[: offsets[1]])
    synced = {}
    monkeypatch.setattr("bus.recording.writer.sync", lambda path: synced.update({path: path.read_bytes()}))

    RecordingWriter(Recording(run_dir))

    assert list(synced) == [run_dir.recording_index]
    run_dir.recording_index.write_bytes(synced[run_dir.recording_index])
    assert (Index.load(run_dir).saved_bytes, Index.load(run_dir).lost_tail) == (0, None)


def test_a_step_has_the_engines_of_the_last_report_before_its_manifest(run_dir):
    history, reports = h.History(), [[EngineState("engine", h.weights(step).label)] for step in range(3)]
    history.step(h.finished(0))
    history.add(EnginesReported(engines=reports[0]), EnginesReported(engines=reports[1]))
    history.step(h.finished(1))
    history.add(EnginesReported(engines=reports[2]))
    begin(run_dir).append(Record(0, event) for event in history.events)

    assert [History(run_dir).engines_at(step) for step in (1, 2)] == [[], reports[1]]


@pytest.mark.usefixtures("segment")
def test_abandoned_records_leave_the_history(run_dir):
    second = list(Recording(run_dir).history())[1][0]
    begin(run_dir, "next", [Segments(run_dir).stretch_at(second)]).append(RECORDS[:1])

    assert records(run_dir) == [RECORDS[0], RECORDS[2], RECORDS[0]]


@pytest.mark.usefixtures("segment")
def test_a_header_of_format_1_abandons_records_by_their_numbers(run_dir):
    header = {"format": 1, "epoch": "next", "sequence": 0, "abandoned": [2]}
    Segments(run_dir).path(2).write_bytes(MAGIC + frame(header) + frame(RECORDS[0]))
    expected = [RECORDS[0], RECORDS[2], RECORDS[0]]
    assert (Segments(run_dir).header(2), records(run_dir)) == (Header(**header), expected)

    begin(run_dir, "third").sync()
    assert records(run_dir) == expected


def test_a_later_format_is_refused(run_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bus.recording.segments, "FORMAT", 99)
        begin(run_dir).sync()

    with pytest.raises(RecordingError, match="has format 99"):
        records(run_dir)


def test_a_directory_that_cannot_be_written_is_named(run_dir):
    run_dir.recording.touch()

    with pytest.raises(RunError, match="cannot write to"):
        begin(run_dir)


def record_randomly(run_dir, seed, moves=400):
    """Record a random history as recorders would that sync now and then, are killed in a write, and start again."""
    rng, history, writer = random.Random(seed), h.random_history(seed, moves), begin(run_dir)
    for event in history.events:
        writer.append([Record(0, event)])
        if rng.random() < 0.05:
            writer.sync()
        if rng.random() < 0.02:
            with writer.path.open("ab") as file:
                file.write(frame(Record(0, event))[: rng.choice([0, 20])])
            writer = RecordingWriter(Recording(run_dir))
            if not writer.can_append:
                writer.begin_segment("epoch", 0)
    return history


def contents(index):
    return index.all_marks, index.abandoned, index.progress


@pytest.mark.parametrize("seed", range(8))
def test_the_index_is_the_same_whether_it_is_saved_damaged_cut_or_deleted(run_dir, seed):
    history, rng = record_randomly(run_dir, seed), random.Random(seed)
    saved, expected = run_dir.recording_index.read_bytes(), Index.load(run_dir)
    assert expected.saved_bytes == len(saved)
    assert [record.event for record in records(run_dir)] == history.events

    for place in rng.sample(range(len(saved)), 5):
        for spoilt in flipped(saved, place), saved[:place]:
            run_dir.recording_index.write_bytes(spoilt)
            assert contents(Index.load(run_dir)) == contents(expected)
    writer = RecordingWriter(Recording(run_dir))
    writer.sync()
    run_dir.recording_index.unlink()
    writer.append(RECORDS)
    writer.sync()

    mended = Index.load(run_dir)
    assert (contents(mended), mended.saved_end) == (contents(writer.recording.index), mended.progress.end)


@pytest.mark.parametrize("seed", range(10))
def test_reading_from_the_index_gives_what_reading_everything_gives(run_dir, seed):
    events = record_randomly(run_dir, seed).events
    whole, history = h.History(), History(run_dir)
    drops, results = [], {}
    for event in events:
        if isinstance(event, GroupFinished | GroupDropped) and event.group in whole.ledger.running:
            results[event.group] = event
        whole.add(event)
        if isinstance(event, StepCommitted | DropsCommitted):
            drops += event.drops
        if isinstance(event, StepCommitted):
            assert history.groups_of(event.step) == whole.ledger.steps[event.step].groups
            assert drops_since_rewind(history, event.step) == drops
            dropped = [(each.drop, each.result) for each in fates_in(history, event.step) if each.drop]
            assert dropped == [(drop, results[drop.group]) for drop in drops]
            assert {fate_of(history, each.group).step for each in event.taken} == {event.step}
            drops = []

    assert h.summary(history.recording.ledger()) == h.summary(whole.ledger)
    assert {each.result.group: each.result for each in fates(history)} == results
    assert {group: fate_of(history, group).result for group in results} == results
    assert (history.recording.control().wanted, last_totals(history)) == (whole.ledger.wanted, whole.ledger.totals)


@pytest.mark.parametrize("seed", range(10))
def test_with_any_record_damaged_and_no_index_a_ledger_is_right_or_refused(run_dir, seed):
    history = h.random_history(seed)
    writer = begin(run_dir)
    writer.append(Record(0, event) for event in history.events)
    recording, whole = Recording(run_dir), writer.path.read_bytes()
    checkpoint = recording.checkpoints()[recording.checkpoint_step()].position
    places = [position for position, record in recording.history(stop=checkpoint) if record.event.topic == "opened"]
    writer.begin_segment("next", 0)
    answers = []

    for position in places[:1] + places[-8:]:
        Segments(run_dir).path(1).write_bytes(flipped(whole, segment_and_offset(position)[1]))
        try:
            answers.append(h.summary(Recording(run_dir).ledger()))
        except Damaged:
            continue

    assert answers
    assert all(answer == h.summary(history.ledger) for answer in answers)
