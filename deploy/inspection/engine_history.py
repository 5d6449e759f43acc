"""What `rollbus inspect --engine` shows: the steps that one engine's rollouts reached, and how those rollouts compare."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bus.recording.fates import Fate, fates
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.long_reads import rare_collections
from deploy.inspection.views import Json, engines_of
from schemas.errors import RunError
from schemas.events import EnginesReported, GroupFinished, Rollout

_ROWS = {
    "rollouts": ("rollouts", ","),
    "rollouts_trained": ("trained on", ","),
    "reward_mean": ("mean reward", ".4g"),
    "sampled_tokens_mean": ("mean sampled tokens", ".1f"),
    "at_limit": ("ran out of tokens", ".1%"),
    "groups": ("groups", ","),
}


@dataclass
class _Tally:
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int))
    dropped: Counter[str] = field(default_factory=Counter)
    """Groups, by reason."""

    def add(self, fate: Fate, rollouts: list[Rollout]) -> None:
        """Count a group, and these of its rollouts."""
        counts = self.counts
        counts["groups"] += 1
        counts["rollouts"] += len(rollouts)
        counts["trained"] += len(rollouts) if fate.trained else 0
        if fate.drop:
            self.dropped[fate.drop.reason] += 1
        for rollout in rollouts:
            counts["reward"] += rollout.reward if math.isfinite(rollout.reward) else 0
            counts["at_limit"] += rollout.finish_reason == "length"
            for sample in rollout.samples:
                for span in sample.sampled:
                    counts["sampled_tokens"] += span.end - span.start


class _Survey:
    """One engine's rollouts, and those of all the others, by step. A pending group counts in the step being filled."""

    def __init__(self, name: str, next_step: int) -> None:
        self.own: defaultdict[int, _Tally] = defaultdict(_Tally)
        self.others: defaultdict[int, _Tally] = defaultdict(_Tally)
        self.names: set[str] = set()
        self.superseded_groups = 0
        self.last_unnamed_step = 0
        """The last step that trained on a group which names no engine."""
        self._name, self._next_step = name, next_step

    def add(self, fate: Fate) -> None:
        result, name, step = fate.result, self._name, fate.step or self._next_step
        names = engines_of(result)
        self.names.update(names)
        if fate.superseded:
            self.superseded_groups += name in names
        elif not names:
            self.last_unnamed_step = step if fate.trained else self.last_unnamed_step
        else:
            pairs = (
                list(zip(result.rollouts, result.engines, strict=False)) if isinstance(result, GroupFinished) else []
            )
            if name in names:
                self.own[step].add(fate, [rollout for rollout, engines in pairs if name in engines])
            if names != [name]:
                self.others[step].add(fate, [rollout for rollout, engines in pairs if name not in engines])


def engine_view(history: History, name: str, directory: Path, warn: Warn) -> Json:
    """Read the whole recording. `first_step` and `last_step` are those that trained on the engine's rollouts.

    `others` covers only the steps in which the engine has groups, since rewards rise as a run goes on.
    """
    survey = _Survey(name, history.recording.committed_step() + 1)
    with rare_collections():
        for fate in fates(history):
            survey.add(fate)
    if name not in survey.names:
        _require_known(history, name, survey.names, warn)
    if survey.last_unnamed_step:
        warn(f"some rollouts through step {survey.last_unnamed_step} name no engine, and are not counted")
    steps = [step for step, tally in survey.own.items() if tally.counts["trained"]]
    first = min(steps, default=None)
    return {
        "engine": name,
        "first_step": first,
        "last_step": max(steps, default=None),
        "steps": len(steps),
        "own": _summed(survey.own.values()),
        "others": _summed(survey.others[step] for step in survey.own),
        "superseded_groups": survey.superseded_groups,
        "fork": first and f"rollbus fork {shlex.quote(str(directory))} --step {first - 1} --out NEW",
    }


def engine_lines(view: Json) -> Iterator[str]:
    name, sides = view["engine"], (view["own"], view["others"])
    if view["first_step"]:
        span = f"first at step {view['first_step']} and last at step {view['last_step']}"
        yield f"the run trained on rollouts of {name} in {view['steps']:,} of its steps, {span}"
    else:
        yield f"no step has trained on a rollout of {name}"
    if view["own"]["groups"]:
        rows = [["in the same steps", name, "other engines"]]
        for key, (words, form) in _ROWS.items():
            rows.append([words, *("-" if side[key] is None else format(side[key], form) for side in sides)])
        for reason in sorted({reason for side in sides for reason in side["dropped"]}):
            rows.append([f"dropped as {reason}", *(_share_dropped(side, reason) for side in sides)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for words, own, others in rows:
            yield f"  {words:<{widths[0]}}  {own:>{widths[1]}}  {others:>{widths[2]}}"
    if view["superseded_groups"]:
        yield f"not counted: {view['superseded_groups']:,} of its groups, which were superseded"
    if view["fork"]:
        yield f"to go on from before its first step: {view['fork']}"


def _require_known(history: History, name: str, sampled: set[str], warn: Warn) -> None:
    """Raise `RunError` unless `name` is that of an engine which served and sampled nothing."""
    if not sampled:
        raise RunError("no rollout of this run names its engine; recordings have the names from format 4 on")
    names, recording = set(sampled), history.recording
    for _, record in recording.readable(recording.index.marks(EnginesReported.topic), warn):
        if isinstance(record.event, EnginesReported):
            names.update(engine.name for engine in record.event.engines)
    if name not in names:
        raise RunError(f"the run has no engine {name}; it has had {', '.join(sorted(names))}")


def _summed(tallies: Iterable[_Tally]) -> Json:
    total = _Tally()
    for tally in tallies:
        total.dropped += tally.dropped
        for key, count in tally.counts.items():
            total.counts[key] += count
    counts = total.counts

    def mean(key: str) -> float | None:
        return counts[key] / counts["rollouts"] if counts["rollouts"] else None

    return {
        "rollouts": counts["rollouts"],
        "rollouts_trained": counts["trained"],
        "reward_mean": mean("reward"),
        "sampled_tokens_mean": mean("sampled_tokens"),
        "at_limit": mean("at_limit"),
        "groups": counts["groups"],
        "dropped": dict(total.dropped),
    }


def _share_dropped(side: Json, reason: str) -> str:
    count = side["dropped"].get(reason, 0)
    return f"{count:,} ({count / side['groups']:.1%})" if count else "0"
