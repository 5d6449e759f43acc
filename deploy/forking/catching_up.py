"""Training a fork up to the step where it begins, by replays in its `catch-up/` directory.

A launcher runs what `next_replay` returns, until that is None. What is left to do follows from the fork's recording
alone, so a launch may end anywhere.
"""

import json
import shutil
import signal
from dataclasses import dataclass

from bus.payload_files import PayloadFiles
from bus.recording.catch_up import steps_to_catch_up
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from deploy.console.display import say
from deploy.console.wording import step_range
from deploy.forking.replay_config import PlannedReplay, cost_lines, plan_replays
from deploy.forking.start import first_step_without_rollouts
from deploy.startup.prepare import LauncherLock
from deploy.startup.replay import write_replay
from deploy.startup.resume import release_bus
from deploy.startup.snapshots import with_snapshots
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.events import CheckpointSaved
from schemas.runtime.files import copy_durably, writing
from schemas.runtime.mode import ReplayPlan, RunMode, resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses


@dataclass(frozen=True)
class Replay:
    config: RunConfig
    run_dir: RunDir
    mode: RunMode


def next_replay(
    config: RunConfig, run_dir: RunDir, mode: RunMode, lock: LauncherLock, *, on_gpus: bool
) -> Replay | None:
    """Take over what a replay has trained, and prepare the next. Return None if the run needs none."""
    if not mode.generates:
        return None
    while steps := steps_to_catch_up(recording := Recording(run_dir)):
        lock.take()
        replays = plan_replays(recording, steps, with_snapshots(config, run_dir, mode))
        replay = _prepare(run_dir, replays[0])
        if not _has_trained(replay):
            for line in cost_lines(recording, replays, on_gpus=on_gpus):
                say(line)
            if (saved := Recording(replay.run_dir).checkpoint_step()) >= steps[0]:
                say(f"an earlier launch has done that through step {saved}")
            return replay
        _take_over(replay, recording)
    if lock.is_held:
        shutil.rmtree(run_dir.catch_up, ignore_errors=True)
    return None


def stopped_line(stopped_by: signal.Signals) -> str:
    return f"stopped by {stopped_by.name} before the run had caught up; `rollbus run` or `submit` goes on with that"


def _prepare(fork: RunDir, planned: PlannedReplay) -> Replay:
    """Write the replay's directory, unless an earlier launch has."""
    steps, config = planned.steps, planned.config
    run_dir = RunDir(fork.catch_up / f"steps-{steps[0]}-to-{steps[-1]}")
    if not run_dir.path.exists():
        if steps[0] > 1 and not fork.checkpoint(steps[0] - 1).is_dir():
            raise RunError(f"{fork.checkpoint(steps[0] - 1)} is missing; put it back, or fork again")
        history = History(fork)
        if (lost := first_step_without_rollouts(history, PayloadFiles(fork), steps)) is not None:
            raise RunError(
                f"step {lost} must be trained again, and its rollouts are gone or damaged; go on from the step before "
                f"it with `rollbus fork {fork.path} --step {lost - 1} --out NEW`"
            )
        write_replay(history, config, steps, run_dir.path, portable=False, rescored=False)
    return Replay(config, run_dir, resolve_mode(run_dir, config.max_steps))


def _has_trained(replay: Replay) -> bool:
    run_dir, step = replay.run_dir, replay.mode.last_step
    for path in run_dir.recording_index, run_dir.checkpoint(step) / "any", run_dir.metrics:
        forget_misses(path, below=run_dir.path)
    recording = Recording(run_dir)
    if recording.checkpoint_step() < step <= recording.control().finished_step:
        raise RunError(
            f"the replay in {run_dir.path} has ended without a checkpoint of step {step}; trainer.loop must save one "
            "whenever session.checkpoint_due says so. Mend it, and delete that directory"
        )
    return recording.checkpoint_step() == step


def _take_over(replay: Replay, fork: Recording) -> None:
    """Give the fork the replay's last checkpoint, and delete the replay."""
    recording, step = Recording(replay.run_dir), replay.mode.last_step
    record = recording.record(recording.checkpoints()[step])
    assert isinstance(record.event, CheckpointSaved)
    assert replay.mode.replay
    verdict = _comparison(replay.run_dir, replay.mode.replay)
    with writing(fork.run_dir.checkpoints):
        copy_durably(replay.run_dir.inside(record.event.path), fork.run_dir.inside(record.event.path))
    RecordingWriter(fork).begin_segment("", 0, records=[Record(record.time, record.event)]).sync()
    say(verdict)
    release_bus(replay.config.bus, replay.run_dir)
    shutil.rmtree(replay.run_dir.path, ignore_errors=True)


def _comparison(run_dir: RunDir, plan: ReplayPlan) -> str:
    """Say whether the replay's losses and gradient norms were the recorded ones."""
    steps = step_range(plan.first_step, plan.last_step)
    gaps = []
    for line in map(json.loads, run_dir.metrics.read_bytes().splitlines()):
        for name, then in plan.recorded.get(line["step"], {}).items():
            if then is not None and line.get(name) is not None:
                gaps.append((abs(line[name] - then), name, line["step"], then))
    if not gaps:
        return f"trained {steps} again; no loss was recorded to compare with"
    gap, name, step, then = max(gaps)
    if not gap:
        return f"trained {steps} again: every loss and gradient norm equals the recorded one"
    return (
        f"warning: trained {steps} again, but not exactly: the largest difference is {gap:.3g}, "
        f"in the {name} of step {step}, which was {then:.3g}"
    )
