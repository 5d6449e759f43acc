"""Waiting for a rank's share of a step, and reading it."""

import asyncio
import time
from contextlib import suppress

from bus.ledger import Ledger, LedgerPart, RankLedger
from bus.log import Entry
from bus.service import Service
from consumers.trainer.client.gathering import GatheredBatch, gather_batches
from schemas.events import BatchesBuilt, Batching, DropsCommitted

ReadStep = tuple[BatchesBuilt, list[GatheredBatch]]
_LOOK_FOR_THE_END_S = 2
_RAREST_LOOK_S = 30
"""Every rank asks the broker, so they ask ever less often during a long wait, such as for an evaluation."""


async def read_step(
    service: Service[LedgerPart], step: int, batching: Batching, data_ranks: int, data_rank: int
) -> ReadStep | None:
    """Read a data rank's share of `step`, or return None if the run ends before it. Raises `PayloadError`."""
    ledger = service.ledger
    if isinstance(ledger, RankLedger):
        ledger.forget_through(step - 1)

    def find_built() -> BatchesBuilt | None:
        if isinstance(ledger, RankLedger):
            return ledger.built_for(step, batching)
        assert isinstance(ledger, Ledger)
        return ledger.built_for(step, batching, data_ranks, data_rank)

    began = time.monotonic()
    while True:
        patience_s = min(_LOOK_FOR_THE_END_S + (time.monotonic() - began) / 10, _RAREST_LOOK_S)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                built = await service.until(find_built)
            break
        # No decision follows one that ends the run, so every rank comes to the same answer.
        match await service.log.last(DropsCommitted.topic):
            case Entry(event=DropsCommitted() as decision) if decision.ends_run and decision.totals.step < step:
                return None
    return built, await gather_batches(service.payloads, built.payload)
