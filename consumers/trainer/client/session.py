"""A trainer's side of the run: steps in; metrics, weights and checkpoints out."""

import asyncio
import logging
import shutil
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from bus.damage import report_damage
from bus.ledger import Ledger, LedgerPart, RankLedger
from bus.service import Service, join
from consumers.trainer.client.announcer import Announcer
from consumers.trainer.client.bus_thread import BusThread
from consumers.trainer.client.divergence import Diverged, NonFiniteReplies, SkippedUpdates, explain
from consumers.trainer.client.fallback import plan_fallback
from consumers.trainer.client.fence import Fence
from consumers.trainer.client.hang_watch import HangWatch
from consumers.trainer.client.idleness import Idleness
from consumers.trainer.client.metrics_file import append_line, cut_after
from consumers.trainer.client.publisher import Publisher
from consumers.trainer.client.reading import ReadStep, read_step
from consumers.trainer.client.same_model import require_same_model
from consumers.trainer.client.snapshot import Snapshot
from consumers.trainer.client.step_clock import StepClock
from consumers.trainer.client.step_settings import StepSettings
from schemas.config.run import RunConfig
from schemas.errors import DamageError, PayloadError, RunError
from schemas.events import (
    PLAIN_BATCHING,
    Batching,
    CheckpointRequested,
    CheckpointSaved,
    Event,
    ModelAnnounced,
    RunFinished,
    StepTrained,
    WeightsPublished,
    label_step,
    new_label,
)
from schemas.routed_experts import MoeLayout
from schemas.runtime.checksums import verify_directory
from schemas.runtime.files import sync, writing
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

if TYPE_CHECKING:
    from consumers.trainer.client.batches import Step

logger = logging.getLogger("rollbus.trainer")
Save = Callable[[Path], object]
"""A function that writes files into the empty directory that it is given.

With several ranks, every rank calls it, and no rank may return from it before all ranks have written.
"""
_LOOK_FOR_A_REQUEST_S = 0.25


