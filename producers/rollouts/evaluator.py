"""`python -m producers.rollouts.evaluator`: evaluates a training run's weights whenever they are due for it.

The trainer publishes nothing newer until the result is in the log. No rollout of these is published, so none can train.
"""

import asyncio
import logging
from pathlib import Path

from bus.ledger import Ledger
from bus.recording.evaluations import read_summaries
from bus.service import Service, name_option, serve
from producers.evaluation.best import keep_if_best
from producers.evaluation.metrics import Metrics
from producers.evaluation.running import Evaluation
from producers.rollouts.starting import ready_runner
from schemas.config.rollouts import check_temperatures
from schemas.config.run import RunConfig
from schemas.config.steering import config_at
from schemas.errors import ConfigError
from schemas.events import MAX_EVENT_BYTES, Evaluated, encode_event
from schemas.runtime.entrypoint import service_command
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.evaluation")


async def evaluate(service: Service[Ledger], config: RunConfig) -> None:
    check_temperatures(config.sampling, config.eval)
    run_dir = service.run_dir
    async with ready_runner(service, config, evaluating=True) as runner:
        while True:
            label = await service.until(
                lambda: None if _awaits_model(service, config) else _due(service.ledger, config)
            )
            weights = service.ledger.wanted.path if service.ledger.wanted else None
            # A crash may have come between recording an evaluation and publishing it.
            summary = next((each for each in read_summaries(run_dir) if each.label == label), None)
            summary = summary or await _unless_replaced(service, Evaluation(runner, config.eval, run_dir, label), label)
            if summary:
                # These weights are deleted only after newer ones are published, which waits for the event.
                model = Path(config.model.directory) if weights is None else run_dir.inside(weights)
                await asyncio.to_thread(
                    keep_if_best, config.keep_models, run_dir, summary, model, is_base=weights is None
                )
                await service.reach(await service.log.publish(_fitting_in_an_event(summary)))


def _awaits_model(service: Service[Ledger], config: RunConfig) -> bool:
    """Whether the weights are an adapter alone, and so could not be kept as the best model.

    Such weights are due only at a run's early end, and the trainer then publishes them again with the plain model.
    """
    wanted = service.ledger.wanted
    if not (config.keep_models.best and service.ledger.ends_run and wanted and wanted.path) or config.trainer.loop:
        return False
    return not (service.run_dir.inside(wanted.path) / "config.json").exists()


def _due(ledger: Ledger, config: RunConfig) -> str | None:
    """The label to evaluate, once every engine that serves has it."""
    wanted, done = ledger.wanted, ledger.evaluated
    if not wanted or wanted.withdrawn or (done and done.step >= wanted.step):
        return None
    is_regular = config_at(config, ledger.settings, wanted.step).evaluates_at(wanted.step)
    if not (is_regular or (ledger.ends_run and wanted.step == ledger.totals.step)):
        return None
    return wanted.label if {engine.label for engine in ledger.engines} - {None} == {wanted.label} else None


async def _unless_replaced(service: Service[Ledger], evaluation: Evaluation, label: str) -> Evaluated | None:
    """Run `evaluation`. Return None if a restarted trainer replaces the weights `label` meanwhile."""
    running = asyncio.create_task(evaluation.run())

    def replaced() -> bool:
        return not service.ledger.wanted or service.ledger.wanted.label != label

    async def stop_if_replaced() -> None:
        await service.until(replaced)
        running.cancel()

    try:
        async with background(stop_if_replaced()):
            await asyncio.wait([running])
    finally:
        running.cancel()
    summary = None if running.cancelled() else running.result()
    return None if replaced() else summary


def _fitting_in_an_event(summary: Evaluated) -> Evaluated:
    """Leave out metrics until the event fits, the most deeply nested first."""
    names, event = sorted(summary.metrics, key=lambda name: name.count("/")), summary
    while len(encode_event(event)) > MAX_EVENT_BYTES:
        names = names[: len(names) // 2]
        kept: Metrics = {name: summary.metrics[name] for name in names}
        event = Evaluated(label=summary.label, metrics=kept)
    if event is not summary:
        logger.warning("%d of %d metrics fit in an event; eval.jsonl has them all", len(names), len(summary.metrics))
    return event


@service_command
@name_option
def main(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    """Evaluate on the held-out tasks whenever the engines serve weights that are due for it."""
    if not config.evaluates:
        raise ConfigError("the config has nothing to evaluate on; add [eval.env.NAME], or set env.NAME.holdout")
    with run_dir.exclusive("evaluator"):
        serve(evaluate, Ledger(holds_steps=False), config, run_dir, role="rollouts", name=name)


if __name__ == "__main__":
    main()
