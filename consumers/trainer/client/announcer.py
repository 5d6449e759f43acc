"""Announcing written weights and checkpoints on the log, each as soon as it may be. Only rank 0 does, on the bus's thread.

- Weights are announced in the order of their steps, each after any evaluation that is due for the weights before.
- A checkpoint is announced after the weights of its step, since a restart from it would never evaluate those.
  A checkpoint that has been requested does not wait for them.

So only announcements wait for an evaluation. The ranks train on until the lag bound leaves them without data.
"""

import logging
from collections import deque
from dataclasses import dataclass

from bus.ledger import Ledger
from bus.service import Service
from consumers.trainer.client.fence import Fence
from schemas.config.run import RunConfig
from schemas.config.steering import config_at
from schemas.events import CheckpointRequested, CheckpointSaved, WeightsPublished

logger = logging.getLogger("rollbus.trainer")


@dataclass(eq=False)
class _Waiting:
    event: WeightsPublished | CheckpointSaved
    is_announced: bool = False


class Announcer:
    def __init__(self, service: Service[Ledger], config: RunConfig, fence: Fence) -> None:
        self._service = service
        self._config = config
        self._fence = fence
        self._weights: deque[_Waiting] = deque()
        self._checkpoints: deque[_Waiting] = deque()
        self._served_step: int | None = None
        """The step of the last weights that this trainer has announced."""
        self._ends_run = False

    async def run(self) -> None:
        """Announce what is handed over, for ever."""
        service = self._service
        while True:
            queue = await service.until(self._next_queue)
            event = queue[0].event
            if isinstance(event, CheckpointSaved) and self._holds_weights_through(event.step):
                logger.warning("if the run stops now, the evaluations due through step %d are not made", event.step)
            await service.reach(await self._fence.publish(service.log, event))
            if isinstance(event, WeightsPublished):
                self._served_step = event.step
            queue.popleft().is_announced = True
            service.wake()

    async def announce(self, event: WeightsPublished | CheckpointSaved) -> None:
        """Return once `event` is on the log, or is held back by an evaluation."""
        waiting = _Waiting(event)
        (self._weights if isinstance(event, WeightsPublished) else self._checkpoints).append(waiting)
        self._service.wake()
        await self._service.until(lambda: waiting.is_announced or self._next_queue() is None)

    async def answer_request(self, step: int) -> None:
        """Announce the checkpoint of `step` again, if it is the run's and a request is unanswered."""
        saved = self._service.ledger.checkpoint
        if self.is_requested() and not self._checkpoints and saved and saved.step == step:
            await self.announce(saved)

    def is_requested(self) -> bool:
        """Whether a request for a checkpoint is unanswered."""
        last = self._service.ledger.last
        return last.get(CheckpointRequested.topic, 0) > last.get(CheckpointSaved.topic, 0)

    async def until_done(self, *, ends_run: bool) -> None:
        """Wait until all is announced. If the run ends here, wait for the evaluation of its last weights too."""
        await self._service.until(lambda: not self._weights and not self._checkpoints)
        self._ends_run = ends_run
        await self._service.until(lambda: self.awaited_evaluation() is None)

    def awaited_evaluation(self) -> int | None:
        """The step of the evaluation that holds back newer weights or the run's end, if one does. For any thread."""
        step, evaluated = self._served_step, self._service.ledger.evaluated
        if step is None or not self._service.mode.generates or (evaluated and evaluated.step >= step):
            return None
        config = config_at(self._config, self._service.ledger.settings, step)
        is_due = config.evaluates if self._ends_run else bool(self._weights) and config.evaluates_at(step)
        return step if is_due else None

    def _next_queue(self) -> deque[_Waiting] | None:
        if self._weights and self.awaited_evaluation() is None:
            return self._weights
        if self._checkpoints and (
            self.is_requested() or not self._holds_weights_through(self._checkpoints[0].event.step)
        ):
            return self._checkpoints
        return None

    def _holds_weights_through(self, step: int) -> bool:
        return bool(self._weights) and self._weights[0].event.step <= step
