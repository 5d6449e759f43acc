"""Finding the prompt, answer and fields of a task that a recording names by its index.

They come from the environment as it loads today, so each is checked before it is shown:

- against the checksums in the run directory, where a fork also keeps those of its ancestors' tasks;
- where there are none, against the recorded text, which must hold the prompt.

What fails its check is None, with one warning for each environment and cause.
"""

import json
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from cachetools import LRUCache

from bus.recording.evaluations import TaskResult
from bus.recording.reader import Recording, Warn
from deploy.forking.lineage import identity_holder
from deploy.inspection.task_periods import find_periods, section_of
from deploy.startup.identity import Identity, read_identity
from deploy.startup.task_digests import PARTS, UNREAD, Digests, digest_tasks, summary
from producers.envs.api import Task
from producers.envs.loading import load_environment
from producers.envs.plain_values import as_json, fields_as_json
from producers.envs.tasks import read_tasks
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig
from schemas.errors import RollbusError
from schemas.events import Evaluated
from schemas.runtime.run_dir import RunDir

if TYPE_CHECKING:
    from tokenizers import Tokenizer

GivenText = Callable[[], str | None]
"""Returns the text that one of the task's rollouts began with, if there is any."""
_CACHED_CHARACTERS = 16 << 20
_SENDS_ITS_PROMPT = "prompts", "reasoning_gym"


class TaskText(NamedTuple):
    """A prompt or an answer is its own text, or the JSON of any other value. The fields are JSON."""

    prompt: str | None = None
    answer: str | None = None
    fields: str | None = None

    @classmethod
    def of(cls, prompt: object, answer: object, fields: object) -> "TaskText":
        return cls(_as_text(prompt), _as_text(answer), None if fields is None else _as_json_text(fields))

    @property
    def characters(self) -> int:
        return sum(len(part or "") for part in self)


class TaskLookup:
    """Loads an environment when its first task is asked for."""

    def __init__(self, run_dir: RunDir, tokenizer: "Tokenizer | None", warn: Warn) -> None:
        recording = Recording(run_dir)
        self._run_dir = run_dir
        self._tokenizer = tokenizer
        self._warn = cache(warn)  # So each message is given once.
        self._periods = find_periods(recording)
        self._first_groups = [period.first_group for period in self._periods]
        self._evaluated_at = {mark.step: mark.position for mark in recording.index.marks(Evaluated.topic)}
        self._table = cache(self._find_table)
        self._identity = cache(self._read_identity)

    def of_group(self, env: str, task: int, group: int, given: GivenText) -> TaskText:
        period = bisect_right(self._first_groups, group) - 1
        return self._table(period, f"env.{env}").find(task, given)

    def of_evaluation(self, result: TaskResult, step: int, given: GivenText) -> TaskText:
        """The evaluation has recorded the answer itself, so that is never missing."""
        position = self._evaluated_at.get(step, sys.maxsize)
        period = bisect_right(self._periods, position, key=lambda each: each.position) - 1
        is_separate = result.env in self._periods[period].config.eval.env
        table = self._table(period, f"eval.env.{result.env}" if is_separate else f"env.{result.env}")
        # A resume may change an `eval.env`, and replaces its checksums. A fork at step 0 keeps none of its parent's.
        is_covered = not is_separate and (step > 0 or period == len(self._periods) - 1)
        return table.find_evaluated(result, given, is_covered=is_covered)._replace(answer=_as_text(result.answer))

    def _find_table(self, number: int, key: str) -> "_Table":
        """The tasks of the section `key` in the period `number`."""
        period, later = self._periods[number], self._periods[number + 1 :]
        checksums = self._checksums(number, key)
        if later and checksums and checksums == self._checksums(number + 1, key):
            return self._table(number + 1, key)
        name = f"{key} through step {later[0].after_step}" if later else key
        table = _Table(name, self._tokenizer, self._warn)
        problems = []
        # The files of an earlier period may have moved, and then only the present config says where to.
        for config in [period.config, self._periods[-1].config] if later else [period.config]:
            try:
                table.settings, table.tasks = _load_tasks(config, key)
                table.digests = _stored_digests(self._identity(number), key, table) if checksums else None
                return table
            except Exception as error:  # An environment is the user's code, and `datasets` has errors of its own.
                table.tasks = []
                problems.append(str(error) if isinstance(error, RollbusError) else f"{type(error).__name__}: {error}")
        self._warn(f"the tasks of {name} cannot be loaded, so their prompts and fields are left out: {problems[0]}")
        return table

    def _checksums(self, number: int, key: str) -> list[str] | None:
        """The checksum of all of a section's prompts, that of its answers, and that of its fields."""
        settings, keys = self._identity(number).settings, [f"{key}.{part}" for part in PARTS]
        return [settings[each] for each in keys] if all(each in settings for each in keys) else None

    def _read_identity(self, number: int) -> Identity:
        later = self._periods[number + 1 :]
        holder = identity_holder(self._run_dir, later[0].after_step) if later else self._run_dir
        if later and later[0].after_step and holder.path == self._run_dir.path:
            return Identity({})  # The lineage was deleted, and the fork's own identity says nothing of its parent.
        try:
            return read_identity(holder)
        except RollbusError:
            self._warn(f"{holder.identity} is damaged")
            return Identity({})


