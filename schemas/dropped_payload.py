"""The payload of a dropped group: its task, and what its rollouts had said so far.

It has one extent, which is a `DroppedGroup` as JSON in UTF-8, of at most `MAX_DROPPED_BYTES`. Whatever is too long for
that loses its middle, and a note stands in its place.
"""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from schemas.errors import PayloadError

MAX_DROPPED_BYTES = 256 << 10
MAX_DROPPED_ROLLOUTS = 64
"""Of a larger group, only the first rollouts are kept."""


class Passage(Struct, frozen=True):
    """A stretch of a transcript, as the model saw or wrote it, with the chat template's markers."""

    text: str
    weights: str | None = None
    """The label of the weights that sampled it. None for text that the model was given."""
    starts_sample: bool = False
    """Whether the model saw nothing before it: it begins the rollout, or the history was rewritten."""


class DroppedGroup(Struct, frozen=True, kw_only=True):
    prompt: Any = None
    """Like `answer` and `fields`, a JSON value. One that had to be cut is the text of its JSON."""
    answer: Any = None
    fields: Any = None
    transcripts: list[list[Passage]] = []
    """One for each rollout that had begun. It ends with given text if the model had not yet replied to that."""
    stack: str = ""
    """Where the environment raised, blocked or crashed, if that is known."""
    cut: bool = False
    """Whether anything was left out."""


def encode_dropped(group: DroppedGroup) -> bytes:
    """Encode `group`, cutting its longest parts until it fits. Its text need not be valid Unicode."""
    characters = MAX_DROPPED_BYTES
    while len(data := _encode(_cut_to(group, characters))) > MAX_DROPPED_BYTES:
        characters = characters * 2 // 3
    return data


def decode_dropped(data: bytes) -> DroppedGroup:
    """Raises `PayloadError` if `data` is not of this layout."""
    if len(data) > MAX_DROPPED_BYTES:
        raise PayloadError(f"a dropped group's payload has {len(data)} bytes, and the limit is {MAX_DROPPED_BYTES}")
    try:
        return msgspec.json.decode(data, type=DroppedGroup)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PayloadError(f"a dropped group's payload cannot be read: {error}") from None


def _encode(group: DroppedGroup) -> bytes:
    return _as_text(msgspec.to_builtins(group)).encode(errors="replace")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _cut_to(group: DroppedGroup, characters: int) -> DroppedGroup:
    """Cut each part of the task, each transcript and the stack to about `characters`."""
    shorter = DroppedGroup(
        prompt=_cut_value(group.prompt, characters),
        answer=_cut_value(group.answer, characters),
        fields=_cut_value(group.fields, characters),
        transcripts=[_cut_transcript(each, characters) for each in group.transcripts[:MAX_DROPPED_ROLLOUTS]],
        stack=_cut_value(group.stack, characters),
        cut=group.cut,
    )
    return msgspec.structs.replace(shorter, cut=group.cut or shorter != group)


def _cut_value(value: Any, characters: int) -> Any:
    text, half = _as_text(value), characters // 2
    if len(text) <= characters:
        return value
    return text[:half] + _note(len(text) - 2 * half) + text[len(text) - half :]


def _cut_transcript(passages: list[Passage], characters: int) -> list[Passage]:
    total, half = sum(len(passage.text) for passage in passages), characters // 2
    if total <= characters:
        return passages
    return [*_between(passages, 0, half), Passage(_note(total - 2 * half)), *_between(passages, total - half, total)]


def _between(passages: Sequence[Passage], start: int, end: int) -> list[Passage]:
    """Return the transcript's characters from `start` to `end`."""
    kept, position = [], 0
    for passage in passages:
        if text := passage.text[max(start - position, 0) : max(end - position, 0)]:
            kept.append(Passage(text, passage.weights, passage.starts_sample and position >= start))
        position += len(passage.text)
    return kept


def _note(characters: int) -> str:
    return f"[... {characters} characters left out ...]"
