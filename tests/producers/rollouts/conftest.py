from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from bus.payloads import PayloadStore
from producers.envs.api import Task
from producers.envs.mixture import Mixture
from producers.rollouts.attempt import Attempt
from producers.rollouts.deadlines import Deadlines
from producers.rollouts.groups import GroupRunner
from producers.rollouts.task_guard import TaskGuard
from producers.rollouts.template import Template
from router.generate import GenerateClient
from schemas.events import GroupDropped, ModelAnnounced
from schemas.group_payload import decode_columns
from schemas.runtime.bad_tasks import BadTasks
from tests.producers.rollouts.scripted_engine import LAYOUT, at_once, serving


@pytest.fixture
async def engine():
    async with serving() as engine:
        yield engine


@pytest.fixture
async def play(engine, streams, make_config, run_dir):
    """`await play(rollout, *overrides)`: a group's drop, or its event and samples as a packer would read them.

    The group has one rollout unless `size` says otherwise, so that the engine's script is played in order.
    """

    async def play(rollout, *overrides, size=1, layout=LAYOUT, vocab_size=12, teacher=None, task=None):
        config = make_config("sampling.max_tokens=8", *overrides)
        config = config.model_copy(update={"rollouts": config.rollouts.model_copy(update={"group_size": size})})
        model = ModelAnnounced(layout=layout, vocab_size=vocab_size, max_positions=None)
        mixture = Mixture({"env": SimpleNamespace(tasks=[task or Task("34")], rollout=rollout)}, {"env": 1}, seed=0)
        engine.layout, store = layout, PayloadStore(streams, run_dir)
        client = await stack.enter_async_context(GenerateClient(engine.url, layout, at_once))
        event = await GroupRunner(
            config.rollouts,
            config.sampling,
            teacher.shorten(config.inference, None) if teacher else config.inference,
            model,
            mixture,
            Template(config.model, config.sampling.chat_template_args, config.sampling.reply_format),
            client,
            Deadlines(paused=False),
            TaskGuard(BadTasks(run_dir), None),
            store,
            teacher,
            groups_per_step=config.packer.groups_per_step,
        ).roll_out(0, Attempt())
        return event if isinstance(event, GroupDropped) else (event, await read_samples(store, event, layout))

    async with AsyncExitStack() as stack:
        yield play


async def read_samples(store, event, layout):
    arrays, samples, start = decode_columns(event, await store.read(event.payload, 0)), [], 0
    for number, sample in enumerate(event.samples()):
        end, rows = start + sample.length, None
        if layout:
            rows = (await store.read(event.payload, 1 + number)).view(layout.dtype)
            rows = rows.reshape(sample.length - 1, len(layout.moe_layers), layout.top_k)
        spans = [(span.start, span.end, span.label) for span in sample.sampled]
        tokens, logprobs = arrays["tokens"][start:end].tolist(), arrays["logprobs"][start:end].tolist()
        samples.append(SimpleNamespace(tokens=tokens, logprobs=logprobs, routes=rows, spans=spans))
        samples[-1].columns = {name: values[start:end] for name, values in arrays.items()}
        start = end
    return samples
