"""The questions that the page asks. Each is a function from a run and a URL's parameters to a JSON value.

These routes are private to the page, and change with it.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from bus.recording.fates import fates_in_steps, rewinds_to
from deploy.inspection.config_table import config_table
from deploy.inspection.curves import STEP_PARTS, TITLES, in_reading_order, is_held_out_reward
from deploy.inspection.expert_load import expert_load
from deploy.inspection.views import Json
from deploy.viewer import evaluations
from deploy.viewer.attempts import Attempt, evaluation_attempt, group_attempt
from deploy.viewer.group_table import group_row
from deploy.viewer.query import Query
from deploy.viewer.search import MAX_KEPT
from deploy.viewer.tokens import token_view
from deploy.viewer.watched_run import WatchedRun
from schemas.errors import RollbusError, RunError
from schemas.events import GroupFinished
from schemas.routed_experts import MoeLayout

Parameters = Mapping[str, str]
_T = TypeVar("_T")
_Count = Annotated[int, Meta(ge=0, le=1 << 53)]
_MOST_PREVIEWS = 100


class BadRequest(RollbusError):
    """A parameter is missing or invalid."""


class _Page(Struct):
    offset: _Count = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_KEPT)] = 50
    previews: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class _Step(Struct):
    step: Annotated[int, Meta(ge=1, le=1 << 53)]


class _Task(Struct):
    env: str
    task: _Count


class _Place(Struct):
    """A rollout of the group `group`, or of a task in the evaluation of the step `evaluation`."""

    group: _Count | None = None
    evaluation: _Count | None = None
    env: str = ""
    task: _Count = 0
    rollout: _Count = 0
    layer: _Count | None = None


class _Evaluation(Struct):
    step: _Count | None = None
    env: str = ""
    order: evaluations.TaskOrder = "task"


def metrics(run: WatchedRun, _parameters: Parameters) -> Json:
    names = in_reading_order(run.snapshot().names)
    titles = {name: TITLES.get(name, "Held-out reward") for name in names if name in TITLES or is_held_out_reward(name)}
    return {"names": names, "titles": titles, "step_parts": STEP_PARTS}


def curves(run: WatchedRun, parameters: Parameters) -> Json:
    """`names` has a metric on each line."""
    known = run.snapshot().caches.curves
    return {name: known.curve(name)._asdict() for name in parameters.get("names", "").split("\n")}


def drops(run: WatchedRun, _parameters: Parameters) -> Json:
    history, caches = run.recorded()
    return caches.drops.by_step(history, caches.warn)._asdict()


def step(run: WatchedRun, parameters: Parameters) -> Json:
    history, _ = run.recorded()
    number = _read(parameters, _Step).step
    return {
        "metrics": history.metrics_of(number),
        "has_routes": _layout(run) is not None,
        "superseded": sum(rewind.superseded for rewind in rewinds_to(history, number - 1)),
    }


def groups(run: WatchedRun, parameters: Parameters) -> Json:
    """Search for a little while. The page asks again until the answer is `done`."""
    history, caches = run.recorded()
    query, page = _read(parameters, Query), _read(parameters, _Page)
    found = caches.searches.advance(history, query)
    matches = found.matches[page.rows]
    rows = [group_row(match, query) for match in matches]
    if page.previews:
        for row, match in zip(rows[:_MOST_PREVIEWS], matches, strict=False):
            row |= caches.previews.of(history, match)
    view = {name: value for name, value in found._asdict().items() if name != "matches"}
    return view | {"rows": rows, "kept": len(found.matches)}


def attempt(run: WatchedRun, parameters: Parameters) -> Json:
    place = _read(parameters, _Place)
    layout = _layout(run) if place.group is not None else None
    return _find_attempt(run, place).view() | {"layout": msgspec.to_builtins(layout)}


def conversation(run: WatchedRun, parameters: Parameters) -> Json:
    place = _read(parameters, _Place)
    found = _find_attempt(run, place)
    found.require(place.rollout)
    cut = found.rows.rollouts[place.rollout].finish_reason == "length"
    return {"samples": found.reader.conversations.read(found.transcript(place.rollout), cut=cut)}


def tokens(run: WatchedRun, parameters: Parameters) -> Json:
    place, layout = _read(parameters, _Place), _layout(run)
    found = _find_attempt(run, place)
    found.require(place.rollout)
    layers = layout.moe_layers if layout else ()
    if place.layer is not None and place.layer not in layers:
        raise RunError(f"layer {place.layer} has no experts")
    samples = []
    for stored in found.samples(place.rollout):
        experts = None
        if place.layer is not None and (routes := found.routes(stored)) is not None:
            experts = routes[:, layers.index(place.layer)]
        samples.append(token_view(stored, found.reader.tokenizer, experts))
    return {"samples": samples}


def task(run: WatchedRun, parameters: Parameters) -> Json:
    """A task's evaluations. `apart` says that an `eval.env` has this name, whose tasks are not those of training."""
    asked, snapshot = _read(parameters, _Task), run.snapshot()
    config, scores = snapshot.config, []
    if snapshot.caches.curves.evaluated_steps:  # Damaged evaluations must not hide the task's training.
        scores = evaluations.task_scores(run.run_dir, asked.env, asked.task)
    return {"evaluations": scores, "apart": bool(config and asked.env in config.eval.env)}


def evaluation(run: WatchedRun, parameters: Parameters) -> Json:
    asked, page = _read(parameters, _Evaluation), _read(parameters, _Page)
    return evaluations.task_table(run.run_dir, asked.step, asked.env, asked.order, page.rows)


def experts(run: WatchedRun, parameters: Parameters) -> Json:
    history, _ = run.recorded()
    number = _read(parameters, _Step).step
    if _layout(run) is None:
        raise RunError("this run has no routes: its model is dense, or it does not record them")
    history.step(number)  # It raises if there is no such step.
    trained = (fate.result for fate in fates_in_steps(history, number, number, superseded=False) if fate.trained)
    env = parameters.get("env", "")
    load = expert_load(history, (each for each in trained if isinstance(each, GroupFinished) and env in ("", each.env)))
    if load is None:
        raise RunError(f"step {number} has no such groups whose routes can still be read")
    return {"layers": load.layers, "load": load.load.round(3).tolist(), "tokens": load.tokens, "groups": load.groups}


def config(run: WatchedRun, _parameters: Parameters) -> Json:
    snapshot = run.snapshot()
    if snapshot.config is None:
        raise RunError(snapshot.problem or f"{run.name} has no config yet")
    return {row.key: row.values[0] for row in config_table([snapshot.config])}


QUESTIONS: dict[str, Callable[[WatchedRun, Parameters], Json]] = {
    question.__name__: question
    for question in (
        *(metrics, curves, drops, config),
        *(step, groups, experts),
        *(attempt, conversation, tokens, task, evaluation),
    )
}


def _read(parameters: Parameters, kind: type[_T]) -> _T:
    """An empty parameter counts as a missing one."""
    try:
        return msgspec.convert({key: value for key, value in parameters.items() if value}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the address is not valid: {error}") from None


def _find_attempt(run: WatchedRun, place: _Place) -> Attempt:
    if place.group is not None:
        return group_attempt(run, place.group)
    if place.evaluation is None:
        raise BadRequest("the address names neither a group nor an evaluation")
    return evaluation_attempt(run, place.evaluation, place.env, place.task)


def _layout(run: WatchedRun) -> MoeLayout | None:
    history = run.snapshot().history
    return history.model.layout if history and history.model else None
