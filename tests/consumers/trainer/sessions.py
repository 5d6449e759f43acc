"""Trainers without a model, for the tests of `TrainerSession`."""

import json
import threading

from consumers.trainer.client.snapshot import Snapshot
from schemas.events import (
    CheckpointSaved,
    StepTrained,
    WeightsPublished,
)
from schemas.runtime.live import read_heartbeats
from tests.groups import fake_group

SETTINGS = (
    "max_steps=4",
    "packer.groups_per_step=1",
    "packer.max_policy_lag=4",
    "checkpoint.every=2",
    "inference.admin_timeout_s=60",
)
GROUPS = [fake_group(number, rewards=[0.0, number + 1.0]) for number in range(4)]


class Crash(Exception):
    pass


def writing(text):
    return lambda directory: (directory / "model").write_text(text)


def loop(session, *, crash_after=None, loss=1.0):
    """A trainer without a model. Returns its steps."""
    steps = []
    session.publish_weights(session.start_step, writing("start"))
    for step in session.steps():
        steps.append(step)
        session.report(step, {"loss": loss})
        session.publish_weights(step.number, writing(f"weights {step.number}"))
        if session.checkpoint_due(step.number):
            session.save_checkpoint(step.number, writing(f"checkpoint {step.number}"))
        if step.number == crash_after:
            raise Crash
    return steps


def metrics(run_dir):
    return [json.loads(line) for line in run_dir.metrics.read_text().splitlines()]


class Disk:
    """Holds up the write of each snapshot that is named in `slow`, until the test lets it go on."""

    def __init__(self, *slow):
        self.taken, self.begun = [], []
        self._may_end = {name: threading.Event() for name in slow}

    def release(self, name):
        self._may_end[name].set()

    def snapshot(self, name):
        def write(directory):
            (directory / "model").write_text("half")
            self.begun.append(name)
            assert name not in self._may_end or self._may_end[name].wait(60)
            (directory / "model").write_text(name)

        def take():
            self.taken.append(name)
            return Snapshot(write, lambda directory: (directory / "index").touch())

        return take

    def loop(self, session):
        session.publish_snapshot(session.start_step, self.snapshot(f"weights {session.start_step}"))
        for step in session.steps():
            session.report(step, {})
            session.publish_snapshot(step.number, self.snapshot(f"weights {step.number}"))
            if session.checkpoint_due(step.number):
                session.save_checkpoint_snapshot(step.number, self.snapshot(f"checkpoint {step.number}"))


def watch(service):
    """Return a list that follows the trainer's events, as in `weights 2`."""
    seen, names = [], {StepTrained: "step", WeightsPublished: "weights", CheckpointSaved: "checkpoint"}

    def note(entry):
        if type(entry.event) in names:
            seen.append(f"{names[type(entry.event)]} {entry.event.step}")

    service.observers.append(note)
    return seen


def waits_for(run_dir, what):
    return any(what in (beat.waiting_for or "") for beat, _ in read_heartbeats(run_dir).values())
