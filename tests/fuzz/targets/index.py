"""The index of a sound recording. Each part is the body of one of its frames, which gets a new checksum."""

import tempfile
from functools import cache
from pathlib import Path

from bus.recording.frames import read_frame
from bus.recording.index import MAGIC, Index
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from tests.bus.histories import random_history
from tests.fuzz.recordings import emptied, framed, read_and_append


@cache
def _recorded():
    """The segments of one recording by their names, and the bodies of its index."""
    events = random_history(3, moves=60).events
    with tempfile.TemporaryDirectory() as directory:
        run_dir = emptied(Path(directory))
        writer = RecordingWriter(Recording(run_dir))
        for start in range(0, len(events), 10):
            if start % 20 == 0:
                writer.begin_segment("epoch", start)
            writer.append(Record(0, event) for event in events[start : start + 10])
            writer.sync()
        with run_dir.recording_index.open("rb") as file:
            file.seek(len(MAGIC))
            bodies = list(iter(lambda: read_frame(file), None))
        return {path.name: path.read_bytes() for path in run_dir.recording.glob("*.log")}, bodies


def seeds():
    _, bodies = _recorded()
    return [bodies, bodies[:1]]


def check(parts, directory):
    run_dir = emptied(directory)
    for name, content in _recorded()[0].items():
        (run_dir.recording / name).write_bytes(content)
    size = run_dir.recording_index.write_bytes(MAGIC + b"".join(map(framed, parts)))
    is_taken_whole = Index.load(run_dir).saved_bytes == size
    return read_and_append(run_dir) and is_taken_whole
