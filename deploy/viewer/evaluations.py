"""Evaluations by task: a table of tasks and evaluations, and one task's results over time."""

import json
import threading
from typing import Literal, NamedTuple

from cachetools import LRUCache, cached

from bus.recording.evaluations import TaskResult, read_results, read_summaries
from deploy.inspection.evaluations import find_summaries
from deploy.inspection.views import Json
from schemas.errors import RecordingError, RunError
from schemas.events import Evaluated
from schemas.runtime.run_dir import RunDir

TaskOrder = Literal["task", "worst", "best", "fell", "rose"]
_COLUMNS = 10
_ANSWER_CHARACTERS = 80
_CACHED_SCORES = 200_000


class _Score(NamedTuple):
    reward: float | None
    """The mean over the task's rollouts, or None if it failed."""
    passed: int
    rollouts: int
    failed: str | None


Scores = dict[tuple[str, int], _Score]


def task_table(run_dir: RunDir, step: int | None, env: str, order: TaskOrder, rows: slice) -> Json:
    """Describe the evaluation of `step` or the last one, with each task's scores in the evaluations up to it."""
    chosen = find_summaries(run_dir, step)[-1]
    summaries = [each for each in read_summaries(run_dir) if each.step <= chosen.step][-_COLUMNS:]
    view: Json = {"step": chosen.step, "weights": chosen.label, "metrics": chosen.metrics, "problem": ""}
    try:
        results = list(read_results(run_dir, chosen.step))
    except (RunError, RecordingError) as error:
        results, view["problem"] = [], str(error)
    columns = [_scores(run_dir, summary) for summary in summaries]
    tasks: list[Json] = [
        {
            "env": result.env,
            "task": result.task,
            "split": result.split,
            "answer": _as_text(result.answer)[:_ANSWER_CHARACTERS],
            "scores": [_score_view(scores.get((result.env, result.task))) for scores in columns],
        }
        for result in results
        if env in ("", result.env)
    ]
    tasks.sort(key=lambda task: (_rank(task["scores"], order), task["env"], task["task"]))
    return view | {
        "steps": [summary.step for summary in summaries],
        "envs": sorted({result.env for result in results}),
        "total": len(tasks),
        "tasks": tasks[rows],
    }


def task_scores(run_dir: RunDir, env: str, task: int) -> list[Json]:
    """One task's score in each evaluation that had it."""
    found = ((summary.step, _scores(run_dir, summary).get((env, task))) for summary in read_summaries(run_dir))
    return [{"step": step, **score._asdict()} for step, score in found if score]


def find_result(run_dir: RunDir, step: int, env: str, task: int) -> TaskResult:
    for result in read_results(run_dir, step):
        if (result.env, result.task) == (env, task):
            return result
    raise RunError(f"the evaluation of step {step} has no task {task} of {env}")


@cached(
    LRUCache(_CACHED_SCORES, getsizeof=lambda scores: len(scores) + 1),
    key=lambda run_dir, summary: (run_dir.path, summary.label, repr(summary.metrics)),
    lock=threading.Lock(),
)
def _scores(run_dir: RunDir, summary: Evaluated) -> Scores:
    """An evaluation whose tasks were deleted or are damaged has no scores."""
    try:
        return {(result.env, result.task): _score(result) for result in read_results(run_dir, summary.step)}
    except (RunError, RecordingError):
        return {}


def _score(result: TaskResult) -> _Score:
    mean = sum(result.rewards) / len(result.rewards) if result.rewards else None
    return _Score(mean, sum(result.passed), len(result.passed), result.failed)


def _score_view(score: _Score | None) -> Json | None:
    return score._asdict() if score else None


def _rank(scores: list[Json | None], order: TaskOrder) -> float:
    """Tasks of a lower rank come first. A fall is from a task's best reward in the table, and a rise from its worst."""
    rewards: list[float] = [score["reward"] for score in scores if score and score["reward"] is not None]
    if order == "task":
        return 0
    if not scores[-1] or scores[-1]["reward"] is None:
        return float("-inf" if order == "worst" else "inf")
    now = rewards[-1]
    return {"worst": now, "best": -now, "fell": now - max(rewards), "rose": min(rewards) - now}[order]


def _as_text(answer: object) -> str:
    if answer is None:
        return ""
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
