"""The report of a rescoring, as a JSON value."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bus.recording.history import History
from deploy.console.wording import counted, step_range
from deploy.rescoring.causes import possible_causes
from deploy.rescoring.findings import Counts, Example, Stretch
from deploy.rescoring.fork_command import fork_command
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.request import Request
from deploy.rescoring.rescore import Rescored
from producers.envs.plain_values import as_json
from schemas.errors import RunError
from schemas.events import GroupFinished

Json = dict[str, Any]

_WHY_UNSCORED = {
    "deleted": "their payloads were deleted by recording.keep_steps",
    "unreadable": "their payloads cannot be read",
    "other_task": "their tasks are no longer the recorded ones",
    "incomplete": "their transcripts are incomplete",
}


def build_report(history: History, request: Request, rescored: Rescored) -> Json:
    """Raises `RunError` if no group could be scored."""
    findings, directory = rescored.findings, request.run_dir.path.absolute()
    has_only_drops = findings.dropped and not findings.unscored
    if not (findings.by_env or findings.failures or has_only_drops):
        reasons = [_unscored_line(why, stretch) for why, stretch in findings.unscored.items()]
        reasons += [rescored.damage] if rescored.damage else []
        nothing = f"the recording has no rollouts of {', '.join(f'env.{name}' for name in request.envs)} in these steps"
        raise RunError("nothing could be rescored: " + ("; ".join(reasons) or nothing))
    first_step = findings.first_step
    return {
        "first_step": first_step,
        "first_step_is_certain": _is_certain(rescored),
        "fork_command": _going_back_before(first_step, history, request, rescored) if first_step else None,
        "first_reward_step": findings.first_reward_step,
        "from_step": rescored.steps[0],
        "to_step": _last_step_read(history, rescored),
        "envs": {name: _counts(counts) for name, counts in sorted(findings.by_env.items())},
        "steps": [{"step": step, **_counts(counts)} for step, counts in findings.by_step.items()],
        "dropped": {reason: dict(verdicts) for reason, verdicts in findings.dropped.items()},
        "failures": dict(findings.failures),
        "failure_examples": [
            {**_place(directory, group), **asdict(failed)} for group, failed in findings.failure_examples
        ],
        "examples": [_example(directory, example) for example in findings.examples],
        "unscored": {why: asdict(stretch) for why, stretch in findings.unscored.items()},
        "left_out": _left_out(request, rescored),
        "notes": list(_notes(history, request, rescored)),
    }


def _going_back_before(step: int, history: History, request: Request, rescored: Rescored) -> str:
    earlier = rescored.findings.earlier_tasks
    with_other_tasks = [name for name, stretch in earlier.items() if stretch.last_step >= step - 1]
    return fork_command(history.recording, request, step - 1, with_other_tasks)


def _last_step_read(history: History, rescored: Rescored) -> int:
    if rescored.damage:
        return max(rescored.findings.by_step, default=0)
    return min(rescored.steps[-1], history.recording.committed_step())


def _is_certain(rescored: Rescored) -> bool:
    """Whether every group was scored that could make the first step an earlier one, or make there be one."""
    first_step = rescored.findings.first_step
    gaps = [stretch.first_step for stretch in rescored.findings.unscored.values()]
    if first_step is None:
        return not gaps and not rescored.damage and rescored.steps[0] == 1
    return rescored.steps[0] == 1 and all(step >= first_step for step in gaps)


def _counts(counts: Counts) -> Json:
    figures = asdict(counts)
    for age in "old", "new":
        total = figures.pop(f"{age}_reward_sum")
        figures[f"{age}_reward_mean"] = total / counts.rollouts if counts.rollouts else None
    return figures


def _place(directory: Path, group: RecordedGroup, rollout: int | None = None) -> Json:
    result = group.result
    command = ["rollbus", "inspect", str(directory), "--group", str(result.group)]
    if rollout is not None:
        command += ["--rollout", str(rollout)]
    place = {"step": group.step, "group": result.group, "env": result.env, "task": result.task}
    return place | {"dropped": group.drop_reason or None, "inspect_command": shlex.join(command)}


def _example(directory: Path, example: Example) -> Json:
    group, index, scored, advantages = example.group, example.rollout, example.scored, example.comparison.advantages
    assert isinstance(group.result, GroupFinished)
    return _place(directory, group, index) | {
        "rollout": index,
        # An environment may bring a class of its own for tasks.
        "prompt": as_json(getattr(scored.task, "prompt", None)),
        "answer": as_json(getattr(scored.task, "answer", None)),
        "text": scored.texts[index] if scored.texts else None,
        "old_reward": group.result.rollouts[index].reward,
        "new_reward": scored.shaped.rewards[index],
        "old_advantage": group.advantages[index] if group.advantages else None,
        "new_advantage": advantages[index] if advantages else None,
    }


def _left_out(request: Request, rescored: Rescored) -> dict[str, Json]:
    left_out = {}
    for name, groups in sorted(rescored.findings.left_out.items()):
        reason = "it was not asked for" if name in request.config.env else "the run's config no longer has it"
        left_out[name] = {"groups": groups, "reason": rescored.refused.get(name, reason)}
    return left_out


def _unscored_line(why: str, stretch: Stretch) -> str:
    cause = f" (the first: {stretch.detail})" if stretch.detail and why != "deleted" else ""
    return f"{_groups_of(stretch)} could not be scored, since {_WHY_UNSCORED[why]}{cause}"


def _groups_of(stretch: Stretch) -> str:
    return f"{counted(stretch.groups, 'group')} of {step_range(stretch.first_step, stretch.last_step)}"


def _notes(history: History, request: Request, rescored: Rescored) -> Iterator[str]:
    """Sentences on all that limits the report, or that its figures do not show."""
    findings, first_step = rescored.findings, rescored.findings.first_step
    for name, left_out in _left_out(request, rescored).items():
        yield f"env.{name} is left out, with {counted(left_out['groups'], 'group')}: {left_out['reason']}."
    for name, reason in rescored.refused.items():
        if name in findings.by_env:
            yield f"env.{name} keeps its recorded rewards, and only its advantages are compared: {reason}."
    for why, stretch in findings.unscored.items():
        yield f"{_unscored_line(why, stretch)}."
    for name, stretch in findings.earlier_tasks.items():
        yield f"env.{name} had other tasks in {_groups_of(stretch)}, which were scored with the tasks of their time."
    if rescored.damage:
        yield f"The recording cannot be read past step {_last_step_read(history, rescored)}: {rescored.damage}."
    yield from _notes_on_the_first_step(history, request, rescored)
    yield from possible_causes(history.recording, request, findings)
    yield from _evaluations_left_as_they_are(request) if first_step else ()


def _notes_on_the_first_step(history: History, request: Request, rescored: Rescored) -> Iterator[str]:
    """Name the other steps that the user might go back before."""
    findings, first_step = rescored.findings, rescored.findings.first_step
    if (step := findings.first_reward_step) and first_step and step < first_step:
        yield f"Rewards change from step {step} on, but before step {first_step} that changes no trained advantage."
    if (step := findings.first_revived_step) and (first_step is None or step < first_step):
        yield (
            f"From step {step} on, groups that failed then would now be trained on. Unless they failed by chance, "
            f"go back before them: {_going_back_before(step, history, request, rescored)}"
        )
    if (step := findings.first_changes[0].group.step if findings.first_changes else None) and step != first_step:
        yield (
            f"Before step {step}, the only changes are groups that now fail. If they fail by chance, "
            f"go back only that far: {_going_back_before(step, history, request, rescored)}"
        )


def _evaluations_left_as_they_are(request: Request) -> Iterator[str]:
    pairs = ((request.stored.env[name].reward, request.config.env[name].reward) for name in request.envs)
    replaced = {old: new for old, new in pairs if old != new}
    for name, settings in request.stored.eval.env.items():
        if settings.type == "prompts" and (reward := replaced.get(settings.reward)):
            option = shlex.join(["--set", f"eval.env.{name}.reward={reward}"])
            yield f"eval.env.{name} has the old reward too. To give it the new one, add to the fork: {option}"
