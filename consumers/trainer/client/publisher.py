"""Writing weights and checkpoints to the run directory.

Weights have one writer thread and checkpoints another, so that a long checkpoint holds up no weights. Whether it is
written there or on the training thread, a directory begins as a draft. Once every rank has written its part, it gets
its checksums, is renamed, and goes to the `Announcer`.
"""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from consumers.trainer.client.announcer import Announcer
from consumers.trainer.client.bus_thread import BusThread
from consumers.trainer.client.fence import Fence
from consumers.trainer.client.hang_watch import HangWatch
from consumers.trainer.client.sealing import seal
from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.client.step_clock import StepClock
from consumers.trainer.client.writer_group import WriterGroup, has_process_group
from consumers.trainer.client.writer_thread import WriterThread
from schemas.config.run import RunConfig
from schemas.events import CheckpointSaved, WeightsPublished, label_step
from schemas.runtime.checksums import Checksums, write_checksums
from schemas.runtime.files import copy_durably, move_into_place, sync, writing
from schemas.runtime.run_dir import RunDir

WEIGHT_SNAPSHOTS = 2
"""The most snapshots that a rank holds: one that is being written, and one more, so that one slow write stops nothing."""


class Publisher:
    """The training thread of every rank calls its methods in the same order. Only rank 0 renames and announces."""

    def __init__(
        self,
        config: RunConfig,
        run_dir: RunDir,
        bus: BusThread,
        clock: StepClock,
        watch: HangWatch,
        fence: Fence,
        announcer: Announcer | None,
    ) -> None:
        """Rank 0 alone has an `announcer`."""
        self._config = config
        self._run_dir = run_dir
        self._bus = bus
        self._clock = clock
        self._watch = watch
        self._fence = fence
        self._announcer = announcer
        self._failure: Future[None] = Future()
        self._weights = WriterThread("rollbus-weights", self._failure)
        self._checkpoints = WriterThread("rollbus-checkpoints", self._failure)
        self._write_times: dict[str, float] = {}
        self.last_label: str | None = None
        """The label of the last weights that were handed over. They may not be announced yet."""

    def publish_weights(self, label: str, save: Callable[[Path], object] | None) -> None:
        """Write weights on this thread. None stands for the base model."""
        with self._clock.counting("export_s"):
            self._await_all(self._weights.unfinished(), "the weights to be written")
            self.last_label = label
            if save is not None:
                self._write_weights(label, Snapshot(save), self._blocking_group())
            elif self._announcer:
                self._bus.call(self._announcer.announce(WeightsPublished(label=label, path=None)))

    def publish_snapshot(self, label: str, take: Callable[[], Snapshot]) -> None:
        """Wait for room, take a snapshot of the weights, and leave the rest to the writer thread."""
        with self._clock.counting("export_s"):
            self._await_all(self._weights.unfinished()[: 1 - WEIGHT_SNAPSHOTS], "the weights to be written")
            self._weights.submit(partial(self._write_weights, label, take(), self._weights_group))
            self.last_label = label

    def save_checkpoint(self, step: int, save: Callable[[Path], object]) -> None:
        """Write a checkpoint on this thread."""
        self.await_checkpoint()
        with self._clock.counting("checkpoint_s"):
            self._write_checkpoint(step, Snapshot(save), self._weights.unfinished(), self._blocking_group())

    def save_checkpoint_snapshot(self, step: int, take: Callable[[], Snapshot]) -> None:
        """Wait for the checkpoint before, take a snapshot, and leave the rest to the writer thread."""
        self.await_checkpoint()
        with self._clock.counting("checkpoint_s"):
            weights, group = self._weights.unfinished(), self._checkpoints_group
            self._checkpoints.submit(partial(self._write_checkpoint, step, take(), weights, group))

    def await_checkpoint(self) -> None:
        """Wait until the checkpoint that is being written, if there is one, has gone to the announcer."""
        with self._clock.counting("checkpoint_s"):
            self._await_all(self._checkpoints.unfinished(), "the checkpoint to be written")

    def await_writes(self) -> None:
        """Wait until everything that was handed over has gone to the announcer."""
        with self._clock.counting("export_s"):
            self._await_all(self._weights.unfinished(), "the weights to be written")
        self.await_checkpoint()

    def is_done(self, future: Future[Any], timeout_s: float | None) -> bool:
        """Wait for `future`. If a write or the bus fails first, raise that error, since `future` may then never end."""
        either: list[Future[Any]] = [future, self._failure, self._bus.ended]
        with self._watch.waiting():
            wait(either, timeout_s, return_when=FIRST_COMPLETED)
        self._raise_if_failed()
        if self._bus.ended.done():
            self._bus.ended.result()
        return future.done()

    def take_write_times(self) -> dict[str, float]:
        """Return how long the writes took that have ended since the last call."""
        return {name: self._write_times.pop(name) for name in list(self._write_times)}

    def close(self) -> None:
        """Abandon what is not written yet, as a crash would."""
        self._weights.stop()
        self._checkpoints.stop()

    @cached_property
    def training_group(self) -> WriterGroup:
        """The training threads of all ranks."""
        return self._new_group()

    @cached_property
    def _weights_group(self) -> WriterGroup:
        return self._new_group()

    @cached_property
    def _checkpoints_group(self) -> WriterGroup:
        return self._new_group()

    def _new_group(self) -> WriterGroup:
        return WriterGroup(self._config.trainer.ranks, timedelta(seconds=self._config.supervisor.collective_timeout_s))

    def _blocking_group(self) -> WriterGroup | None:
        """The group for a write on the training thread. Ranks without torch's have none, and rank 0 hashes alone."""
        ranks = self._config.trainer.ranks
        return self.training_group if ranks == 1 or has_process_group(ranks) else None

    def _write_weights(self, label: str, snapshot: Snapshot, group: WriterGroup | None) -> None:
        step, began = label_step(label), time.monotonic()
        final = self._run_dir.published_weights(label)
        checksums = self._write_draft(snapshot, step, final, group)
        self._write_times["weights_write_s"] = time.monotonic() - began
        with self._watch.waiting(), (group or WriterGroup()).together():
            if not self._announcer:
                return
            checksum = self._place(checksums, step, final, durably=False)
            self._keep_if_due(step, final)  # First, because a restart does not save a published step again.
            event = WeightsPublished(label=label, path=self._run_dir.relative(final), checksum=checksum)
            self._bus.call(self._announcer.announce(event))

    def _write_checkpoint(
        self, step: int, snapshot: Snapshot, weights: list[Future[None]], group: WriterGroup | None
    ) -> None:
        final, began = self._run_dir.checkpoint(step), time.monotonic()
        checksums = self._write_draft(snapshot, step, final, group)
        self._write_times["checkpoint_write_s"] = time.monotonic() - began
        # A restart from this checkpoint would never keep the weights of earlier steps.
        self._await_all(weights, "the weights to be written")
        with self._watch.waiting(), (group or WriterGroup()).together():
            if not self._announcer:
                return
            with writing(self._run_dir.metrics):
                sync(*filter(Path.exists, [self._run_dir.metrics]))
            checksum = self._place(checksums, step, final, durably=True)
            event = CheckpointSaved(step=step, path=self._run_dir.relative(final), checksum=checksum)
            self._bus.call(self._announcer.announce(event))

    def _write_draft(self, snapshot: Snapshot, step: int, final: Path, group: WriterGroup | None) -> Checksums:
        draft = self._run_dir.draft_of(final, step)
        with (group or WriterGroup()).together(), writing(draft):
            if self._announcer:
                self._fence.check()
            draft.mkdir(parents=True, exist_ok=True)
            snapshot.write(draft)
        with self._watch.waiting():  # For the threads that hash.
            return seal(snapshot, draft, group or WriterGroup()) if group or self._announcer else {}

    def _place(self, checksums: Checksums, step: int, final: Path, *, durably: bool) -> str:
        """Make the finished draft appear whole as `final`, and return the hash of its list of checksums."""
        draft = self._run_dir.draft_of(final, step)
        self._fence.check()
        with writing(draft):
            checksum = write_checksums(draft, checksums)
            if durably:
                sync(*draft.rglob("*"), draft)
            move_into_place(draft, final)
            if durably:
                sync(final.parent, self._run_dir.path)
        return checksum

    def _keep_if_due(self, step: int, weights: Path) -> None:
        every = self._config.keep_models.every
        if every and step > 0 and step % every == 0:
            with writing(self._run_dir.kept_model(step)):
                copy_durably(weights, self._run_dir.kept_model(step))

    def _await_all(self, writes: list[Future[None]], what: str) -> None:
        self._raise_if_failed()
        for write in writes:
            with self._bus.service.heartbeat.waiting_for(what):
                self.is_done(write, None)

    def _raise_if_failed(self) -> None:
        if self._failure.done():
            self._failure.result()
