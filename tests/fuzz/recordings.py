"""What the targets of the recording and of its index share."""

import shutil
from functools import partial

import msgspec

from bus.recording.audit import audit
from bus.recording.fates import fate_of, fates, fates_in, last_totals
from bus.recording.frames import frame
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from schemas.errors import RecordingError, RunError
from schemas.events import PauseSet
from schemas.runtime.run_dir import RunDir


def framed(body):
    """A frame with the right checksums around any bytes."""
    return frame(msgspec.Raw(body))


def emptied(directory):
    run_dir = RunDir(directory)
    shutil.rmtree(run_dir.recording, ignore_errors=True)
    run_dir.recording.mkdir()
    return run_dir


def read_and_append(run_dir):
    """Ask what the commands ask of a recording, then record one more event. Return whether nothing was refused."""
    try:
        history = History(run_dir)
    except (RecordingError, RunError):
        return False
    answered = [_is_answered(question) for question in _questions(history)]
    last = Record(0, PauseSet(paused=True), 1)
    writer = RecordingWriter(history.recording)
    if not writer.can_append:
        writer.begin_segment("next", 0)
    start = writer.recording.index.progress.end
    writer.append([last])
    assert [record for _, record in Recording(run_dir).history(start)] == [last]
    return all(answered)


def _questions(history):
    recording = history.recording
    yield from (recording.ledger, recording.control, recording.labels, partial(last_totals, history))
    yield lambda: history.model
    yield lambda: list(fates(history))
    yield lambda: audit(record.event for _, record in recording.history())
    yield partial(fate_of, history, 0)
    for step in history.steps[:1] + history.steps[-1:]:
        for ask in (
            history.trained_in,
            lambda number: list(fates_in(history, number)),
            history.metrics_of,
            history.engines_at,
        ):
            yield partial(ask, step)


def _is_answered(question):
    try:
        question()
    except (RecordingError, RunError):
        return False
    return True
