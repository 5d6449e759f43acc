"""What `rollbus inspect --eval` and `rollbus export --eval` show."""

import json
from collections.abc import Iterable, Iterator

import msgspec

from bus.recording.evaluations import TaskResult, read_results, read_rollouts, read_summaries
from bus.recording.reader import Warn
from deploy.console.evaluation import evaluation_table
from deploy.inspection.decoding import Decode, load_decoder
from deploy.inspection.text import sample_lines
from deploy.inspection.views import Json, sample_view
from schemas.config.loading import load_config
from schemas.errors import RunError
from schemas.events import Evaluated
from schemas.runtime.run_dir import RunDir

_ANSWER_CHARACTERS = 60


def export_evaluations(run_dir: RunDir, step: int | None, warn: Warn) -> Iterator[str]:
    """Make a JSON line for each rollout of the evaluation of `step`, or of every evaluation."""
    summaries = find_summaries(run_dir, step)
    kept = [each for each in summaries if run_dir.evaluation(each.step).exists()]
    if len(kept) < len(summaries):
        warn(f"leaving out {len(summaries) - len(kept)} evaluations whose rollouts are deleted or were not recorded")
    decode = load_decoder(load_config(run_dir.config).model, warn)
    return (
        json.dumps(view)
        for summary in kept
        for result in read_results(run_dir, summary.step)
        for view in _rollout_views(run_dir, summary, result, decode)
    )


def inspect_evaluation(
    run_dir: RunDir, step: int | None, env: str | None, task: int | None, warn: Warn
) -> tuple[Json, Iterable[str]]:
    """Describe the evaluation of `step` or the last one, or a task in it, as a JSON value and as lines."""
    summary = find_summaries(run_dir, step)[-1]
    results = _choose(list(read_results(run_dir, summary.step)), env, task)
    view: Json = {"step": summary.step, "weights": summary.label}
    if task is None:
        view |= {"metrics": summary.metrics, "tasks": list(map(_task_view, results))}
        heading = f"evaluation of step {summary.step}, sampled from {summary.label}"
        return view, [heading, *evaluation_table(summary.metrics), *map(_task_line, results)]
    decode = load_decoder(load_config(run_dir.config).model, warn)
    rollouts = list(_rollout_views(run_dir, summary, results[0], decode))
    lines = [_task_line(results[0], whole=True), *(line for each in rollouts for line in _rollout_lines(each))]
    return view | _task_view(results[0]) | {"rollouts": rollouts}, lines


def find_summaries(run_dir: RunDir, step: int | None) -> list[Evaluated]:
    """Find the evaluation of `step`, or every one. Raises `RunError` if there is none."""
    if not (summaries := read_summaries(run_dir)):
        raise RunError(f"{run_dir.path} holds no evaluation")
    if not (chosen := [each for each in summaries if step in (None, each.step)]):
        raise RunError(f"step {step} was not evaluated; these were: {', '.join(str(each.step) for each in summaries)}")
    return chosen


def _choose(results: list[TaskResult], env: str | None, task: int | None) -> list[TaskResult]:
    chosen = [each for each in results if env in (None, each.env)]
    if not chosen:
        raise RunError(f"the evaluation has no environment {env}; it has {_names(results)}")
    if task is None:
        return chosen
    chosen = [each for each in chosen if each.task == task]
    if not chosen:
        raise RunError(f"the evaluation has no task {task}; leave out --task to list its tasks")
    if len(chosen) > 1:
        raise RunError(f"several environments have a task {task}; give --env, one of {_names(chosen)}")
    return chosen


def _names(results: list[TaskResult]) -> str:
    return ", ".join(dict.fromkeys(each.env for each in results))


def _task_view(result: TaskResult) -> Json:
    return {name: value for name, value in msgspec.structs.asdict(result).items() if name != "stored"}


def _rollout_views(run_dir: RunDir, summary: Evaluated, result: TaskResult, decode: Decode | None) -> Iterator[Json]:
    for index, samples in enumerate(read_rollouts(run_dir, summary.step, result)):
        yield {
            "step": summary.step,
            "weights": summary.label,
            "env": result.env,
            "task": result.task,
            "rollout": index,
            "answer": result.answer,
            "reward": result.rewards[index],
            "passed": result.passed[index],
            "metrics": {name: values[index] for name, values in result.metrics.items() if values[index] is not None},
            "finish_reason": result.finish_reasons[index],
            "samples": [sample_view(sample, decode) for sample in samples],
        }


def _task_line(result: TaskResult, *, whole: bool = False) -> str:
    answer = repr(result.answer)
    if not whole and len(answer) > _ANSWER_CHARACTERS:
        answer = f"{answer[:_ANSWER_CHARACTERS]}..."
    if result.failed is not None:
        outcome = f"failed, {result.failed}" + (f": {result.detail}" if result.detail else "")
    else:
        mean = sum(result.rewards) / len(result.rewards)
        outcome = f"reward {mean:.3g}  {sum(result.passed)} of {len(result.passed)} passed"
    return f"{result.env} task {result.task}  {outcome}  answer {answer}"


def _rollout_lines(view: Json) -> Iterator[str]:
    figures = "".join(f"  {name} {value:.3g}" for name, value in view["metrics"].items())
    verdict = "passed" if view["passed"] else "did not pass"
    yield f"rollout {view['rollout']}  reward {view['reward']:.3g}{figures}  {verdict}  {view['finish_reason']}"
    yield from sample_lines(view["samples"])
