"""Config of the teacher, the model that on-policy distillation trains towards."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from schemas.config.inference import Url
from schemas.config.model import TINY_MODEL, snapshot_of_name
from schemas.config.section import InputPath, PerCluster, PerNode, Port, Program, Section, locate
from schemas.config.vllm import VllmRoleConfig

_KEYS_OF_A_URL = {"url", "credential_file", "timeout_s"}


class TeacherVllmConfig(VllmRoleConfig):
    python: Program | None = None
    """The interpreter of an environment that has vLLM. Unset, `inference.vllm.python`."""


class TeacherConfig(Section):
    name: Annotated[str, Field(min_length=1)] | None = None
    """A Hugging Face model's name or directory, for rollbus to serve as the teacher. It needs the student's vocabulary."""
    snapshot: str | None = None
    """As `model.snapshot`."""
    url: Url | None = None
    """In place of `name`: a vLLM that you started, as `http://host:port`."""
    credential_file: InputPath | None = None
    """For `url`: a file that holds the server's API key."""
    timeout_s: PositiveFloat = 3600
    """How long a group may wait for its scores. After that its worker exits, and the group is issued again."""
    engine: Literal["embedded", "vllm"] | None = None
    """`embedded` or `vllm`. Unset, `inference.engine`."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """`float32` or `bfloat16`. Unset, `model.dtype`."""
    replicas: PerNode = 1
    """Engines that serve the teacher."""
    tensor_parallel: PerCluster = 1
    """For vLLM: GPUs of each replica."""
    max_num_seqs: PositiveInt = 256
    """Samples that one replica scores at once."""
    port: Port = 0
    """Replicas listen on this port plus their rank. 0 takes free ones."""
    vllm: TeacherVllmConfig = Field(default_factory=TeacherVllmConfig)
    """For the teacher alone. It takes no arguments or variables from `inference.vllm`."""

    _snapshot_of_name = field_validator("snapshot")(snapshot_of_name)

    @field_validator("name")
    @classmethod
    def _the_model_has_weights(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name == TINY_MODEL:
            raise ValueError(f"{TINY_MODEL} has no weights to teach with; name the final weights of `rollbus demo`")
        return name and str(locate(name, info) or name)

    @model_validator(mode="after")
    def _it_is_named_or_reached(self) -> Self:
        if (self.name is None) == (self.url is None):
            raise ValueError("set one of name, for a model that rollbus serves, and url, for a server of yours")
        if self.url and (asked := self.model_dump(exclude=_KEYS_OF_A_URL, exclude_defaults=True)):
            raise ValueError(f"{min(asked)} is for a teacher that rollbus serves, and url names a server of yours")
        if self.name and self.credential_file:
            raise ValueError("credential_file needs url")
        if self.port + self.replicas - 1 > 65535:
            raise ValueError(f"{self.replicas} ports from port = {self.port} run past port 65535")
        return self
