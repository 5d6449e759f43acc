"""The rows of the table of groups."""

import threading

from cachetools import LRUCache

from bus.recording.history import History
from deploy.inspection.views import Json
from deploy.viewer.query import Query, fate_name, sampled_tokens
from deploy.viewer.reader import RolloutReader
from deploy.viewer.search import Match
from schemas.errors import PayloadError
from schemas.events import GroupFinished

_PREVIEW_CHARACTERS = 160
_PREVIEWS_KEPT = 1000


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


class Previews:
    """The text of rows. The page asks for the same rows again and again as a search goes on, and a group may be large."""

    def __init__(self, reader: RolloutReader) -> None:
        self._reader = reader
        self._lock = threading.Lock()
        self._known: LRUCache[tuple[int, int], Json] = LRUCache(_PREVIEWS_KEPT)

    def of(self, history: History, match: Match) -> Json:
        """The start of a group's question and expected answer, and the end of the reply of its best matching rollout."""
        fate, rollout = match.fate, _best_rollout(match)
        with self._lock:
            if known := self._known.get((fate.position, rollout)):
                return known
        task = self._reader.task_of_group(history, fate)
        preview = {"shown": rollout, "prompt": _start_of(task.prompt or ""), "answer": _start_of(task.answer or "")}
        try:
            transcript = self._reader.transcript_of(history, fate.result, rollout)
        except (PayloadError, IndexError):  # The group's own page says why it has no text, which may yet arrive.
            return preview | {"reply": ""}
        samples = self._reader.conversations.read(transcript, cut=False) or [[]]
        preview["prompt"] = _start_of(_last_question(samples[0])) or preview["prompt"]
        preview["reply"] = _end_of(_last_reply(samples[-1]))
        with self._lock:
            self._known[fate.position, rollout] = preview
        return preview


def _best_rollout(match: Match) -> int:
    if isinstance(result := match.fate.result, GroupFinished):
        return max(match.rollouts, key=lambda number: result.rollouts[number].reward, default=0)
    return match.rollouts[0] if match.rollouts else 0


def _last_reply(messages: list[Json]) -> str:
    replies: list[str] = [each["text"] or each["reasoning"] for each in messages if each.get("sampled")]
    return replies[-1] if replies else ""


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


def _end_of(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTERS else "…" + text[-_PREVIEW_CHARACTERS:]
