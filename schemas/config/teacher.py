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
    """The Python interpreter that runs the teacher's vLLM. Unset: `inference.vllm.python`."""


class TeacherConfig(Section):
    name: Annotated[str, Field(min_length=1)] | None = None
    """A model's name on the Hugging Face hub, or its local directory, for rollbus to serve as the teacher. It must have the same vocabulary as the policy."""
    snapshot: str | None = None
    """Pins the teacher's revision, as `model.snapshot` pins the policy's."""
    url: Url | None = None
    """The address of a vLLM server that you started with the teacher, as `http://host:port`."""
    credential_file: InputPath | None = None
    """For `url`: a file that holds the server's API key."""
    timeout_s: PositiveFloat = 3600
    """How long a worker waits for the teacher to score a group. After that the worker exits, and the group is handed out again."""
    engine: Literal["embedded", "vllm"] | None = None
    """The kind of engine that serves the teacher. Unset: `inference.engine`."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision in which the teacher computes. Unset: `model.dtype`."""
    replicas: PerNode = 1
    """The number of engines that serve the teacher."""
    tensor_parallel: PerCluster = 1
    """For vLLM: the tensor-parallel size, which is the number of GPUs of each replica."""
    max_num_seqs: PositiveInt = 256
    """The most samples that one replica scores at the same time."""
    port: Port = 0
    """Replica `i` listens on `port + i`. With 0, each replica takes a free port."""
    vllm: TeacherVllmConfig = Field(default_factory=TeacherVllmConfig)
    """How the teacher's vLLM is started. The teacher inherits no `args` or `env` from `[inference.vllm]`."""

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