class _Table:
    """The tasks of one environment, over periods in which they stay the same."""

    def __init__(self, name: str, tokenizer: "Tokenizer | None", warn: Warn) -> None:
        self.settings = EnvConfig()
        self.tasks: Sequence[Task] = []
        self.digests: dict[str, Digests] | None = None
        """By part, what the run has recorded of each task."""
        self._name, self._tokenizer, self._warn = name, tokenizer, warn
        self._found: LRUCache[int, TaskText] = LRUCache(_CACHED_CHARACTERS, lambda text: text.characters + 200)

    def find(self, index: int, given: GivenText) -> TaskText:
        if (text := self._found.get(index)) is None:
            task = self._task(index)
            if task is None or (self.digests is None and not self._was_asked(task, given())):
                return TaskText()
            text = self._checked(index, task)
            if text.characters < _CACHED_CHARACTERS // 2:
                self._found[index] = text
        return text

    def find_evaluated(self, result: TaskResult, given: GivenText, *, is_covered: bool) -> TaskText:
        """Unless the evaluation `is_covered` by the checksums, they may be those of tasks that came later."""
        if (task := self._task(result.task)) is None:
            return TaskText()
        if as_json(getattr(task, "answer", None)) != result.answer:
            self._warn(f"some tasks of {self._name} have other answers than when they were evaluated, and are left out")
            return TaskText()
        has_the_prompt = self.settings.type in _SENDS_ITS_PROMPT and result.failed is None
        needs_text = self.digests is None or (has_the_prompt and not is_covered)
        if needs_text and not self._was_asked(task, given()):
            return TaskText()
        return self._checked(result.task, task)

    def as_digested(self, task: Task) -> Task:
        """A task of `verifiers` has ids that may be random, so the run's identity covers only its prompt."""
        return Task(task.prompt) if self.settings.type == "verifiers" else task

    def _task(self, index: int) -> Task | None:
        if not len(self.tasks):
            return None
        try:
            return self.tasks[index]
        except Exception as error:  # An environment may load a task only when it is asked for.
            self._warn(f"some tasks of {self._name} are gone or unreadable ({type(error).__name__}), and are left out")
            return None

    def _was_asked(self, task: Task, given: str | None) -> bool:
        pieces = list(_prompt_texts(task.prompt))
        if given is not None and pieces and all(piece in given or self._as_decoded(piece) in given for piece in pieces):
            return True
        self._warn(f"some tasks of {self._name} are left out, because no recorded text shows that they are the run's")
        return False

    def _as_decoded(self, text: str) -> str:
        """What the tokenizer makes of `text`, which it may normalise."""
        if self._tokenizer is None:
            return text
        ids = self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids
        return str(self._tokenizer.decode(ids, skip_special_tokens=False)).strip() or text

    def _checked(self, index: int, task: Task) -> TaskText:
        text = TaskText.of(task.prompt, getattr(task, "answer", None), getattr(task, "fields", None))
        if self.digests is None:
            self._warn(
                f"the run has no checksums of the tasks of {self._name}. Their prompts are checked against the "
                "recorded text, and their other fields are taken to be unchanged"
            )
            return text
        now, was = digest_tasks([self.as_digested(task)]), self.digests
        prompt, answer, fields = (index < len(was[part]) and was[part][index] == now[part][0] for part in PARTS)
        if not (prompt and answer and fields):
            self._warn(f"some tasks of {self._name} have changed since the run, and what has changed is left out")
        if not prompt:
            return TaskText()
        return TaskText(text.prompt, text.answer if answer else None, text.fields if fields else None)


def _load_tasks(config: RunConfig, key: str) -> tuple[EnvConfig, Sequence[Task]]:
    if (settings := section_of(config, key)) is None:
        raise RollbusError(f"the run's config has no [{key}]")
    with redirect_stdout(sys.stderr):  # What the user's code prints must not land in a command's JSON.
        if settings.type == "prompts":  # Its reward is not needed, and may be long gone.
            return settings, [task for _, task in read_tasks(settings, key=key, needs_answer=False)]
        return settings, load_environment(key, settings, config.rollouts, config.seed).tasks


def _stored_digests(identity: Identity, key: str, table: _Table) -> dict[str, Digests]:
    keys = {part: f"{key}.{part}" for part in PARTS}
    if all(each in identity.digests for each in keys.values()):
        return {part: identity.digests[each] for part, each in keys.items()}
    # Only the checksum of all tasks is left, so a part is right in every task or in none.
    now = digest_tasks([table.as_digested(task) for task in table.tasks])
    return {
        part: now[part] if summary(now[part]) == identity.settings[each] else np.full_like(now[part], UNREAD)
        for part, each in keys.items()
    }


def _prompt_texts(prompt: Any) -> Iterator[str]:
    """The texts that any chat template keeps of a prompt: itself, or what the user says in its messages."""
    if isinstance(prompt, str):
        yield prompt.strip()
        return
    for message in as_json(prompt) or []:
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content")
            parts = content if isinstance(content, list) else [{"text": content}]
            yield from (str(part.get("text")).strip() for part in parts if isinstance(part, dict))


def _as_text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else _as_json_text(value)


def _as_json_text(value: object) -> str:
    """NaN becomes null, and an object that JSON cannot hold becomes its `repr`."""
    try:
        return msgspec.json.encode(value, enc_hook=as_json).decode()
    except Exception:  # Such as a lone surrogate, which the slower module takes.
        return json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))


def _plain(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=as_json), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError):  # A cycle, or a key that is neither text nor a number.
        return fields_as_json(value)
