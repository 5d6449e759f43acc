"""Getting ready to run tasks, for the worker and the evaluator alike."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial

from bus.ledger import Ledger
from bus.service import Service
from producers.envs.mixture import load_mixture
from producers.rollouts.deadlines import Deadlines
from producers.rollouts.groups import GroupRunner
from producers.rollouts.task_guard import guarding_tasks
from producers.rollouts.teacher import ready_teacher
from producers.rollouts.template import Template
from router.endpoints import find_addresses
from router.generate import GenerateClient
from router.readiness import await_generation
from schemas.config.run import RunConfig
from schemas.runtime.gc_tuning import importing_without_gc


@asynccontextmanager
async def ready_runner(
    service: Service[Ledger], config: RunConfig, *, evaluating: bool = False
) -> AsyncIterator[GroupRunner]:
    """Give a `GroupRunner`, once the engines have weights and a real request has passed through the router."""
    ledger, timeout_s = service.ledger, config.supervisor.startup_timeout_s
    url = find_addresses(config.inference, service.run_dir).url
    mixture = await asyncio.to_thread(load_mixture, config.env, config.eval.env, config.rollouts, config.seed)
    with importing_without_gc():
        template = await asyncio.to_thread(
            Template, config.model, config.sampling.chat_template_args, config.sampling.reply_format
        )
    deadlines = Deadlines(paused=ledger.paused)
    service.observers.append(lambda _: deadlines.set_paused(ledger.paused))
    model = await service.until_ready(lambda: ledger.model, "the trainer to load its model", timeout_s)
    await service.until_ready(
        lambda: _engines_are_ready(ledger),
        "the engine admin to give the engines their weights",
        timeout_s,
    )
    sticky = config.inference.router_counts_sessions
    unpaused = partial(service.until, lambda: not ledger.paused)
    layout = None if evaluating else model.layout
    async with GenerateClient(url, layout, unpaused, finish_sessions=sticky) as client, AsyncExitStack() as stack:
        for env in [each.env for each in mixture.held_out.values()] if evaluating else mixture.envs.values():
            if isinstance(env, AbstractAsyncContextManager):
                await stack.enter_async_context(env)
        with service.heartbeat.waiting_for(f"a request to pass through {url}"):
            await await_generation(client, timeout_s, deadlines.within, top_k=config.sampling.effective_top_k)
        teacher = None
        if config.teacher and not evaluating:
            teacher = await stack.enter_async_context(
                ready_teacher(config, service.run_dir, template.backend_tokenizer, deadlines, service.heartbeat)
            )
        yield GroupRunner(
            config.rollouts,
            config.sampling,
            teacher.shorten(config.inference, model.max_positions) if teacher else config.inference,
            model,
            mixture,
            template,
            client,
            deadlines,
            await stack.enter_async_context(guarding_tasks(service.run_dir)),
            service.payloads,
            teacher,
            groups_per_step=config.packer.groups_per_step,
        )


def _engines_are_ready(ledger: Ledger) -> bool:
    """A new run waits for each of its own engines. A worker that joins later does not wait for one that is being restarted."""
    if ledger.served_step is None:
        return False
    return ledger.opened > 0 or all(engine.label for engine in ledger.engines if not engine.joined)
