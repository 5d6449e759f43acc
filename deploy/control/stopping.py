"""The checkpoint that a launcher takes before it stops a run."""

from collections.abc import Callable

from deploy.console.trained_steps import last_trained_step, metrics_version
from deploy.control.checkpointing import is_saved, save_trained_steps
from schemas.config.run import RunConfig
from schemas.errors import RollbusError
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


class FinalCheckpoint:
    """Make it before the run's processes start: what an earlier launch trained is in no trainer's memory."""

    def __init__(self, config: RunConfig, run_dir: RunDir, mode: RunMode) -> None:
        self._bus = config.bus
        self._timeout_s = config.supervisor.checkpoint_timeout_s
        self._run_dir = run_dir
        self._is_wanted = mode.generates and self._timeout_s > 0
        self._metrics_at_launch = metrics_version(run_dir)

    async def take(self, say: Callable[[str], None], hint: str = "") -> None:
        """Return once the trained steps are in a complete checkpoint, or cannot be. `hint` ends the first line said."""
        try:
            if not (step := await self._unsaved_step()):
                say(f"stopping{hint}")
                return
            say(f"stopping after a checkpoint that holds step {step}, within {self._timeout_s:g} s{hint}")
            if not await save_trained_steps(self._bus, self._run_dir, self._timeout_s):
                say(f"no checkpoint came in {self._timeout_s:g} s (supervisor.checkpoint_timeout_s); stopping now")
        except (RollbusError, OSError) as error:
            say(f"stopping without a checkpoint: {error}")

    async def _unsaved_step(self) -> int | None:
        """The last step that this launch has trained, unless a complete checkpoint holds it."""
        if not self._is_wanted or metrics_version(self._run_dir) == self._metrics_at_launch:
            return None
        step = last_trained_step(self._run_dir)
        return None if not step or await is_saved(self._run_dir, step) else step
