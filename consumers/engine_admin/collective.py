"""Updates through one of vLLM's weight-transfer backends, whose sessions include all units."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from consumers.engine_admin.transfer import Call, Transfer
from consumers.engine_admin.unit import Unit, Weights, all_of
from schemas.errors import KNOWN_VLLM, EngineError, RunError
from schemas.events import label_step

logger = logging.getLogger("rollbus.engine_admin")
TRANSFER_DONE = "every engine has these weights by transfer:"
TRANSFER_FAILED = "a weight transfer failed, so the engines will read the weights from their directory:"
"""`rollbus doctor` looks for these two in the admin's log."""
_MAX_FAILED_TRANSFERS = 3


@dataclass
class _Patch:
    """A delta that has been written, with the calls that make an engine apply it."""

    before: Weights
    after: Weights
    calls: list[Call]
    untried: set[Unit]
    applied: int = 0
    failed: bool = False


class CollectiveUpdate:
    """Decides which updates go through the transfer, and makes those. Every other one comes from its directory."""

    def __init__(self, transfer: Transfer, units: Sequence[Unit]) -> None:
        self.patches = transfer.sends_deltas
        """Whether it writes patches, which each unit applies in its own time. Otherwise it broadcasts."""
        self._transfer = transfer
        self._units = units
        self._sent: Weights | None = None
        self._patch: _Patch | None = None
        self._failures = 0
        self._given_up = False
        """Whether the next update must come from its directory, because the transfer failed or declined it."""

    def can_send(self, weights: Weights, run_labels: Collection[str]) -> bool:
        """Whether all units are well, and can move together from one label to `weights`."""
        label = self._units[0].label
        if self._given_up or weights.is_base or label == weights.label or label not in run_labels:
            return False
        if any(unit.problem or unit.loading or unit.label != label for unit in self._units):
            return False
        if not self.patches:
            return True
        # An engine takes no patch of a step that it has had, though a lost broker can bring one again.
        is_newest = all(label_step(each) < label_step(weights.label) for each in run_labels if each != weights.label)
        return is_newest and self.previous() is not None

    async def end_session(self) -> None:
        """Call this before a unit loads from a directory. The next transfer then begins a session, with all units."""
        self._given_up = False
        await self._transfer.close()

    @property
    def needs_pause_to_prepare(self) -> bool:
        return self._transfer.handshake_needs_pause and not self._transfer.is_open

    async def prepare(self, weights: Weights) -> bool:
        """Do what can be done while the engines serve. Return False if the weights must come from their directory."""
        previous = self.previous()
        self._patch, self._given_up = None, True
        return await self._transfer.prepare(
            weights.source, label_step(weights.label), previous.source if previous else ""
        )

    async def broadcast(self, weights: Weights) -> None:
        """Send the prepared weights to the paused units."""
        await self._transfer.send()
        self._sent, self._failures, self._given_up = weights, 0, False
        logger.info("%s %s", TRANSFER_DONE, weights.label)

    async def write_patch(self, weights: Weights) -> None:
        previous = self.previous()
        assert previous
        if await self.prepare(weights):
            self._patch = _Patch(previous, weights, await self._transfer.calls_to_send(), set(self._units))
            self._sent, self._given_up = weights, False

    def has_patch_for(self, unit: Unit, weights: Weights) -> bool:
        patch = self._patch
        return bool(patch and unit in patch.untried and (unit.label, weights) == (patch.before.label, patch.after))

    async def apply_patch(self, unit: Unit) -> None:
        """Have a paused unit apply the patch. Each unit gets one try, since none of the calls is safe to repeat."""
        patch = self._patch
        assert patch
        patch.untried.remove(unit)
        try:
            for path, body in patch.calls:
                await unit.transfer(path, body)
        except EngineError as error:
            if not patch.failed:
                patch.failed = True
                self._count_failure(error)
            raise
        patch.applied += 1
        if patch.applied == len(self._units):
            self._failures = 0
            logger.info("%s %s", TRANSFER_DONE, patch.after.label)

    async def abandon(self, error: EngineError) -> None:
        """Give up a transfer that has failed. Raises `RunError` if too many have in a row."""
        self._patch, self._given_up = None, True
        self._count_failure(error)
        await self._transfer.close()
        with suppress(EngineError):
            await all_of([engine.client.abandon_transfer() for unit in self._units for engine in unit.engines])

    def _count_failure(self, error: EngineError) -> None:
        self._failures += 1
        if self._failures >= _MAX_FAILED_TRANSFERS:
            raise RunError(
                f"{_MAX_FAILED_TRANSFERS} weight transfers in a row have failed. The last: {error}. {KNOWN_VLLM}"
            )
        logger.error("%s %s", TRANSFER_FAILED, error)

    def previous(self) -> Weights | None:
        """The weights that all units have, if a delta can start from them."""
        held = [self._sent if self._transfer.is_open else unit.loaded for unit in self._units]
        pairs = zip(held, self._units, strict=True)
        return held[0] if all(each and each.label == unit.label and not each.is_base for each, unit in pairs) else None
