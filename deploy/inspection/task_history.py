"""What `rollbus inspect --task` shows: every attempt at one task, in training and in evaluations."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from bus.recording.evaluations import TaskResult, read_results, read_rollouts, read_summaries
from bus.recording.fates import Fate, fates
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.long_reads import rare_collections
from deploy.inspection.rows import RowMaker
from deploy.inspection.task_lookup import TaskText
from deploy.inspection.task_periods import find_periods
from deploy.inspection.text import on_engines
from deploy.inspection.views import Json, engines_of
from schemas.errors import RecordingError, RunError
from schemas.events import Evaluated, GroupDropped

_CHARACTERS_SHOWN = 300


def task_view(history: History, env: str | None, task: int, warn: Warn) -> Json:
    """Follow a task through the whole recording. `attempts` is in the order of steps, and the pending come last."""
    env, is_evaluated_apart = _choose_env(history, env)
    groups, last_sampled = _groups(history, env, task)
    evaluations = [] if groups and is_evaluated_apart else list(_evaluations(history, env, task, warn))
    if not groups and not evaluations:
        raise RunError(f"the run has neither sampled nor evaluated task {task} of {env}")
    attempts = [*groups, *(_evaluation_view(history, *each) for each in evaluations)]
    attempts.sort(key=lambda each: (each["step"] is None, each["step"]))
    maker = RowMaker(history.run_dir, warn)
    latest = list(maker.of_groups(history, [last_sampled] if last_sampled else []))
    latest = latest or [maker.of_result(*each) for each in evaluations[-1:]]
    text = TaskText(latest[0].prompt, latest[0].answer, latest[0].fields) if latest else TaskText()
    forks = [period.fork for period in find_periods(history.recording) if period.fork]
    changed = [fork.step for fork in forks if env in fork.changed_envs]
    return {"env": env, "task": task, **text._asdict(), "changed_after_steps": changed, "attempts": attempts}


def task_lines(view: Json, directory: Path) -> Iterator[str]:
    yield f"{view['env']} task {view['task']}"
    for name in "prompt", "answer":
        if (text := view[name]) is not None:
            yield f"  {name}: {text[:_CHARACTERS_SHOWN]!r}{'...' if len(text) > _CHARACTERS_SHOWN else ''}"
    changes = list(view["changed_after_steps"])
    for attempt in view["attempts"]:
        while changes and changes[0] < (attempt["step"] or 0) and attempt["fate"] != "superseded":
            yield f"a fork changed the reward or the tasks of {view['env']} after step {changes.pop(0)}"
        yield _attempt_line(attempt)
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


def _groups(history: History, env: str, task: int) -> tuple[list[Json], Fate | None]:
    """Describe the task's groups, and return the last that was sampled too."""
    views, last_sampled = [], None
    with rare_collections():
        for fate in fates(history):
            if fate.result.task == task and fate.result.env == env:
                views.append(_group_view(fate))
                last_sampled = last_sampled if fate.skipped else fate
    return views, last_sampled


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


def _group_view(fate: Fate) -> Json:
    result, drop = fate.result, fate.drop
    rollouts = [] if isinstance(result, GroupDropped) else result.rollouts
    spans = [[span for sample in rollout.samples for span in sample.sampled] for rollout in rollouts]
    return {
        "kind": "train",
        "step": fate.step,
        "group": result.group,
        "fate": drop.reason if drop else "trained" if fate.trained else "pending",
        "detail": drop.detail if drop else "",
        "rewards": [rollout.reward for rollout in rollouts],
        "sampled_tokens": [sum(span.end - span.start for span in each) for each in spans],
        "weights": list(dict.fromkeys(span.label for each in spans for span in each)),
        "engines": engines_of(result),
    }


def _evaluation_view(history: History, summary: Evaluated, result: TaskResult) -> Json:
    try:
        rollouts = read_rollouts(history.run_dir, summary.step, result)
    except (RunError, RecordingError):  # Only the lengths are lost.
        rollouts = []
    spans = [[span for stored in samples for span in stored.sample.sampled] for samples in rollouts]
    return {
        "kind": "eval",
        "step": summary.step,
        "group": None,
        "fate": result.failed or "evaluated",
        "detail": result.detail,
        "rewards": result.rewards,
        "sampled_tokens": [sum(span.end - span.start for span in each) for each in spans],
        "weights": [summary.label],
        "engines": [],
    }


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
