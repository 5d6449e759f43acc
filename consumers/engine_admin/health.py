"""The engines' health checks. They go on while an admin call waits for its answer, and can end that wait."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from consumers.engine_admin.changes import Changes
from consumers.engine_admin.unit import Engine, Unit
from schemas.errors import EngineError
from schemas.runtime.tasks import background

_CHECK_INTERVAL_S = 1.0
_FAILED_CHECKS_TO_GIVE_UP = 3
"""After this many failed health checks in a row, the calls that are waiting for the engine are given up."""


class HealthChecks:
    def __init__(self, changes: Changes, announce: Callable[[Unit], None]) -> None:
        """`announce` is called with an engine's unit after each check."""
        self._changes = changes
        self._announce = announce

    async def keep_checking(self, unit: Unit, engine: Engine) -> None:
        """Check an engine's health, and tell it whether the router is to send it requests, for ever."""
        while True:
            told = unit.in_rotation
            try:
                await engine.client.check_in("in" if told else "out")
                engine.health_problem, engine.failed_checks, engine.told_in = None, 0, told
            except EngineError as error:
                engine.health_problem = str(error)
                engine.failed_checks += 1
            self._announce(unit)
            await self._changes.until_changed(lambda: unit.in_rotation, told, _CHECK_INTERVAL_S)

    async def while_healthy(self, units: Sequence[Unit], work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, and raise `EngineError` if one of the engines meanwhile keeps failing its health check.

        A call to a node that has been cut off would otherwise wait for `admin_timeout_s`.
        """
        before = {engine: engine.failed_checks for unit in units for engine in unit.engines}

        def problem() -> str | None:
            for engine, count in before.items():
                before[engine] = min(count, engine.failed_checks)
                if engine.failed_checks >= count + _FAILED_CHECKS_TO_GIVE_UP:
                    return engine.health_problem
            return None

        async def give_up() -> None:
            await self._changes.until(problem)
            raise EngineError(str(problem()))

        async with background(give_up()):
            await work
