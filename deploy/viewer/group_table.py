"""The rows of the table of groups."""

from contextlib import suppress

from bus.recording.history import History
from deploy.inspection.views import Json
from deploy.viewer.query import Query, fate_name, sampled_tokens
from deploy.viewer.reader import RolloutReader
from deploy.viewer.search import Match
from schemas.errors import PayloadError
from schemas.events import GroupFinished

_PREVIEW_CHARACTERS = 160


def group_row(match: Match, query: Query) -> Json:
    """Describe a group from its events alone."""
    fate, result = match.fate, match.fate.result
    row: Json = {
        "step": fate.step,
        "group": result.group,
        "env": result.env,
        "task": result.task,
        "fate": fate_name(fate),
        "detail": _start_of(fate.drop.detail) if fate.drop else "",
        "matching": match.rollouts,
        "reward": query.mean_reward(fate, match.rollouts),
        "rewards": [],
        "length": None,
        "finish": [],
    }
    if isinstance(result, GroupFinished):
        matching = [result.rollouts[number] for number in match.rollouts]
        row["rewards"] = [query.reward_of(result, number) for number in range(len(result.rollouts))]
        row["length"] = max(map(sampled_tokens, matching), default=None)
        row["finish"] = sorted({rollout.finish_reason for rollout in matching})
    return row


def preview(history: History, reader: RolloutReader, match: Match) -> Json:
    """The start of a group's question and expected answer, and the end of the reply of its best matching rollout."""
    result = match.fate.result
    rows = reader.rows_of_group(history, match.fate)
    number = match.rollouts[0] if match.rollouts else 0
    if isinstance(result, GroupFinished):
        number = max(match.rollouts, key=lambda each: result.rollouts[each].reward, default=0)
    question, reply = rows.prompt or "", ""
    with suppress(PayloadError, IndexError):  # The group's own page says why it has no text.
        samples = reader.conversations.read(reader.transcript_of(history, result, number), cut=False)
        question = _last_question(samples[0]) or question
        replies = [message for message in samples[-1] if message.get("sampled")]
        reply = replies[-1]["text"] or replies[-1]["reasoning"]
    return {
        "shown": number,
        "prompt": _start_of(question),
        "answer": _start_of(rows.answer or ""),
        "reply": reply if len(reply) <= _PREVIEW_CHARACTERS else "…" + reply[-_PREVIEW_CHARACTERS:],
    }


def _last_question(messages: list[Json]) -> str:
    """What the user said last before the model's first turn."""
    question = ""
    for message in messages:
        if message.get("sampled"):
            break
        if message["role"] in ("user", "given"):
            question = message["text"]
    return question


def _start_of(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTERS else text[:_PREVIEW_CHARACTERS] + "…"
