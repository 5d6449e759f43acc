"""The text of a run's rollouts and tasks. The tokenizer and the tasks are loaded when they are first needed."""

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache, cached

from bus.recording.evaluations import TaskResult
from bus.recording.fates import Fate
from bus.recording.history import History, StoredSample
from bus.recording.reader import Warn
from deploy.inspection.dropped import read_dropped
from deploy.inspection.rows import GroupRows, RowMaker, has_valid_tokens
from deploy.inspection.task_lookup import TaskLookup, TaskText
from deploy.viewer.conversation import ConversationReader
from producers.chat.formats import FORMATS
from producers.rollouts.template import Template
from schemas.columns import LOGPROBS, TOKENS, Ragged, dense
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.dropped_payload import Passage
from schemas.errors import PayloadError, RollbusError
from schemas.events import Evaluated, GroupDropped, GroupFinished
from schemas.runtime.run_dir import RunDir

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class _Chat(NamedTuple):
    tokenizer: "Tokenizer | None"
    conversations: ConversationReader


class RolloutReader:
    """Any thread may use it."""

    def __init__(self, run_dir: RunDir, warn: Warn, *, loads_tasks: bool) -> None:
        self._run_dir, self._warn, self._loads_tasks = run_dir, warn, loads_tasks
        self._tasks_lock = threading.Lock()

    @property
    def tokenizer(self) -> "Tokenizer | None":
        return self._chat.tokenizer

    @property
    def conversations(self) -> ConversationReader:
        return self._chat.conversations

    def rows_of_group(self, history: History, fate: Fate) -> GroupRows:
        with self._tasks_lock:
            return self._rows.of_group(history, fate)

    def task_of_group(self, history: History, fate: Fate) -> TaskText:
        with self._tasks_lock:
            return self._rows.task_of_group(history, fate)

    def rows_of_result(self, summary: Evaluated, result: TaskResult) -> GroupRows:
        with self._tasks_lock:
            return self._rows.of_result(summary, result)

    def transcripts(self, history: History, result: GroupFinished | GroupDropped) -> list[list[Passage]]:
        """Read what each of a group's rollouts was given and sampled. Raises `PayloadError`."""
        if isinstance(result, GroupDropped):
            return read_dropped(history.files, result).transcripts if result.payload else []
        return [self.transcript(samples) for samples in read_samples(history, result)]

    def transcript_of(self, history: History, result: GroupFinished | GroupDropped, rollout: int) -> list[Passage]:
        """One of `transcripts`."""
        if isinstance(result, GroupDropped):
            return self.transcripts(history, result)[rollout]
        return self.transcript(read_samples(history, result)[rollout])

    def transcript(self, samples: Sequence[StoredSample]) -> list[Passage]:
        """Decode one rollout. A turn that several versions of the weights sampled is one passage."""
        passages = []
        for stored in samples:
            tokens: list[int] = dense(stored.columns, TOKENS).tolist()
            cuts: list[tuple[int, int, str | None]] = []
            position = 0
            for span in stored.sample.sampled:
                if cuts and span.start == position:
                    cuts[-1] = cuts[-1][0], span.end, cuts[-1][2]
                else:
                    cuts += [(position, span.start, None), (span.start, span.end, span.label)]
                position = span.end
            if position < len(tokens):
                cuts.append((position, len(tokens), None))
            for number, (start, end, label) in enumerate(cuts):
                passages.append(Passage(self._decode(tokens[start:end]), label, starts_sample=number == 0))
        return passages

    def _decode(self, tokens: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))

    @cached_property
    def _chat(self) -> _Chat:
        try:
            return _load_chat(load_config(self._run_dir.config))
        except RollbusError as error:
            self._warn(f"showing token ids and no text: {error}")
            return _Chat(None, ConversationReader(FORMATS["plain"], ()))

    @cached_property
    def _rows(self) -> RowMaker:
        tasks = None
        try:
            tasks = TaskLookup(self._run_dir, self.tokenizer, self._warn) if self._loads_tasks else None
        except RollbusError as error:
            self._warn(f"leaving out the tasks' answers and fields: {error}")
        return RowMaker(self._run_dir, self._warn, self.tokenizer, tasks)


def read_samples(history: History, group: GroupFinished) -> list[list[StoredSample]]:
    """`History.samples`, which also raises `PayloadError` for a group that is too malformed to be shown."""
    if not group.payload.extents:
        raise PayloadError(f"group {group.group} has an empty payload")
    rollouts = history.samples(group)
    for stored in chain.from_iterable(rollouts):
        if not has_valid_tokens(stored.columns):
            raise PayloadError(f"group {group.group} has no valid tokens")
        logprobs = stored.columns.get(LOGPROBS.name)
        if logprobs is None or isinstance(logprobs, Ragged):
            raise PayloadError(f"group {group.group} has no valid logprobs")
    return rollouts


def _chat_settings(config: RunConfig) -> str:
    return repr((config.model.source, config.sampling.chat_template_args, config.sampling.reply_format))


@cached(LRUCache(4), key=_chat_settings, lock=threading.Lock())
def _load_chat(config: RunConfig) -> _Chat:
    """Runs of one model share its tokenizer. A parser of the user's is not run: the template's own format stands in."""
    sampling = config.sampling
    reply_format = sampling.reply_format if sampling.reply_format in FORMATS else "auto"
    template = Template(config.model.without_missing_snapshot(), sampling.chat_template_args, reply_format)
    conversations = ConversationReader(template.format, list(template.special_tokens.values()))
    return _Chat(template.backend_tokenizer, conversations)
