"""Writing the recording of a long run, by repeating what a short real one recorded."""

import random
import shutil
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from bus.ledger import Ledger
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from consumers.packer.checks import NO_SIGNAL
from consumers.packer.decisions import totals_after
from schemas import events
from schemas.config.loading import dump_config, dump_shareable_config, load_config
from schemas.runtime.run_dir import RunDir

_STEP_S = 57
_ENGINES = 8
_SAMPLES_IN_A_MICRO_BATCH = 256


@dataclass(frozen=True)
class Shape:
    steps: int
    groups: int
    """Trained in each step."""
    drops: bool
    """Whether as many again are dropped, each in a decision of its own."""
    checkpoints: Container[int]


def build(seed_run: RunDir, out: Path, shape: Shape) -> RunDir:
    """Make a run that was cut off after `shape.steps`, at a lag of 1. All its groups name one real payload."""
    seed, run_dir = History(seed_run), RunDir(out)
    run_dir.create()
    config = load_config(seed_run.config, ["max_steps=100000", f"packer.groups_per_step={shape.groups}"])
    run_dir.config.write_text(dump_config(config))
    shutil.copy(seed_run.identity, run_dir.identity)
    shutil.copytree(seed_run.payloads, run_dir.payloads)
    metrics, ledger = seed.metrics_of(1) or {}, Ledger(holds_steps=False)
    writer = RecordingWriter(Recording(run_dir)).begin_segment("00000000", 0)

    def records(step: int, made: Iterator[events.Event]) -> Iterator[Record]:
        for event in made:
            ledger.apply(ledger.sequence + 1, event.subject, event)
            yield Record(1.8e9 + _STEP_S * step, event, ledger.sequence)

    assert seed.model
    writer.append(records(0, iter([events.RunConfigured(toml=dump_shareable_config(config)), seed.model])))
    writer.append(records(0, _publish(0)))
    template, rng = seed.groups_of(1)[0], random.Random(0)
    with run_dir.metrics.open("wb") as lines:
        for step in range(1, shape.steps + 1):
            writer.append(records(step, _fill_step(ledger, template, shape, rng)))
            trained = events.StepTrained(step=step, metrics=metrics | {"step": step})
            lines.write(msgspec.json.encode(trained.metrics) + b"\n")
            writer.append(records(step, iter([trained, *_publish(step)])))
            if step in shape.checkpoints:
                run_dir.checkpoint(step).mkdir(parents=True)
                saved = events.CheckpointSaved(step=step, path=run_dir.relative(run_dir.checkpoint(step)))
                writer.append(records(step, iter([saved])))
            writer.sync()
    return run_dir


def _label(step: int) -> str:
    return f"{step}-0000abcd"


def _publish(step: int) -> Iterator[events.Event]:
    """New weights, and a report as each engine takes them."""
    yield events.WeightsPublished(label=_label(step), path=f"weights/{_label(step)}")
    for updated in range(1, _ENGINES + 1):
        steps = [step] * updated + [max(step - 1, 0)] * (_ENGINES - updated)
        engines = [events.EngineState(f"engine-{rank}", _label(served)) for rank, served in enumerate(steps)]
        yield events.EnginesReported(engines=engines)


def _fill_step(
    ledger: Ledger, template: events.GroupFinished, shape: Shape, rng: random.Random
) -> Iterator[events.Event]:
    """Open the groups of the step after next, finish those of the next, and commit it. `ledger` must follow along."""
    per_step = shape.groups * 2 if shape.drops else shape.groups
    step = ledger.totals.step + 1
    served = max(step - 2, 0)
    yield events.GroupsOpened(worker="worker", groups=list(range(ledger.opened, (step + 1) * per_step)))
    rollouts = [_sampled_from(rollout, _label(served)) for rollout in template.rollouts]
    numbers = list(range((step - 1) * per_step, step * per_step))
    rng.shuffle(numbers)
    for group in numbers:
        yield replace(template, group=group, task=group % 1000, oldest_step=served, rollouts=rollouts)
        if shape.drops and group % 2:
            drops = [events.Drop(group, NO_SIGNAL, "every reward is 0")]
            yield events.DropsCommitted(drops=drops, totals=totals_after(ledger, [], drops))
    taken = [events.AcceptedGroup(group, [0.1] * len(rollouts)) for group in sorted(ledger.finished)]
    samples = range(len(taken) * len(rollouts))
    bins = [list(samples[start : start + _SAMPLES_IN_A_MICRO_BATCH]) for start in samples[::_SAMPLES_IN_A_MICRO_BATCH]]
    plan = events.RankPlan(max_tokens=2048, ranks=[bins])
    yield events.StepCommitted(taken=taken, drops=[], plan=plan, totals=totals_after(ledger, taken, []))


def _sampled_from(rollout: events.Rollout, label: str) -> events.Rollout:
    samples = [
        replace(sample, sampled=[replace(span, label=label) for span in sample.sampled]) for sample in rollout.samples
    ]
    return replace(rollout, samples=samples)
