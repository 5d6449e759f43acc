"""Config of where the monitor sends metrics."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from schemas.config.section import Section


class PrometheusConfig(Section):
    port: Annotated[int, Field(ge=1, le=65535)]
    """Where `/metrics` is served."""
    host: str = "127.0.0.1"
    """The address to bind."""


class WandbConfig(Section):
    project: str
    """With this section the monitor logs to Weights & Biases."""
    entity: str | None = None
    """Unset, your default."""
    name: str | None = None
    """The run's display name. Unset, that of the run directory."""
    mode: Literal["online", "offline", "shared"] = "online"
    """`shared` joins a run that another process owns, and never finishes it."""
    run_id: str | None = None
    """Needed for `shared`. Unset, an id that stays with the run directory, so that a resume continues the same run."""

    @model_validator(mode="after")
    def _a_shared_run_is_named(self) -> Self:
        if self.mode == "shared" and not self.run_id:
            raise ValueError('mode = "shared" needs the run_id of the run to join')
        return self


class MonitorConfig(Section):
    tensorboard: bool = False
    """Write TensorBoard's files to `tensorboard/` in the run directory."""
    prometheus: PrometheusConfig | None = None
    wandb: WandbConfig | None = None