class TrainerSession:
    """A training loop's connection to the run. It yields steps, and takes metrics, weights and checkpoints.

    rollbus creates and enters the session, and passes it to your `train(config, session)`. Every rank must call its
    methods in the same order: `announce_model` and `publish_weights` once, and then, for each step of `steps`, `report`,
    `publish_weights`, and `save_checkpoint` if `checkpoint_due`.

    It is a context manager, and leaving it after the last step ends the run. Rank 0 deletes half-written directories as
    it enters, so no rank may save anything before all ranks have entered.
    """

    start_step: int
    """The number of steps that were trained before this start: 0, or the step of `checkpoint_path`."""
    trained_step: int
    """The latest step that was passed to `report`, or else `start_step`."""
    checkpoint_path: Path | None
    """The directory of the checkpoint to load before training, or None if training starts from `model.name`."""

    def __init__(
        self, config: RunConfig, run_dir: RunDir, *, name: str | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        if ranks != config.trainer.ranks:
            raise RunError(f"trainer.ranks = {config.trainer.ranks}, but {ranks} were started; several need torchrun")
        self.config = config
        """The run's config as it was launched. `step_config` also has the changes of `rollbus set`."""
        self.run_dir = run_dir
        """The run directory."""
        self._mode = resolve_mode(run_dir, config.max_steps)
        self._settings = StepSettings(config, run_dir, self._mode, rank)
        self.last_step = self._settings.last_step
        """The step after which the run ends. It starts as `max_steps`, and may change while `steps` yields."""
        self._rank = rank
        self._data_ranks, self._data_rank = config.trainer.data_ranks, config.trainer.data_rank_of(rank)
        self._ledger = Ledger() if rank == 0 else RankLedger(self._data_ranks, self._data_rank)
        """Only rank 0 reports and publishes, so only it reads the whole log."""
        self._heartbeat = Heartbeat(
            "trainer", f"{name or 'trainer'}-rank{rank}" if ranks > 1 else name or "trainer", run_dir
        )
        self._idleness = Idleness()
        self._batching = PLAIN_BATCHING
        self._step_metrics: dict[str, float] = {}
        self._clock = StepClock()
        self._skipped = SkippedUpdates(config.trainer.max_skipped_updates)
        self._owes_checkpoint = False
        self._fence = Fence(run_dir)
        self._announcer: Announcer | None = None
        self._is_stopping = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.run_dir.exclusive("trainer" if self._rank == 0 else f"trainer-rank{self._rank}"))
            supervisor = self.config.supervisor
            self._watch = HangWatch(supervisor.hang_timeout_s or supervisor.collective_timeout_s)
            self._bus = BusThread(self._open_service)
            self._publisher = Publisher(
                self.config, self.run_dir, self._bus, self._clock, self._watch, self._fence, self._announcer
            )
            stack.callback(self._publisher.close)
            stack.callback(self._bus.close)  # First, which ends a writer's wait for the log.
            self._service = self._bus.service
            self._verify_checkpoint(self._bus.call(self._find_start()))
            if self._rank == 0:
                # Frozen weights are not synced to the disk, so after a crash they cannot be trusted either.
                for leftover in [*self.run_dir.drafts(), self.run_dir.frozen_weights]:
                    shutil.rmtree(leftover, ignore_errors=True)
            stack.enter_context(self._watch.running())
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._stack, self._watch.waiting():
            if isinstance(error, DamageError) and self.checkpoint_path and self.trained_step == self.start_step:
                self._give_up_checkpoint(error)  # Found by loading it, as one without checksums can only be.
            try:
                if isinstance(error, Diverged):
                    raise error
                if kind is None:
                    self._close()
            except Diverged as diverged:
                step = self.trained_step if diverged.step is None else diverged.step
                raise explain(str(diverged), step, self.run_dir, self._settings.changes) from None

    def _close(self) -> None:
        """Wait until everything is written and announced, and after the last step end the run."""
        self.await_writes()
        if not (self._announcer and isinstance(self._ledger, Ledger)):
            return
        ends_run = self.trained_step >= self.last_step
        self._await_idly(self._bus.start(self._announcer.until_done(ends_run=ends_run)), "the last weights")
        if ends_run:
            shutil.rmtree(self.run_dir.frozen_weights, ignore_errors=True)
            self._sync_final_weights(self._ledger)
            self._bus.call(self._finish(self._ledger))

    @property
    def step_config(self) -> RunConfig:
        """The config of the current step, with the changes that `rollbus set` has made to the live run.

        Read the learning rate and the loss's coefficients from it at each step. Before the first step, it is the config
        of `start_step`.
        """
        return self._settings.read()

    def announce_model(
        self,
        layout: MoeLayout | None,
        *,
        vocab_size: int,
        max_positions: int | None,
        batching: Batching = PLAIN_BATCHING,
    ) -> None:
        """Tell the workers and packers the model's shape. Call it once, before `steps`.

        `layout` is `moe_layout(model)`, or None for a dense model or a run without routes. `max_positions` is the
        model's context length, if it has a limit. Leave `batching` unset: your loop then gets every sample whole, in
        micro-batches of up to `packer.max_tokens` tokens.
        """
        self._batching = batching
        self._publish(
            ModelAnnounced(layout=layout, vocab_size=vocab_size, max_positions=max_positions, batching=batching)
        )

    def steps(self, checkpoint_if_due: Callable[[int], object] | None = None) -> "Iterator[Step]":
        """Yield each step after `start_step`, waiting until its data is ready. The next step is read in the background.

        If the run ends early, as when no group has a learning signal any more, the iteration stops and `last_step`
        becomes the last step that was yielded. `rollbus set` may also move `last_step`, as a step is yielded.

        If a checkpoint is requested during a wait for data, all ranks call `checkpoint_if_due(trained_step)`. Without
        that function, the request waits until the next step has been trained.
        """
        if self._rank == 0:
            cut_after(self.run_dir.metrics, self.start_step)
        number = self.start_step + 1
        reads = deque([self._bus.start(self._read(number))] if number <= self.last_step else [])
        while reads:
            self._await_idly(reads[0], f"step {number}'s rollouts from a packer", checkpoint_if_due)
            if reads[0].result() is None:
                self.last_step = number - 1
                return
            yield self._next_step(number, reads)  # No name holds it here, so its memory goes with the caller's.
            number += 1

    def _await_idly(
        self, future: Future[Any], what: str, checkpoint_if_due: Callable[[int], object] | None = None
    ) -> None:
        """Wait for `future` between two steps, and meanwhile answer requests for a checkpoint.

        With `checkpoint_if_due` it is a collective. No rank then leaves while another waits, since one that has begun
        the next step could take no part in a checkpoint.
        """
        announcer = self._announcer
        while True:
            evaluating = announcer.awaited_evaluation() if announcer else None
            shown = what if evaluating is None else f"the evaluator to finish with the weights of step {evaluating}"
            counted = self._clock.counting("data_wait_s" if evaluating is None else "eval_wait_s")
            with counted, self._heartbeat.waiting_for(shown), self._watch.waiting():
                waits = not self._publisher.is_done(future, _LOOK_FOR_A_REQUEST_S)
                is_requested = bool(announcer and announcer.is_requested())
                if checkpoint_if_due:
                    waits, is_requested = self._publisher.training_group.any_rank(waits, is_requested)
            if not waits:
                future.result()
                return
            if is_requested and checkpoint_if_due and self.trained_step != self._checkpoint_step:
                checkpoint_if_due(self.trained_step)
            elif is_requested and announcer:
                self._bus.call(announcer.answer_request(self.trained_step))

    def _next_step(self, number: int, reads: "deque[Future[ReadStep | None]]") -> "Step":
        from consumers.trainer.client.batches import MicroBatch, Step

        read = reads.pop().result()
        assert read
        built, batches = read
        self._settings.begin(built)
        self._step_metrics, self.last_step = built.metrics, self._settings.last_step
        if number < self.last_step:
            reads.append(self._bus.start(self._read(number + 1)))
        micro_batches = [MicroBatch.from_arrays(batch) for batch in batches]
        return Step(number, built.loss_tokens, built.rollouts, micro_batches, built.updates)

    def note_progress(self) -> None:
        """Tell the hang detector that the step is advancing. It is optional; call it at each micro-batch.

        From this call until `report`, the trainer is restarted if `supervisor.hang_timeout_s` passes without another
        call. Without these calls, only a hang that uses no CPU is detected.
        """
        self._watch.note_progress()

    def report(self, step: "Step", metrics: Mapping[str, float | None]) -> None:
        """Mark `step` as trained. Rank 0's `metrics` are logged with rollbus's own, in `metrics.jsonl` and the monitor.

        Four metrics are checked if you give them. Raises `RunError` if `mismatch_kl` or `route_disagreement` shows that
        the engines run another model, or if `update_skipped` or `grad_norm` shows that the run has diverged.
        """
        if "step" in metrics:
            raise RunError("no metric may be named `step`: that is the step's number, which a resume relies on")
        if self._is_stopping and self._checkpoint_step == self.trained_step:
            with self._heartbeat.waiting_for("the launcher to stop the run"):
                self._publisher.is_done(Future(), None)  # For ever, unless a write or the bus fails.
        self._settings.require_followed(step.number)
        self.trained_step = step.number
        self._watch.end_step()
        self._skipped.note(step.number, len(step.updates), metrics)
        if not isinstance(self._ledger, Ledger):
            return
        if not step.loss_tokens:
            logger.warning("step %d has no token to train on: every rollout was masked or truncated away", step.number)
        engines = self._ledger.engines
        values: dict[str, float | None] = {
            "step": step.number,
            **self._step_metrics,
            "tokens": step.loss_tokens,
            **self._clock.end_step(),
            **self._publisher.take_write_times(),
            "engine_pause_s": max((engine.paused_s for engine in engines), default=0.0),
            "engine_wait_s": self._idleness.take(),
            **{
                key: value if value is None or isinstance(value, int) else float(value)
                for key, value in metrics.items()
            },
        }
        self._fence.check()
        line = append_line(self.run_dir.metrics, values)
        self._publish(StepTrained(step=step.number, metrics=line))
        self._skipped.require_below_limit()
        if self._has_no_lag(step.number, self._ledger):
            require_same_model(step.number, values, self.config.trainer, self.config.model.dtype)

    def publish_weights(self, step: int, save: Save | None) -> None:
        """Have `save(directory)` write the weights of `step` as a Hugging Face model, and have the engines load them.

        Call it for `start_step`, and after each step. `Exporter.save` is a suitable `save`, and None publishes
        `model.name` unchanged.

        After a restart from a checkpoint, the call does nothing until training has caught up with the weights that were
        published before. Weights that are due for an evaluation stay on the engines until it ends, and newer weights
        wait on the disk.
        """
        if not self._publishes(step):
            return
        # Engines that hold the base model keep it. Under a new label they would have to load it again by its name.
        label = self._base_label if save is None and self._base_label else new_label(step)
        self._publisher.publish_weights(label, save)

    def publish_snapshot(self, step: int, take: Callable[[], Snapshot]) -> None:
        """Like `publish_weights`, but write in the background. `take()` runs on this thread, and copies the weights.

        `Exporter.snapshot` is a suitable `take`. The call first waits while two earlier snapshots are unwritten. The
        error of a failed write is raised by a later call.
        """
        if self._publishes(step):
            self._publisher.publish_snapshot(new_label(step), take)

    def _publishes(self, step: int) -> bool:
        # In a replay, no engine would load any weights before the last.
        return step >= (self._publish_from if self._mode.generates else self.last_step)

    def checkpoint_due(self, step: int) -> bool:
        """Return whether to save a checkpoint after `step`: by `checkpoint.every`, at the last step, or on request.

        A request can reach the ranks at different moments, so several ranks must agree on the answer, as by an
        all-reduce. While updates are being skipped for gradients that are not finite, a regular checkpoint is put off,
        so that it does not displace a good checkpoint.
        """
        if step == self._checkpoint_step:
            return False
        self._owes_checkpoint |= step % self._settings.config.checkpoint.every == 0
        if (self._owes_checkpoint and not self._skipped.in_a_row) or step == self.last_step:
            return True
        if not self._bus.call(self._checkpoint_is_requested()):
            return False
        self._publisher.await_checkpoint()  # One that is being written answers the request soonest.
        return self._bus.call(self._checkpoint_is_requested())

    def save_checkpoint(self, step: int, save: Save) -> None:
        """Have `save(directory)` write a checkpoint of `step`, in any format that your loop can load.

        After a restart, `checkpoint_path` is the latest such directory.
        """
        self._publisher.save_checkpoint(step, save)
        self._checkpoint_step, self._owes_checkpoint = step, False

    def save_checkpoint_snapshot(self, step: int, take: Callable[[], Snapshot]) -> None:
        """Like `save_checkpoint`, but write in the background. `take()` runs on this thread, and copies the state.

        The call first waits until the previous checkpoint is written.
        """
        self._publisher.save_checkpoint_snapshot(step, take)
        self._checkpoint_step, self._owes_checkpoint = step, False

    def await_writes(self) -> None:
        """Wait until every snapshot is written. Call it before you destroy torch's process group."""
        self._publisher.await_writes()

    @asynccontextmanager
    async def _open_service(self) -> AsyncIterator[Service[LedgerPart]]:
        ledger, timeout_s = self._ledger, self.config.supervisor.startup_timeout_s
        joining = join(ledger, self.config.bus, self.run_dir, self._mode, self._heartbeat, startup_timeout_s=timeout_s)
        async with (
            background(self._heartbeat.beat()),
            joining as service,
            AsyncExitStack() as stack,
        ):
            if isinstance(ledger, Ledger):
                service.observers.append(lambda _: self._idleness.note(idle=not ledger.running and not ledger.paused))
                service.observers.append(lambda entry: self._note_stopping(entry.event))
                replies = NonFiniteReplies()
                service.observers.append(lambda entry: replies.note(entry.event, ledger.served_step, ledger.engines))
                await self._fence.claim(service.log)
                self._announcer = Announcer(cast("Service[Ledger]", service), self.config, self._fence)
                await stack.enter_async_context(background(self._announcer.run()))
            yield service

    def _note_stopping(self, event: Event) -> None:
        self._is_stopping |= isinstance(event, CheckpointRequested) and event.stopping

    async def _find_start(self) -> str:
        """Find where training starts, and return the checksum of that checkpoint."""
        log = self._service.log
        saved, wanted = [
            entry and entry.event
            for entry in (await log.last(CheckpointSaved.topic), await log.last(WeightsPublished.topic))
        ]
        self.start_step = self.trained_step = saved.step if isinstance(saved, CheckpointSaved) else 0
        self._checkpoint_step = self.start_step
        self.checkpoint_path = self.run_dir.inside(saved.path) if isinstance(saved, CheckpointSaved) else None
        await self._settings.start_at(self.start_step, log)
        self.last_step, planned = self._settings.last_step, self._settings.planned_last_step
        self._publish_from = min(wanted.step, planned) if isinstance(wanted, WeightsPublished) else 0
        self._base_label = wanted.label if isinstance(wanted, WeightsPublished) and wanted.path is None else None
        return saved.checksum if isinstance(saved, CheckpointSaved) else ""

    def _verify_checkpoint(self, checksum: str) -> None:
        """Check this rank's share of the checkpoint. If that is damaged, the others wait for it in their first collective."""
        if self.checkpoint_path is None:
            return
        try:
            with self._heartbeat.waiting_for("the checkpoint to be verified"):
                verify_directory(self.checkpoint_path, checksum, share=self._rank, shares=self.config.trainer.ranks)
        except DamageError as damage:
            self._give_up_checkpoint(damage)
        except OSError as error:
            raise RunError(f"cannot read the checkpoint {self.checkpoint_path}: {error}") from None

    def _give_up_checkpoint(self, damage: DamageError) -> NoReturn:
        assert self.checkpoint_path
        every = self._settings.config.checkpoint.every
        problem = plan_fallback(damage, self.start_step, self.run_dir, self._mode, every)
        self._bus.call(self._report_damage(self.checkpoint_path, problem))

    async def _report_damage(self, path: Path, problem: str) -> NoReturn:
        await report_damage(self._service, path, problem, self.config.supervisor.startup_timeout_s)

    def _has_no_lag(self, step: int, ledger: Ledger) -> bool:
        """Whether every token of `step` was sampled from the weights that train on it.

        Labels decide, not step numbers: after a restart, recorded rollouts come from the weights of an earlier attempt.
        """
        if not self._mode.generates:
            return False
        if step == 1:
            return True
        label = self._publisher.last_label
        if label is None or label_step(label) != step - 1:
            return False
        spans = (span for group in ledger.steps[step].groups for sample in group.samples() for span in sample.sampled)
        return all(span.label == label for span in spans)

    async def _read(self, step: int) -> ReadStep | None:
        try:
            return await read_step(self._service, step, self._batching, self._data_ranks, self._data_rank)
        except PayloadError as error:
            if self._mode.replay:  # It has no engine to sample the group again.
                raise
            await self._report_damage(error.path or self.run_dir.payloads, f"step {step} cannot be read: {error}")

    async def _checkpoint_is_requested(self) -> bool:
        log = self._service.log
        if (request := await log.last(CheckpointRequested.topic)) is None:
            return False
        saved = await log.last(CheckpointSaved.topic)
        return saved is None or saved.sequence < request.sequence

    def _publish(self, event: Event) -> None:
        if self._rank == 0:
            self._bus.call(self._service.log.publish(event))

    def _sync_final_weights(self, ledger: Ledger) -> None:
        if ledger.wanted and ledger.wanted.path and (final := self.run_dir.inside(ledger.wanted.path)).is_dir():
            with writing(final), self._heartbeat.waiting_for("the final weights to be synced"):
                sync(*final.rglob("*"), final, final.parent, self.run_dir.path)

    async def _finish(self, ledger: Ledger) -> None:
        service = self._service
        await service.reach(await service.log.streams.last_sequence())

        def engines_are_current() -> bool:
            return all(not ledger.wanted or engine.label in (None, ledger.wanted.label) for engine in ledger.engines)

        try:
            async with asyncio.timeout(self.config.inference.admin_timeout_s):
                await service.until(engines_are_current, "the engine admin to load the last weights")
        except TimeoutError:
            logger.warning("ending the run, though not every engine has loaded the last weights")
        self._fence.check()
        is_early = self.last_step < self._mode.steered_last_step(ledger.settings)
        await service.log.publish(RunFinished(step=self.trained_step, early=is_early))
