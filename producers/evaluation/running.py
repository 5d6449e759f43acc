"""Running the held-out tasks once, and recording what comes of them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from bus.recording.evaluations import EvaluationWriter, TaskResult
from producers.envs.api import DropGroup
from producers.envs.mixture import Assignment
from producers.envs.plain_values import as_json
from producers.evaluation.metrics import UNFINISHED, passes, summarise
from producers.rollouts.attempt import Attempt
from producers.rollouts.groups import GroupRunner, metrics_by_name, recordable
from producers.rollouts.trajectory import Trajectory
from schemas.config.rollouts import EvalConfig
from schemas.events import Evaluated, label_step
from schemas.runtime.run_dir import RunDir

logger = logging.getLogger("rollbus.evaluation")
_FAILURES_LOGGED = 10


class Evaluation:
    """One evaluation of the weights `label`, which the engines must be serving."""

    def __init__(self, runner: GroupRunner, config: EvalConfig, run_dir: RunDir, label: str) -> None:
        if config.temperature is not None:
            runner = replace(runner, sampling=runner.sampling.model_copy(update={"temperature": config.temperature}))
        self._runner = runner
        self._config = config
        self._label = label
        self._writer = EvaluationWriter(run_dir, label_step(label))
        held_out = runner.mixture.held_out.items()
        self._tasks = [Assignment(name, part.env, index) for name, part in held_out for index in sorted(part.indices)]
        self._results: dict[tuple[str, int], TaskResult] = {}
        self._failures = 0

    @property
    def progress(self) -> str:
        return f"{len(self._results)} of {len(self._tasks)} tasks are done"

    async def run(self) -> Evaluated:
        """Run every task or until `eval.timeout_s`, and record the evaluation. If cancelled before that, record nothing."""
        with self._writer:
            await self._run_tasks()
            summary, results = await asyncio.to_thread(self._summarise)
            committing = asyncio.create_task(asyncio.to_thread(self._writer.commit, summary, results))
            try:
                await asyncio.shield(committing)
            finally:
                await committing  # A thread cannot be cancelled, and the next evaluation must not overtake it.
        return summary

    def _summarise(self) -> tuple[Evaluated, list[TaskResult]]:
        results = [
            self._results.get((task.env_name, task.index)) or self._result(task, failed=UNFINISHED)
            for task in self._tasks
        ]
        return Evaluated(label=self._label, metrics=summarise(results, self._config)), results

    async def _run_tasks(self) -> None:
        waiting = iter(self._tasks)
        count = min(self._runner.config.max_groups_in_flight, len(self._tasks))
        workers = [asyncio.create_task(self._work(waiting)) for _ in range(count)]
        try:
            with suppress(TimeoutError):
                async with self._runner.deadlines.within(self._config.timeout_s):
                    await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for worker in workers:
                worker.cancel()
        for worker in workers:
            if worker.done() and not worker.cancelled():
                worker.result()

    async def _work(self, waiting: Iterator[Assignment]) -> None:
        for task in waiting:
            try:
                result = self._record(task, await self._roll_out(task))
            except DropGroup as drop:
                result = self._fail(task, drop)
            self._results[task.env_name, task.index] = result

    async def _roll_out(self, task: Assignment) -> list[tuple[float, Trajectory]]:
        with self._runner.client.session(f"eval-{task.env_name}-{task.index}") as session:
            work = partial(self._runner.rollouts, task, session, self._config.rollouts, Attempt())
            rollouts = await self._runner.guard.run(task, label_step(self._label), work, held_out=True)
        labels = {span.label for _, each in rollouts for sample in each.samples() for span in sample.sampled}
        if others := labels - {self._label}:
            raise DropGroup("other_weights", f"the engine sampled from {min(others)}")
        return rollouts

    def _record(self, task: Assignment, rollouts: list[tuple[float, Trajectory]]) -> TaskResult:
        trajectories = [trajectory for _, trajectory in rollouts]
        return self._result(
            task,
            rewards=[reward for reward, _ in rollouts],
            passed=[passes(reward, each.metrics, self._config) for reward, each in rollouts],
            metrics=metrics_by_name(trajectories),
            finish_reasons=[each.finish_reason for each in trajectories],
            stored=self._writer.store(
                zip(each.samples(), (arrays.columns for arrays in each.arrays()), strict=True) for each in trajectories
            ),
        )

    def _fail(self, task: Assignment, drop: DropGroup) -> TaskResult:
        self._failures += 1
        if self._failures <= _FAILURES_LOGGED:
            logger.warning("%s task %d failed: %r", task.env_name, task.index, str(drop)[:500], exc_info=drop.__cause__)
        reason, detail = recordable(drop)
        return self._result(task, failed=reason, detail=detail)

    def _result(self, task: Assignment, **outcome: Any) -> TaskResult:
        split = self._runner.mixture.split_value(task)
        return TaskResult(env=task.env_name, task=task.index, split=split, answer=as_json(task.task.answer), **outcome)
