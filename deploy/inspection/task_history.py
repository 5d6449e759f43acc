"""What `rollbus inspect --task` shows: every attempt at one task, in training and in evaluations."""

import math
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bus.recording.evaluations import TaskResult, read_results, read_summaries
from bus.recording.fates import Fate, fates
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.long_reads import rare_collections
from deploy.inspection.rows import GroupRows, RowMaker
from deploy.inspection.task_lookup import TaskText
from deploy.inspection.task_periods import find_periods
from deploy.inspection.text import on_engines
from deploy.inspection.views import Json
from schemas.errors import RecordingError, RunError
from schemas.events import SUPERSEDED, Evaluated, Rewound

_CHARACTERS_SHOWN = 300


class _Attempt(NamedTuple):
    view: Json
    text: TaskText


def task_view(history: History, env: str | None, task: int, warn: Warn) -> Json:
    """Follow a task through the whole recording. `attempts` is in the order of steps, and the pending come last.

    The prompt and the answer are the latest. An attempt from before a fork changed them has its own in `task_then`.
    """
    env, is_evaluated_apart = _choose_env(history, env)
    maker = RowMaker.of_run(history.run_dir, warn)
    with rare_collections():
        own = (fate for fate in fates(history) if fate.result.task == task and fate.result.env == env)
        attempts = [_group_attempt(history, maker, fate) for fate in own]
    if not (attempts and is_evaluated_apart):
        attempts += (_attempt(maker.of_result(*each)) for each in _evaluations(history, env, task, warn))
    if not attempts:
        raise RunError(f"the run has neither sampled nor evaluated task {task} of {env}")
    attempts.sort(key=lambda each: _place(each.view))
    latest = next((each.text for each in reversed(attempts) if each.text.prompt is not None), TaskText())
    return {
        "env": env,
        "task": task,
        **latest._asdict(),
        "changed_after_steps": _steps_before_changes(history, env),
        "attempts": [view | {"task_then": _if_other(text, latest)} for view, text in attempts],
    }


def task_lines(view: Json, directory: Path) -> Iterator[str]:
    yield f"{view['env']} task {view['task']}"
    yield from (f"  {name}: {_quoted(view[name])}" for name in ("prompt", "answer") if view[name] is not None)
    changes = list(view["changed_after_steps"])
    for attempt in view["attempts"]:
        while changes and changes[0] < _place(attempt) and attempt["fate"] != SUPERSEDED:
            yield f"the reward, the settings or the tasks of {view['env']} changed after step {changes.pop(0)}"
        yield _attempt_line(attempt)
        if then := attempt["task_then"]:
            yield "  the task was then: " + ", ".join(f"{name} {_quoted(text)}" for name, text in then.items())
    inspect = f"rollbus inspect {shlex.quote(str(directory))}"
    if groups := [each["group"] for each in view["attempts"] if each["kind"] == "train"]:
        yield f"to read a group: {inspect} --group {groups[-1]}"
    if steps := [each["step"] for each in view["attempts"] if each["kind"] == "eval"]:
        yield f"to read an evaluation: {inspect} --eval --step {steps[-1]} --env {view['env']} --task {view['task']}"


def _choose_env(history: History, env: str | None) -> tuple[str, bool]:
    """Return the environment's name, and whether evaluations mean an `eval.env` of that name, with tasks of its own."""
    configs = [period.config for period in find_periods(history.recording)]
    training = list(dict.fromkeys(name for config in configs for name in config.env))
    separate = list(dict.fromkeys(name for config in configs for name in config.eval.env))
    names = ", ".join(dict.fromkeys([*training, *separate]))
    if env is None and len(training) != 1:
        raise RunError(f"the run has several environments; give --env, one of {names}")
    if env is not None and env not in (*training, *separate):
        raise RunError(f"the run has no environment {env}; it has {names}")
    env = env or training[0]
    return env, env in separate


def _steps_before_changes(history: History, env: str) -> list[int]:
    """The steps after which a fork or a resume changed the environment."""
    rewinds = (history.recording.event(mark, Rewound) for mark in history.recording.index.marks(Rewound.topic))
    return sorted({each.step for each in rewinds if env in each.changed_envs})


def _evaluations(history: History, env: str, task: int, warn: Warn) -> Iterator[tuple[Evaluated, TaskResult]]:
    unreadable = []
    for summary in read_summaries(history.run_dir):
        try:
            results = read_results(history.run_dir, summary.step)
            yield from ((summary, each) for each in results if each.task == task and each.env == env)
        except (RunError, RecordingError) as error:
            unreadable.append(error)
    if unreadable:
        warn(f"leaving out {len(unreadable)} evaluations; the first because {unreadable[0]}")


def _group_attempt(history: History, maker: RowMaker, fate: Fate) -> _Attempt:
    if rows := next(maker.of_groups(history, [fate]), None):
        return _attempt(rows)
    assert fate.drop, "only a skipped group has no rows"
    skipped = GroupRows(
        kind="train",
        step=fate.step,
        group=fate.result.group,
        env=fate.result.env,
        task=fate.result.task,
        dropped=fate.drop.reason,
        drop_detail=fate.drop.detail,
        rollouts=[],
    )
    return _attempt(skipped)


def _attempt(rows: GroupRows) -> _Attempt:
    rollouts = rows.rollouts
    unless_dropped = "evaluated" if rows.kind == "eval" else "trained" if rows.trained else "pending"
    view = {
        "kind": rows.kind,
        "step": rows.step,
        "group": rows.group,
        "fate": rows.dropped or unless_dropped,
        "detail": rows.drop_detail or "",
        "rewards": [each.reward for each in rollouts if each.reward is not None],
        "sampled_tokens": [each.sampled_tokens for each in rollouts if each.sampled_tokens is not None],
        "weights": list(dict.fromkeys(label for each in rollouts for label in each.weights)),
        "engines": sorted({name for each in rollouts for name in each.engines}),
    }
    return _Attempt(view, TaskText(rows.prompt, rows.answer, rows.fields))


def _place(attempt: Json) -> float:
    return math.inf if attempt["step"] is None else float(attempt["step"])


def _if_other(text: TaskText, latest: TaskText) -> Json | None:
    known = {name: value for name in ("prompt", "answer") if (value := getattr(text, name)) is not None}
    return known if any(value != getattr(latest, name) for name, value in known.items()) else None


def _quoted(text: str) -> str:
    return f"{text[:_CHARACTERS_SHOWN]!r}{'...' if len(text) > _CHARACTERS_SHOWN else ''}"


def _attempt_line(attempt: Json) -> str:
    parts = [f"step {'-' if attempt['step'] is None else attempt['step']}"]
    parts.append("evaluation" if attempt["kind"] == "eval" else f"group {attempt['group']}")
    if rewards := attempt["rewards"]:
        parts.append(f"reward {sum(rewards) / len(rewards):.3g} ({' '.join(f'{each:.3g}' for each in rewards)})")
    if lengths := attempt["sampled_tokens"]:
        parts.append(f"sampled {min(lengths)} to {max(lengths)} tokens{on_engines(attempt['engines'])}")
    elif attempt["engines"]:
        parts.append(f"unfinished{on_engines(attempt['engines'])}")
    if attempt["fate"] in ("trained", "pending"):
        parts.append(attempt["fate"])
    elif attempt["fate"] != "evaluated":
        parts.append(f"dropped as {attempt['fate']}: {attempt['detail'][:_CHARACTERS_SHOWN]}")
    return "  ".join(parts)
