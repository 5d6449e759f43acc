"""Showing a group that a worker dropped: its task, and what its rollouts had said so far."""

from collections.abc import Iterator
from typing import Any

import msgspec

from bus.payload_files import PayloadFiles
from schemas.dropped_payload import MAX_DROPPED_BYTES, DroppedGroup, decode_dropped
from schemas.errors import PayloadError
from schemas.events import GroupDropped
from schemas.runtime.escaping import spell_out_controls


def dropped_view(files: PayloadFiles, drop: GroupDropped, *, superseded: bool = False) -> dict[str, Any]:
    """Return a drop as JSON. It has the same keys without a payload, and `missing` then says why there is none."""
    try:
        kept, missing = read_dropped(files, drop), None
    except PayloadError as error:
        kept, missing = DroppedGroup(), str(error)
    named = {"group": drop.group, "env": drop.env, "task": drop.task, "reason": drop.reason, "detail": drop.detail}
    return {**named, "engines": drop.engines, "superseded": superseded, **msgspec.to_builtins(kept), "missing": missing}


def dropped_lines(view: dict[str, Any]) -> Iterator[str]:
    """Return the lines of a `dropped_view`, with control characters spelt out."""
    return map(spell_out_controls, _lines(view))


def read_dropped(files: PayloadFiles, drop: GroupDropped) -> DroppedGroup:
    """Raises `PayloadError`."""
    if drop.payload is None:
        raise PayloadError("none were recorded")
    if len(drop.payload.extents) != 1 or drop.payload.size > MAX_DROPPED_BYTES:
        raise PayloadError(f"the payload {drop.payload.name} is not that of a dropped group")
    return decode_dropped(files.read(drop.payload, 0).tobytes())


def _lines(view: dict[str, Any]) -> Iterator[str]:
    yield f"group {view['group']}  {view['env']} task {view['task']}  dropped as {view['reason']}: {view['detail']}"
    if view["superseded"]:
        yield "  superseded: the run has since gone back to before this group"
    if view["engines"]:
        yield f"  answered by {', '.join(view['engines'])}"
    if view["missing"]:
        yield f"  no task or transcripts: {view['missing']}"
        return
    yield from (f"  {name}: {view[name]!r}" for name in ("prompt", "answer", "fields") if view[name] not in (None, {}))
    yield from (f"  {line}" for line in view["stack"].splitlines())
    for number, transcript in enumerate(view["transcripts"]):
        yield f"group {view['group']} rollout {number}, so far"
        for index, passage in enumerate(transcript):
            source = f"sampled from {passage['weights']}" if passage["weights"] else "given"
            anew = ", as a new history" if index and passage["starts_sample"] else ""
            yield f"  {source}{anew}: {passage['text']!r}"
    if view["cut"]:
        yield f"some of this was left out, since a dropped group keeps at most {MAX_DROPPED_BYTES >> 10} KiB"
