"""Evaluating `model.name` with no trainer and no log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace

from bus.recording.evaluations import read_summaries
from producers.envs.mixture import load_mixture
from producers.evaluation.running import Evaluation
from producers.rollouts.deadlines import Deadlines
from producers.rollouts.groups import GroupRunner
from producers.rollouts.task_guard import guarding_tasks
from producers.rollouts.template import Template
from router.endpoints import find_addresses
from router.generate import GenerateClient, Session
from router.generate_wire import Completion, Request
from router.readiness import await_generation
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.engine_api import VersionSpan
from schemas.errors import ConfigError
from schemas.events import ModelAnnounced, is_label, label_step, new_label
from schemas.model.hf_config import read_settings
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

_ANY_VOCABULARY = 1 << 31


async def evaluate_model(config: RunConfig, run_dir: RunDir, heartbeat: Heartbeat) -> None:
    """Record one evaluation, as that of step 0. A restart after it was recorded does nothing."""
    if read_summaries(run_dir):
        return
    label = new_label(0)
    async with background(heartbeat.beat()), _ready_runner(config, run_dir, heartbeat, label) as runner:
        evaluation = Evaluation(runner, config.eval, run_dir, label)
        async with background(_show_progress(evaluation, heartbeat)):
            await evaluation.run()


class _BaseModelClient(GenerateClient):
    """Gives every token one label, since no engine admin has labelled these engines' weights."""

    def __init__(self, url: str, label: str, *, finish_sessions: bool) -> None:
        super().__init__(url, None, lambda: asyncio.sleep(0), finish_sessions=finish_sessions)
        self._label = label

    async def generate(self, request: Request, session: Session) -> list[Completion]:
        completions = await super().generate(request, session)
        for version in {span.version for each in completions for span in each.versions}:
            if is_label(version) and label_step(version) > 0:
                raise ConfigError(
                    f"the engines behind {self.url} serve the weights {version} of a training run, not model.name; "
                    "start them again"
                )
        return [
            replace(each, versions=[VersionSpan(self._label, span.start, span.end) for span in each.versions])
            for each in completions
        ]


@asynccontextmanager
async def _ready_runner(
    config: RunConfig, run_dir: RunDir, heartbeat: Heartbeat, label: str
) -> AsyncIterator[GroupRunner]:
    sampling, inference, deadlines = config.sampling, config.inference, Deadlines(paused=False)
    url = find_addresses(inference, run_dir).url
    mixture = await asyncio.to_thread(
        load_mixture, config.env, config.eval.env, config.rollouts, config.seed, trains=False
    )
    template = await asyncio.to_thread(Template, config.model, sampling.chat_template_args, sampling.reply_format)
    model = await asyncio.to_thread(_describe, config.model)
    async with (
        _BaseModelClient(url, label, finish_sessions=inference.router_counts_sessions) as client,
        AsyncExitStack() as stack,
    ):
        for part in mixture.held_out.values():
            if isinstance(part.env, AbstractAsyncContextManager):
                await stack.enter_async_context(part.env)
        with heartbeat.waiting_for(f"a request to pass through {url}"):
            timeout_s = config.supervisor.startup_timeout_s
            await await_generation(client, timeout_s, deadlines.within, top_k=sampling.effective_top_k)
        guard = await stack.enter_async_context(guarding_tasks(run_dir))
        yield GroupRunner(
            config.rollouts, sampling, inference, model, mixture, template, client, deadlines, guard, None
        )


def _describe(model: ModelConfig) -> ModelAnnounced:
    """What a trainer would announce. A limit that `config.json` does not state is left to the engines."""
    settings = read_settings(model.directory)
    return ModelAnnounced(
        layout=None,
        vocab_size=settings.get("vocab_size") or _ANY_VOCABULARY,
        max_positions=settings.get("max_position_embeddings") or settings.get("n_positions"),
    )


async def _show_progress(evaluation: Evaluation, heartbeat: Heartbeat) -> None:
    while True:
        with heartbeat.waiting_for(f"rollouts; {evaluation.progress}"):
            await asyncio.sleep(1)
