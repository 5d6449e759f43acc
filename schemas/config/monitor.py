"""Config of where the monitor sends metrics."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from schemas.config.section import Section


class PrometheusConfig(Section):
    port: Annotated[int, Field(ge=1, le=65535)]
    """The port to listen on."""
    host: str = "127.0.0.1"
    """The address to listen on."""


class WandbConfig(Section):
    project: str
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team. Unset: your default entity."""
    name: str | None = None
    """The W&B run's display name. Unset: the name of the run directory."""
    mode: Literal["online", "offline", "shared"] = "online"
    """`online` uploads metrics, and `offline` only writes W&B's local files. `shared` logs to a W&B run that another process owns, and never finishes that run."""
    run_id: str | None = None
    """The W&B run's id, which `shared` requires. Unset: an id that stays with the run directory, so that a resume continues the same W&B run."""

    @model_validator(mode="after")
    def _a_shared_run_is_named(self) -> Self:
        if self.mode == "shared" and not self.run_id:
            raise ValueError('mode = "shared" needs the run_id of the run to join')
        return self


class MonitorConfig(Section):
    tensorboard: bool = False
    """Write TensorBoard's files to `tensorboard/` in the run directory."""
    prometheus: PrometheusConfig | None = None
    """With this section, metrics are served at `/metrics` for Prometheus to scrape."""
    wandb: WandbConfig | None = None
    """With this section, metrics are logged to Weights & Biases."""
