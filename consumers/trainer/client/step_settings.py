"""The config of the step that a trainer is at. Every rank takes it from the step's manifest, so they all agree."""

from bus.log import Log
from schemas.config.run import RunConfig
from schemas.config.steering import changes_at, config_at
from schemas.errors import RunError
from schemas.events import BatchesBuilt, SettingChange, SettingsChanged
from schemas.runtime.live import note_loop_follows_settings
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


class StepSettings:
    def __init__(self, config: RunConfig, run_dir: RunDir, mode: RunMode, rank: int) -> None:
        self.config = config
        """The config of the step that was handed out last."""
        self.changes: list[SettingChange] = []
        """The changes of `rollbus set` that are in `config`."""
        self.last_step = mode.last_step
        """The step after which the run ends, unless a later step changes that."""
        self.planned_last_step = mode.last_step
        """The last step under every change that was known at the start, including those that had yet to take effect."""
        self._launched = config
        self._run_dir = run_dir
        self._mode = mode
        self._rank = rank
        self._is_read = False

    async def start_at(self, step: int, log: Log) -> None:
        """Take up the changes that `step` had. No later request alters those, so the ranks may ask at different times."""
        entry = await log.last(SettingsChanged.topic)
        settings = entry.event if entry and isinstance(entry.event, SettingsChanged) else None
        self._take_up(settings, step)
        self.planned_last_step = self._mode.steered_last_step(settings)
        if not self._mode.replay:  # A replay has its changes in its manifests alone.
            self.last_step = self.config.max_steps

    def begin(self, built: BatchesBuilt) -> None:
        self._take_up(SettingsChanged(changes=built.settings), built.step)
        self.last_step = max(self.config.max_steps, built.step)
        if self._mode.replay:
            self.last_step = min(self.last_step, self._mode.last_step)

    def _take_up(self, settings: SettingsChanged | None, step: int) -> None:
        self.config = config_at(self._launched, settings, step)
        self.changes = changes_at(self._launched, settings, step)

    def read(self) -> RunConfig:
        """Give `config` to the training loop. That tells `rollbus set` that a user's loop follows its changes."""
        if not self._is_read and self._rank == 0 and self._launched.trainer.loop:
            note_loop_follows_settings(self._run_dir, self._launched.trainer.loop)
        self._is_read = True
        return self.config

    def require_followed(self, step: int) -> None:
        """Raise `RunError` if `step` has a changed rate or loss, and the training loop cannot have known."""
        if not self._is_read and self.config.trainer != self._launched.trainer:
            raise RunError(
                f"`rollbus set` has changed the trainer's settings for step {step}, and trainer.loop has ignored that; "
                "have it take them from session.step_config at each step"
            )
