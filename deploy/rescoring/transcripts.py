"""The turns of a group's rollouts, read from its payload."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from bus.payload_files import PayloadFiles
from schemas import columns
from schemas.dropped_payload import Passage, decode_dropped
from schemas.errors import PayloadError
from schemas.events import GroupDropped, GroupFinished, Rollout, Span
from schemas.group_payload import decode_columns


@dataclass(slots=True)
class RecordedTurn:
    prompt: list[int]
    reply: list[int]
    finish_reason: str | None = None
    """It is recorded only for the last turn of a finished rollout."""


Transcript = list[RecordedTurn]


def read_transcripts(
    files: PayloadFiles, group: GroupFinished | GroupDropped, tokenizer: Tokenizer
) -> list[Transcript]:
    """Return each rollout's turns. Raises `PayloadError`.

    A group that a worker dropped has text and no ids, so that is encoded again. Its rollouts may be unfinished, and it
    has none if its text was cut to fit.
    """
    if isinstance(group, GroupFinished):
        return _finished_transcripts(files, group)
    if group.payload is None:
        return []
    dropped = decode_dropped(files.read(group.payload, 0).tobytes())
    return [] if dropped.cut else [_encoded(passages, tokenizer) for passages in dropped.transcripts]


def _finished_transcripts(files: PayloadFiles, group: GroupFinished) -> list[Transcript]:
    tokens = columns.dense(decode_columns(group, files.read(group.payload, 0)), columns.TOKENS).tolist()
    counts = group.metrics.get("turns") or [None] * len(group.rollouts)
    transcripts, offset = [], 0
    for rollout, count in zip(group.rollouts, counts, strict=True):
        turns, span_is_turn = [], count == _count_spans(rollout)
        for sample in rollout.samples:
            for start, end in _replies(sample.sampled, span_is_turn):
                turns.append(RecordedTurn(tokens[offset : offset + start], tokens[offset + start : offset + end]))
            offset += sample.length
        if not turns:
            raise PayloadError(f"a rollout of group {group.group} has no sampled token")
        turns[-1].finish_reason = rollout.finish_reason
        transcripts.append(turns)
    return transcripts


def _count_spans(rollout: Rollout) -> int:
    return sum([len(sample.sampled) for sample in rollout.samples])


def _replies(spans: list[Span], span_is_turn: bool) -> list[tuple[int, int]]:
    """Join the spans that new weights or an abort cut a reply into.

    A turn that continues the last reply leaves no gap either. Only the count of turns tells that apart.
    """
    replies: list[tuple[int, int]] = []
    for span in spans:
        if replies and replies[-1][1] == span.start and not span_is_turn:
            replies[-1] = (replies[-1][0], span.end)
        else:
            replies.append((span.start, span.end))
    return replies


def _encoded(passages: list[Passage], tokenizer: Tokenizer) -> Transcript:
    turns: Transcript = []
    tokens: list[int] = []
    was_sampled = False
    for passage in passages:
        if passage.starts_sample:
            tokens = []
        ids = tokenizer.encode(passage.text, add_special_tokens=False).ids
        if passage.weights and was_sampled:
            turns[-1].reply += ids
        elif passage.weights:
            turns.append(RecordedTurn(tokens, ids))
        tokens, was_sampled = tokens + ids, passage.weights is not None
    return turns
