"""`checkpoint.keep_every`."""

import shutil

import pytest

from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from consumers.recorder.trimming import Retention
from schemas.events import CheckpointSaved


@pytest.mark.parametrize(
    ("keep_every", "kept"),
    [(None, [22, 24]), (8, [8, 16, 22, 24]), (7, [7, 14, 22, 24]), (9, [10, 18, 22, 24])],
)
def test_the_first_checkpoint_from_each_multiple_on_stays_beside_the_latest(run_dir, keep_every, kept):
    writer = RecordingWriter(Recording(run_dir)).begin_segment("", 0)
    retention = Retention(writer.recording, None, 2, keep_every)

    for step in sorted([7, *range(2, 25, 2)]):  # That of step 7 was asked for.
        run_dir.checkpoint(step).mkdir(parents=True)
        writer.append([Record(0, CheckpointSaved(step=step, path=run_dir.relative(run_dir.checkpoint(step))))])
        for path in retention.needless_checkpoints(step):
            shutil.rmtree(path)

    assert list(run_dir.saved_checkpoints()) == kept
