"""Finding what trained in a run whose `identity.json`, from an earlier release, does not say."""

import tomllib
from contextlib import suppress

from pydantic import BaseModel

from bus.recording.reader import Recording
from deploy.startup.identity import Settings, trained_shape
from schemas.config.trainer import LoraConfig
from schemas.errors import RecordingError
from schemas.events import RunConfigured
from schemas.runtime.run_dir import RunDir


class _Trainer(BaseModel):
    """The rest of an old config is ignored, since it may name files that have moved."""

    lora: LoraConfig | None = None
    train_only: tuple[str, ...] = ()


def earlier_shape(run_dir: RunDir) -> Settings:
    """Return the `trained_shape` of the run's last checkpoint, or nothing if no config of the run can be read."""
    with suppress(FileNotFoundError, ValueError):
        trainer = _Trainer.model_validate(tomllib.loads(_config_of_checkpoint(run_dir)).get("trainer", {}))
        return trained_shape(trainer.lora, trainer.train_only)
    return {}


def _config_of_checkpoint(run_dir: RunDir) -> str:
    """`config.toml` is the last resort: the user may have edited it, or a resume that was then refused replaced it."""
    recording = Recording(run_dir)
    step = recording.checkpoint_step()
    if saved := recording.checkpoints().get(step):
        configs = [mark for mark in recording.index.marks(RunConfigured.topic) if mark.position < saved.position]
        with suppress(RecordingError, IndexError):  # Format 1 recorded no config.
            return recording.event(configs[-1], RunConfigured).toml
    kept = run_dir.config_until(step)
    return (kept if kept.exists() else run_dir.config).read_text(encoding="utf-8")
