"""Checking published weights against their checksums, so that no engine serves damaged ones under a good label."""

import asyncio
from collections import deque
from pathlib import Path

from consumers.engine_admin.unit import Weights
from schemas.errors import DamageError, EngineError
from schemas.runtime.checksums import FileChecksum, FileState, read_checksums, verify_files

_REMEMBERED = 8
"""A slow engine may still be loading weights that are a few steps old."""


class DamagedWeights(DamageError):
    def __init__(self, directory: Path, damage: DamageError) -> None:
        super().__init__(f"the weights {directory.name} cannot be served: {damage}")
        self.directory = directory


class Verifier:
    """Reads each file once, however many engines load it and however many steps link to it."""

    def __init__(self) -> None:
        self._good: deque[dict[FileState, FileChecksum]] = deque(maxlen=_REMEMBERED)
        """The files of each of the latest weights that passed."""
        self._running: dict[tuple[Weights, bool], asyncio.Task[None]] = {}

    async def verify(self, weights: Weights, *, afresh: bool = False) -> None:
        """Raise `DamagedWeights`, or `EngineError` if they cannot be read. Callers at the same time share one check.

        A file that has passed, and has not been written to since, is read again only if `afresh`.
        """
        if not weights.checksum:
            return
        key = weights, afresh
        if key not in self._running:
            self._running[key] = asyncio.create_task(asyncio.to_thread(self._check, weights, afresh=afresh))
            self._running[key].add_done_callback(lambda _: self._forget(key))
        await asyncio.shield(self._running[key])

    async def confirm(self, weights: Weights) -> None:
        """After a load and before its label: verify any file that has changed since `verify`. Usually none is read."""
        if weights.checksum:
            await asyncio.to_thread(self._check, weights, afresh=False)

    def _forget(self, key: tuple[Weights, bool]) -> None:
        task = self._running.pop(key)
        if not task.cancelled():
            task.exception()  # Every caller may have gone, and asyncio would then log it as never retrieved.

    def _check(self, weights: Weights, *, afresh: bool) -> None:
        directory = Path(weights.source).parent if weights.is_adapter else Path(weights.source)
        try:
            checksums = read_checksums(directory, weights.checksum) or {}
            states = {name: FileState.of(directory / name) for name in checksums}
            good = {} if afresh else {state: each for files in list(self._good) for state, each in files.items()}
            verify_files(directory, {name: each for name, each in checksums.items() if good.get(states[name]) != each})
        except DamageError as damage:
            raise DamagedWeights(directory, damage) from None
        except OSError as error:
            raise EngineError(f"the engine admin cannot read the weights in {directory}: {error}") from None
        if (passed := {states[name]: each for name, each in checksums.items()}) not in list(self._good):
            self._good.append(passed)
