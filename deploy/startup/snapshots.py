"""Fixing each model on the hub to one snapshot, which the run then keeps for good.

The snapshot's directory goes into the run's `config.toml`. Every process reads the model from there, so none of them
calls the hub, and a newer commit on the hub cannot reach a run that has begun.
"""

from contextlib import suppress
from pathlib import Path

from deploy.startup.identity import stored_settings
from deploy.startup.model_files import fingerprint_weights, has_every_file
from schemas.config.loading import load_config
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, ModelError, RunError
from schemas.model.teacher import naming_teachers_keys
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


def with_snapshots(config: RunConfig, run_dir: RunDir, mode: RunMode) -> RunConfig:
    """Return `config` with the snapshots of the run in `run_dir`, downloading any that are needed. Raises `ModelError`."""
    model = with_snapshot(_inherit(config.model, run_dir), started_with=_started_with(run_dir, "model.name"))
    config = config.model_copy(update={"model": model})
    if not (mode.generates and config.teacher and (teacher := _teachers_model(config))):
        return config
    with naming_teachers_keys():
        teacher = with_snapshot(_inherit(teacher, run_dir), started_with=_started_with(run_dir, "teacher"))
    return config.model_copy(update={"teacher": config.teacher.model_copy(update={"snapshot": teacher.snapshot})})


def with_snapshot(model: ModelConfig, *, started_with: str | None = None) -> ModelConfig:
    """Return `model` with a snapshot on this machine, if it is on the hub. Raises `ModelError`.

    `started_with` is the fingerprint of the run's weights. It finds the snapshot of a run from before they were noted.
    """
    if has_every_file(Path(model.snapshot)) if model.snapshot else Path(model.source).exists():
        return model
    from deploy.startup import hub  # A local model does not pay for importing the hub's client.

    if model.snapshot:
        snapshot = hub.same_snapshot(model.name, Path(model.snapshot))
    else:
        candidates = hub.cached_snapshots(model.name) if started_with else []
        matching = (each for each in candidates if _fingerprint(each) == started_with)
        snapshot = next(matching, None) or hub.latest_snapshot(model.name)
    return model.model_copy(update={"snapshot": str(snapshot)})


def require_snapshots_here(config: RunConfig, mode: RunMode) -> None:
    """Raise `RunError` if this node does not see a snapshot that the job's first node found."""
    for model in config.model, _teachers_model(config) if mode.generates else None:
        if model and model.snapshot and not Path(model.snapshot).is_dir():
            raise RunError(
                f"it does not see {model.name} in {model.snapshot}; set HF_HOME to a directory that all nodes share"
            )


def _teachers_model(config: RunConfig) -> ModelConfig | None:
    teacher = config.teacher
    return ModelConfig(name=teacher.name, snapshot=teacher.snapshot) if teacher and teacher.name else None


def _inherit(model: ModelConfig, run_dir: RunDir) -> ModelConfig:
    """Give `model` the snapshot that the run has of it. A user resumes with their own config, which names none."""
    if model.snapshot or Path(model.source).exists():
        return model
    with suppress(ConfigError):  # A new run has no config yet.
        stored = load_config(run_dir.config)
        for earlier in stored.model, _teachers_model(stored):
            if earlier and earlier.name == model.name:
                return model.model_copy(update={"snapshot": earlier.snapshot})
    return model


def _started_with(run_dir: RunDir, key: str) -> str | None:
    """The fingerprint of a model in the run's identity, if it has one."""
    return stored_settings(run_dir).get(key, "").rpartition(" ")[2] or None


def _fingerprint(snapshot: Path) -> str | None:
    with suppress(ModelError):
        return fingerprint_weights(snapshot)
    return None
