"""The rollouts that a report shows: the best and the worst of the last steps, each with its task's answer."""

from collections.abc import Sequence

from bus.recording.history import History, Outcome
from bus.recording.reader import Warn
from bus.recording.segments import Damaged
from deploy.inspection.decoding import decoder_of, load_backend_tokenizer
from deploy.inspection.task_lookup import TaskLookup
from deploy.inspection.views import Json, rollout_views
from schemas.errors import PayloadError, RollbusError

_ROLLOUTS_SHOWN = 4


def readable_groups(history: History, steps: Sequence[int], warn: Warn) -> list[Outcome]:
    """The groups of `steps` whose rollouts are still on the disk, the latest step's first."""
    groups = []
    for step in reversed(steps):
        try:
            groups += [outcome for outcome in history.trained_in(step) if history.has_payload(outcome.finished)]
        except Damaged as error:
            warn(f"leaving out the rollouts of step {step}: {error}")
    return groups


def best_and_worst(history: History, groups: list[Outcome], warn: Warn, *, loads_tasks: bool) -> dict[str, list[Json]]:
    """Choose at most one rollout from a group for each list, as a group's rollouts tend to be alike."""
    tokenizer = load_backend_tokenizer(history.config.model, warn, loss="showing ids and no text")
    decode = decoder_of(tokenizer)
    problems: list[PayloadError] = []

    def ranked(sign: int) -> list[Json]:
        by_reward = sorted(groups, key=lambda group: min(sign * each.reward for each in group.finished.rollouts))
        shown = []
        for group in by_reward[:_ROLLOUTS_SHOWN]:
            try:
                views = list(rollout_views(history, group, decode, routes=False))
            except PayloadError as error:
                problems.append(error)
            else:
                shown.append(min(views, key=lambda view: sign * view["reward"]))
        return shown

    chosen = {"Best": ranked(-1), "Worst": ranked(1)}
    if problems:
        warn(f"leaving out some of the best and worst rollouts; the first because {problems[0]}")
    try:
        tasks = TaskLookup(history.run_dir, tokenizer, warn) if loads_tasks else None
    except RollbusError as error:
        warn(f"leaving out the expected answers: {error}")
        tasks = None
    for view in (*chosen["Best"], *chosen["Worst"]):
        view["answer"] = _answer(tasks, view) if tasks else None
    return chosen


def _answer(tasks: TaskLookup, view: Json) -> str | None:
    def given_text() -> str | None:
        parts = [part for sample in view["samples"][:1] for part in sample["parts"]]
        return next((part["text"] for part in parts if not part["weights"]), None)

    return tasks.of_group(view["env"], view["task"], view["group"], given_text).answer
