"""Flipped bytes. The schedule follows each with a restart or a resume, which makes the run read the file."""

import time
from contextlib import suppress

import psutil

from bus.payload_files import PayloadFiles
from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING, Record, Segments, segment_and_offset
from schemas.events import CheckpointSaved, DamageFound, DropsCommitted, GroupFinished, StepCommitted
from tests.chaos.journal import Fault
from tests.chaos.processes import thaw_after


def flip_checkpoint(target, rng):
    """Flip a byte of the newest checkpoint, while no trainer runs."""
    if not (checkpoints := list(target.run_dir.saved_checkpoints().values())):
        return None
    return _flip_in_directory(target, rng, checkpoints[-1], "*")


def flip_weights(target, rng):
    """Flip a byte of new weights. The admin is stopped until a moment later, so that no engine has read them yet."""
    if not (admin := target.process("engine_admin")):
        return None
    with suppress(psutil.NoSuchProcess):
        admin.suspend()
    before = target.newest_weights()
    is_new = target.within(2, lambda: target.newest_weights() not in (before, None))
    thaw_after(admin, 1)
    return _flip_in_directory(target, rng, target.newest_weights(), "*.safetensors") if is_new else None


def flip_payload(target, rng):
    """Flip a byte of a group that is yet to be trained on, while no trainer runs.

    The run need not read it: the group may be dropped, or the sample skipped. Such damage would end up behind a
    checkpoint, where it rightly blocks a replay, so the byte is put back afterwards. Had the run trained on the flipped
    byte, its weights would then differ from the replay's.
    """
    files = PayloadFiles(target.run_dir)
    results = [(position, event) for position, event in _untrained(target.run_dir) if files.is_whole(event.payload)]
    if not results:
        return None
    position, result = rng.choice(results)
    extents = [extent for extent in result.payload.extents if extent.size]
    (extent,) = rng.choices(extents, [extent.size for extent in extents])
    path, offset, mask = files.path(result.payload), extent.offset + rng.randrange(extent.size), rng.randrange(1, 256)
    _flip(path, offset, mask)

    def put_back_and_see_if_given_up():
        _flip(path, offset, mask)
        return not Recording(target.run_dir).index.counts(position) or result.group in _dropped_as_damaged(target)

    return Fault(f"group {result.group}, byte {offset} of {result.payload.name}", put_back_and_see_if_given_up)


def recording_tail(run_dir):
    """The whole records after the last checkpoint's, in the last segment."""
    segments, tail = Segments(run_dir), []
    for found in segments.scan(BEGINNING, segments.end()):
        if segment_and_offset(found.start)[0] < segments.last():
            continue
        if not isinstance(found.content, Record):  # A power cut has ended the history here.
            break
        tail = [] if isinstance(found.content.event, CheckpointSaved) else [*tail, found]
    return tail


def flip_recording(target, rng):
    """Flip a byte of the recording's tail, in a run that is down."""
    segments, tail = Segments(target.run_dir), recording_tail(target.run_dir)
    if not tail:
        return None
    found = rng.choice(tail)
    segment, offset = segment_and_offset(rng.randrange(found.start, found.end))
    _flip(segments.path(segment), offset, rng.randrange(1, 256))
    return Fault(f"byte {offset} of {segments.path(segment).name}, in a {type(found.content.event).__name__}")


def flip_index(target, rng):
    """Flip a byte of the recording's index, in a run that is down."""
    path = target.run_dir.recording_index
    if not (path.exists() and path.stat().st_size):
        return None
    offset = rng.randrange(path.stat().st_size)
    _flip(path, offset, rng.randrange(1, 256))
    return Fault(f"byte {offset} of {path.stat().st_size}")


def reported_damage(run_dir, since=0):
    """The paths that the run has reported as damaged, also in records that were abandoned later."""
    segments = Segments(run_dir)
    records = [found.content for found in segments.scan(BEGINNING, segments.end()) if isinstance(found.content, Record)]
    events = [record.event for record in records if record.time >= since]
    return {run_dir.inside(event.path) for event in events if isinstance(event, DamageFound)}


def _flip_in_directory(target, rng, directory, pattern):
    """Flip a byte of one of the files. That has struck if the run then reports the directory."""
    began = time.time()
    target.damaged.add(directory)
    try:
        path = rng.choice(sorted(path for path in directory.glob(pattern) if path.stat().st_size))
        offset = rng.randrange(path.stat().st_size)
        _flip(path, offset, rng.randrange(1, 256))
    except (FileNotFoundError, IndexError):  # The directory has just been deleted.
        return None
    what = f"byte {offset} of {target.run_dir.relative(path)}"
    return Fault(what, lambda: directory in reported_damage(target.run_dir, since=began))


def _untrained(run_dir):
    """The first result, with its position, of each group that is neither dropped nor trained by the last checkpoint."""
    recording, results, settled = Recording(run_dir), {}, set()
    checkpoint_step = recording.checkpoint_step()
    for position, record in recording.since_step(checkpoint_step):
        match event := record.event:
            case GroupFinished():
                results.setdefault(event.group, (position, event))
            case StepCommitted() | DropsCommitted():
                settled.update(drop.group for drop in event.drops)
                if isinstance(event, StepCommitted) and event.step <= checkpoint_step:
                    settled.update(taken.group for taken in event.taken)
    return [result for group, result in results.items() if group not in settled]


def _dropped_as_damaged(target):
    events = [record.event for _, record in Recording(target.run_dir).history()]
    drops = [drop for event in events if isinstance(event, StepCommitted | DropsCommitted) for drop in event.drops]
    return {drop.group for drop in drops if drop.reason == "payload_lost"}


def _flip(path, offset, mask):
    with path.open("r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ mask]))
