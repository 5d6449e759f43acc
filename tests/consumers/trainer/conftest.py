import asyncio
from contextlib import asynccontextmanager

import pytest

from consumers.packer.service import pack
from consumers.trainer.client.session import TrainerSession
from schemas.runtime.tasks import background
from tests.consumers.trainer.sessions import GROUPS, SETTINGS
from tests.groups import LAYOUT, VOCAB, publish_groups


@pytest.fixture
def running(joined, run_dir):
    """A packer with a group for each step, and `train(work)`, which calls `work` in a session on another thread."""

    @asynccontextmanager
    async def running(*overrides, groups=GROUPS):
        async with joined(*SETTINGS, *overrides) as service, background(pack(service, service.config)):
            await publish_groups(service, groups)

            def in_session(work, rank):
                with TrainerSession(service.config, run_dir, rank=rank, ranks=service.config.trainer.ranks) as session:
                    session.announce_model(LAYOUT, vocab_size=VOCAB, max_positions=None)
                    return work(session)

            async def train(work, rank=0):
                try:
                    return await asyncio.to_thread(in_session, work, rank)
                finally:
                    await service.reach(await service.log.streams.last_sequence())

            yield service, train

    return running
