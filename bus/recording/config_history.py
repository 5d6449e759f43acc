"""The settings that each step was trained with, in a run that was resumed with others."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from bus.recording.index import Mark
from bus.recording.reader import Recording
from schemas.config.loading import load_config, parse_config
from schemas.config.run import RunConfig
from schemas.errors import ConfigError
from schemas.events import RunConfigured, StepTrained
from schemas.runtime.files import write_durably
from schemas.runtime.run_dir import RunDir

ConfigSource = Path | RunConfigured


class ConfigHistory:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._run_dir = recording.run_dir
        self._latest: Mark | None = None
        self._by_step: dict[int, Mark] = {}
        """A step that was trained again has its later config."""
        self._last_trained = max((mark.step for mark in recording.index.marks(StepTrained.topic)), default=0)
        for mark in recording.index.marks(RunConfigured.topic, StepTrained.topic):
            if mark.topic == RunConfigured.topic:
                self._latest = mark
            elif self._latest:
                self._by_step[mark.step] = self._latest

    def source_of(self, step: int) -> ConfigSource:
        """Find the config of `step`.

        It is `config.toml` while that has the step's settings, since a user who moves a run's inputs corrects their
        paths in that file.
        """
        if step in self._by_step and self._latest:
            recorded = self._recording.event(self._by_step[step], RunConfigured)
            latest = self._recording.event(self._latest, RunConfigured)
            then, present = self.load(recorded), self.load(self._run_dir.config)
            changed_by_a_resume = not train_alike(then, self.load(latest))
            # A resume that is still queued has written the file, and not yet its event.
            changed_in_the_file = not train_alike(_without_folders(then), _without_folders(present))
            return recorded if changed_by_a_resume or changed_in_the_file else self._run_dir.config
        return self._file_of(step)

    def recorded(self, step: int) -> ConfigSource:
        """The whole config of `step` as it was then, with its paths. A step that is yet to be trained has the latest."""
        if step in self._by_step:
            return self._recording.event(self._by_step[step], RunConfigured)
        return self.latest() if step > self._last_trained else self._file_of(step)

    def latest(self) -> ConfigSource:
        """The config that the run last had."""
        return self._recording.event(self._latest, RunConfigured) if self._latest else self._run_dir.config

    def stretches(self, steps: range) -> list[tuple[range, ConfigSource]]:
        """Split `steps` wherever their `recorded` config changes."""
        found = []
        for _, same in groupby(steps, key=lambda step: self._by_step.get(step) or self._file_of(step)):
            numbers = list(same)
            found.append((range(numbers[0], numbers[-1] + 1), self.recorded(numbers[0])))
        return found

    def differ(self, step: int, other: int) -> bool:
        return not train_alike(self.load(self.source_of(step)), self.load(self.source_of(other)))

    def load(self, source: ConfigSource, overrides: Sequence[str] = ()) -> RunConfig:
        if isinstance(source, Path):
            return load_config(source, overrides)
        return parse_config(source.toml, self._run_dir.recording, overrides)

    def _file_of(self, step: int) -> Path:
        """The config of a step that has none among the events."""
        later = [end for end in self._run_dir.steps_with_kept_configs() if end >= step]
        return self._run_dir.config_until(min(later)) if later else self._run_dir.config


def train_alike(config: RunConfig, other: RunConfig) -> bool:
    """Whether the two make the same update of the same manifest."""
    return _training(config) == _training(other)


def keep_outgoing_config(run_dir: RunDir, incoming: RunConfig, recording: Recording) -> None:
    """Keep the config of steps that have none among their events, before `incoming` replaces it.

    Those are the steps of format 1, through the checkpoint. Later ones will be trained again.
    """
    with suppress(ConfigError):
        if train_alike(load_config(run_dir.config), incoming):
            return
        step = recording.checkpoint_step()
        if step and _first_step_is_unconfigured(recording) and not run_dir.config_until(step).exists():
            write_durably(run_dir.config_until(step), run_dir.config.read_bytes())


def _first_step_is_unconfigured(recording: Recording) -> bool:
    marks = recording.index.marks(RunConfigured.topic, StepTrained.topic)
    return bool(marks) and marks[0].topic == StepTrained.topic


def _without_folders(config: RunConfig) -> RunConfig:
    """A copy that names the user's loss and loop without the folders that they are in."""
    trainer = config.trainer
    loss = trainer.loss.model_copy(update={"type": Path(trainer.loss.type).name})
    trainer = trainer.model_copy(update={"loss": loss, "loop": trainer.loop and Path(trainer.loop).name})
    return config.model_copy(update={"trainer": trainer})


def _training(config: RunConfig) -> object:
    """The settings on which a step's update depends."""
    schedule_length = None if config.trainer.lr_decay == "constant" else config.max_steps
    sampling, packer = config.sampling, config.packer
    loss_divisor = sampling.max_tokens if config.trainer.loss.aggregation == "constant" else None
    scoring = config.model.dtype, sampling.temperature, sampling.truncates, config.teacher is None
    packing = packer.max_tokens, packer.pad_multiple, Path(packer.advantage).name
    return config.trainer, config.seed, schedule_length, loss_divisor, scoring, packing
