"""Config of the engines and the router in front of them."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from schemas.config.section import Port, Section


class ServerConfig(Section):
    host: str = "127.0.0.1"
    """The address that the one public URL binds on a single machine."""
    port: Port = 8000
    """The port of the one public URL. 0 takes a free one."""


class DeploymentConfig(Section):
    type: Literal["single_node", "disaggregated"] = "single_node"
    """The shape of the deployment."""
    engines_per_node: PositiveInt = 1
    """Engines on each inference node."""


class InferenceConfig(Section):
    engine: Literal["embedded"] = "embedded"
    """What serves the model."""
    server: ServerConfig = Field(default_factory=ServerConfig)
    backend_port: Port = 8100
    """Engines listen on this port plus their rank on their node. 0 takes free ones."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    max_model_len: PositiveInt | None = None
    """The longest prompt and completion together. Unset, the model's own limit."""
    max_num_seqs: PositiveInt = 256
    """Sequences that one engine decodes at once."""
    pause_mode: Literal["keep", "wait", "abort"] = "keep"
    """What a weight update does to requests in flight: freeze them, let them finish, or abort them for the worker to continue."""
    admin_timeout_s: PositiveFloat = 900
    """How long an engine may take over a pause or a reload."""
