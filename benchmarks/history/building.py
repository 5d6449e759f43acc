"""Writing the recording of a long run, by repeating what a short real one recorded."""

import random
import shutil
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.history.measuring import command
from bus.ledger import Ledger
from bus.recording.history import History, Outcome
from bus.recording.reader import Recording
from bus.recording.rewind import plan_rewind, write_rewind
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from consumers.packer.checks import NO_SIGNAL
from consumers.packer.decisions import totals_after
from schemas import events
from schemas.config.loading import dump_config, dump_shareable_config, load_config
from schemas.runtime.files import link_or_copy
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
    rewind: tuple[int, int] | None = None
    """After the first of these steps, the run goes back to the second, once."""


def record_seed(out: Path) -> RunDir:
    """Run the demo's first step, for `build` to repeat."""
    settings = ["max_steps=1", "bus.spill_bytes=0", "inference.server.port=0", "inference.backend_port=0"]
    command("demo", "--out", out, *(f"--set={each}" for each in settings))
    return RunDir(out)


def build(seed_run: RunDir, out: Path, shape: Shape) -> RunDir:
    """Make a run that was cut off after `shape.steps`, at a lag of 1.

    Its groups are those of the seed's first step over and over, with their real tasks, rewards and payloads. Group `g`
    is sampled by `engine-{g % 8}`. Each checkpoint has the files of the seed's last one.
    """
    seed, run_dir = History(seed_run), RunDir(out)
    run_dir.create()
    config = load_config(seed_run.config, ["max_steps=100000", f"packer.groups_per_step={shape.groups}"])
    run_dir.config.write_text(dump_config(config))
    for path in seed_run.identity, seed_run.task_digests:
        if path.exists():
            shutil.copy(path, run_dir.path)
    shutil.copytree(seed_run.payloads, run_dir.payloads)

    assert seed.model
    growing = _GrowingRun(seed, run_dir, shape)
    growing.record(0, [events.RunConfigured(toml=dump_shareable_config(config)), seed.model, *_publish(0)])
    if shape.rewind:
        growing.train_through(shape.rewind[0])
        growing.go_back(shape.rewind[1], {name: env.weight for name, env in config.env.items()})
    growing.train_through(shape.steps)
    metrics = (growing.metrics | {"step": step} for step in range(1, shape.steps + 1))
    run_dir.metrics.write_bytes(b"".join(msgspec.json.encode(line) + b"\n" for line in metrics))
    return run_dir


class _GrowingRun:
    def __init__(self, seed: History, run_dir: RunDir, shape: Shape) -> None:
        self.metrics = seed.metrics_of(1) or {}
        self._seed, self._run_dir, self._shape = seed, run_dir, shape
        self._templates = seed.trained_in(1)
        self._rng = random.Random(0)
        self._ledger = Ledger(holds_steps=False)
        self._writer = RecordingWriter(Recording(run_dir)).begin_segment("00000000", 0)

    def record(self, step: int, made: Iterable[events.Event]) -> None:
        def records() -> Iterator[Record]:
            for event in made:
                self._ledger.apply(self._ledger.sequence + 1, event.subject, event)
                yield Record(1.8e9 + _STEP_S * step, event, self._ledger.sequence)

        self._writer.append(records())

    def train_through(self, last_step: int) -> None:
        for step in range(self._ledger.totals.step + 1, last_step + 1):
            self.record(step, _fill_step(self._ledger, self._templates, self._shape, self._rng))
            self.record(step, [events.StepTrained(step=step, metrics=self.metrics | {"step": step}), *_publish(step)])
            if step in self._shape.checkpoints:
                self.record(step, [self._save_checkpoint(step)])
            self._writer.sync()

    def go_back(self, step: int, weights: dict[str, float]) -> None:
        recording = Recording(self._run_dir)
        rewind = plan_rewind(recording, step, configured_weights=weights, weights=None)
        write_rewind(recording, rewind, rewind.announce([]))
        self._ledger = Ledger(holds_steps=False)
        for _, record in recording.since_step(step):
            self._ledger.apply(self._ledger.sequence + 1, record.event.subject, record.event)
        self._writer = RecordingWriter(recording).begin_segment("00000001", self._ledger.sequence)

    def _save_checkpoint(self, step: int) -> events.CheckpointSaved:
        recording, path = self._seed.recording, self._run_dir.checkpoint(step)
        real = recording.event(recording.checkpoints()[recording.checkpoint_step()], events.CheckpointSaved)
        if not path.exists():
            shutil.copytree(self._seed.run_dir.inside(real.path), path, copy_function=link_or_copy)
        return replace(real, step=step, path=self._run_dir.relative(path))


def _label(step: int) -> str:
    return f"{step}-0000abcd"


def _publish(step: int) -> Iterator[events.Event]:
    """New weights, and a report as each engine takes them."""
    yield events.WeightsPublished(label=_label(step), path=f"weights/{_label(step)}")
    for updated in range(1, _ENGINES + 1):
        steps = [step] * updated + [max(step - 1, 0)] * (_ENGINES - updated)
        engines = [events.EngineState(f"engine-{rank}", _label(served)) for rank, served in enumerate(steps)]
        yield events.EnginesReported(engines=engines)


def _fill_step(ledger: Ledger, templates: list[Outcome], shape: Shape, rng: random.Random) -> Iterator[events.Event]:
    """Open the groups of the step after next, finish those of the next, and commit it. `ledger` must follow along."""
    per_step = shape.groups * 2 if shape.drops else shape.groups
    first, served = ledger.totals.first_pending, max(ledger.totals.step - 1, 0)
    yield events.GroupsOpened(worker="worker", groups=list(range(ledger.opened, first + 2 * per_step)))
    results = [_sampled_at(template.finished, served) for template in templates]
    numbers = list(range(first, first + per_step))
    rng.shuffle(numbers)
    for group in numbers:
        result = results[group % len(results)]
        yield replace(result, group=group, engines=[[f"engine-{group % _ENGINES}"]] * len(result.rollouts))
        if shape.drops and group % 2:
            drops = [events.Drop(group, NO_SIGNAL, "every reward is 0")]
            yield events.DropsCommitted(drops=drops, totals=totals_after(ledger, [], drops))
    advantages = [template.advantages or [] for template in templates]
    taken = [events.AcceptedGroup(group, advantages[group % len(templates)]) for group in sorted(ledger.finished)]
    counts = [len(list(result.samples())) for result in results]
    samples = range(sum(counts[each.group % len(counts)] for each in taken))
    bins = [list(samples[start : start + _SAMPLES_IN_A_MICRO_BATCH]) for start in samples[::_SAMPLES_IN_A_MICRO_BATCH]]
    plan = events.RankPlan(max_tokens=2048, ranks=[bins])
    yield events.StepCommitted(taken=taken, drops=[], plan=plan, totals=totals_after(ledger, taken, []))


def _sampled_at(group: events.GroupFinished, step: int) -> events.GroupFinished:
    return replace(group, oldest_step=step, rollouts=[_sampled_from(each, _label(step)) for each in group.rollouts])


def _sampled_from(rollout: events.Rollout, label: str) -> events.Rollout:
    samples = [
        replace(sample, sampled=[replace(span, label=label) for span in sample.sampled]) for sample in rollout.samples
    ]
    return replace(rollout, samples=samples)
