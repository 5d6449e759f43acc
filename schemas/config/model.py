"""Config of the model."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from schemas.config.section import Section, locate

TINY_MODEL = "rollbus:tiny-moe"


def snapshot_of_name(snapshot: str | None, info: ValidationInfo) -> str | None:
    """Validate a section's `snapshot`: drop one that is left from an earlier `name`, as after `--set model.name=...`."""
    name = info.data.get("name")
    if snapshot and name and Path(snapshot).parent.parts[-2:] == snapshots_folder(name).parts:
        return snapshot
    return None


def snapshots_folder(name: str) -> Path:
    """Where the hub's cache keeps the snapshots of the model `name`, relative to the cache."""
    return Path(f"models--{name.replace('/', '--')}", "snapshots")


class ModelConfig(Section):
    """The `[model]` section of the config."""

    name: Annotated[str, Field(min_length=1)]
    """A model's name on the Hugging Face hub, or its local directory. `rollbus:tiny-moe` is the demo's model, which starts from random weights."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """The precision in which the engines and the trainer compute, and in which weights are published."""
    snapshot: str | None = None
    """For a model from the hub: the directory of the downloaded revision, which pins the run to that revision. rollbus sets this key itself, and ignores a value that belongs to another model."""

    _snapshot_of_name = field_validator("snapshot")(snapshot_of_name)

    @field_validator("name")
    @classmethod
    def _directories_become_absolute(cls, name: str, info: ValidationInfo) -> str:
        return str(locate(name, info) or name)

    @property
    def random_init(self) -> bool:
        """Whether `source` has no weights, so that the trainer draws them from the run's seed."""
        return self.name == TINY_MODEL

    @property
    def source(self) -> str:
        """The name or directory to pass to `from_pretrained`."""
        return str(files("schemas") / "demo" / "tiny_moe") if self.name == TINY_MODEL else self.snapshot or self.name

    @property
    def directory(self) -> str:
        """The local directory of the model's files, or `name` if the model has not been downloaded yet."""
        if self.snapshot or Path(self.source).exists():
            return self.source
        from huggingface_hub import try_to_load_from_cache  # A local model does not pay for this import.

        cached = try_to_load_from_cache(self.name, "config.json")
        return str(Path(cached).parent) if isinstance(cached, str) else self.name

    def without_missing_snapshot(self) -> Self:
        """Return the config with `snapshot` unset if that directory is missing, as in a run copied from elsewhere."""
        return (
            self.model_copy(update={"snapshot": None}) if self.snapshot and not Path(self.snapshot).is_dir() else self
        )
