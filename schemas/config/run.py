"""The whole config of a run, and the sections that several services read."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from schemas.config.inference import InferenceConfig
from schemas.config.monitor import MonitorConfig
from schemas.config.rollouts import Environments, EvalConfig, RolloutsConfig, SamplingConfig
from schemas.config.section import CodeName, InputPath, Section, locate
from schemas.config.slurm import SlurmConfig
from schemas.config.supervisor import SupervisorConfig
from schemas.config.trainer import CheckpointConfig, TrainerConfig

TINY_MODEL = "rollbus:tiny-moe"
MAX_ROLLOUTS_PER_STEP = 32768
"""A step's manifest lists them all, and must fit in one event."""


class ModelConfig(Section):
    name: Annotated[str, Field(min_length=1)]
    """A Hugging Face model's name or directory. `rollbus:tiny-moe` is the demo's model, which starts from random weights."""
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """The precision that engines and the trainer compute in, and of published weights."""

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
        """What to hand to `from_pretrained`."""
        return str(files("schemas") / "tiny_moe") if self.name == TINY_MODEL else self.name

    @property
    def directory(self) -> str:
        """Where its files are, once it has been downloaded."""
        if Path(self.source).exists():
            return self.source
        from huggingface_hub import try_to_load_from_cache  # A local model does not pay for this import.

        cached = try_to_load_from_cache(self.name, "config.json")
        return str(Path(cached).parent) if isinstance(cached, str) else self.name


class BusConfig(Section):
    url: str | list[str] | None = None
    """A NATS server, or the servers of a cluster. Unset, `rollbus run` starts its own, and a service started by hand uses `nats://127.0.0.1:4222`."""
    spill_bytes: NonNegativeInt = 64 << 10
    """A payload larger than this is a file in the run directory, and does not cross the bus."""
    max_bytes: Annotated[int, Field(ge=1 << 20)] = 1 << 30
    """Room for payloads in the broker's store. Payloads that find it full become files."""
    replicas: Annotated[int, Field(ge=1, le=5)] = 1
    """Copies of each stream in a cluster."""
    timeout_s: PositiveFloat = 120
    """How long a service bears a server that has stopped answering."""
    credentials_file: InputPath | None = None
    """A NATS `.creds` file."""
    token_env: str | None = None
    """The environment variable that holds the server's token."""
    user: str | None = None
    """The user to connect as."""
    password_env: str | None = None
    """The environment variable that holds that user's password."""
    tls_ca: InputPath | None = None
    """The authority that signed the server's certificate."""
    tls_cert: InputPath | None = None
    """A client certificate."""
    tls_key: InputPath | None = None
    """The client certificate's key."""


class RecordingConfig(Section):
    keep_steps: NonNegativeInt | None = None
    """Delete the payloads of groups that were settled more than this many steps before the last complete checkpoint. Unset, all are kept. Events always are."""


class PackerConfig(Section):
    processes: PositiveInt = 1
    """Packers to start."""
    groups_per_step: PositiveInt = 32
    """Groups in one optimiser step."""
    max_policy_lag: NonNegativeInt = 1
    """Drop a group whose oldest token was sampled more than this many steps before the weights that would train on it."""
    max_tokens: Annotated[int, Field(ge=2)] = 8192
    """Capacity of one micro-batch, padding included. A longer sample is truncated."""
    pad_multiple: PositiveInt = 8
    """Micro-batches are padded to a multiple of this, within `max_tokens`."""
    advantage: CodeName = "mean"
    """`mean`, `normalized`, `leave_one_out`, or your own function from a group's rewards to its advantages."""
    drop_no_signal: bool = False
    """Drop a group whose rewards are all equal, and sample another in its place."""
    memory_bytes: PositiveInt = 256 << 20
    """Payloads that a packer keeps in memory between checking a group and building its micro-batches."""


class RunConfig(Section):
    max_steps: PositiveInt = 100
    """Optimiser steps to train."""
    seed: NonNegativeInt = 0
    """Decides the order of tasks, and any random weights."""
    model: ModelConfig
    env: Environments = Field(default_factory=dict)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    rollouts: RolloutsConfig = Field(default_factory=RolloutsConfig)
    packer: PackerConfig = Field(default_factory=PackerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    bus: BusConfig = Field(default_factory=BusConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    recording: RecordingConfig = Field(default_factory=RecordingConfig)
    supervisor: SupervisorConfig = Field(default_factory=SupervisorConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)

    @property
    def with_routes(self) -> bool:
        """Whether rollouts are to carry their routed experts, if the model has any."""
        return self.inference.can_return_routes and self.inference.return_routed_experts is not False

    @property
    def evaluates(self) -> bool:
        return bool(self.eval.env) or any(env.holdout for env in self.env.values())

    def evaluates_at(self, step: int) -> bool:
        return self.evaluates and (step == self.max_steps or step % (self.eval.every or self.max_steps) == 0)

    @model_validator(mode="after")
    def _evaluation_has_its_tasks(self) -> Self:
        if not self.evaluates and self.eval != EvalConfig():
            raise ValueError("eval has no tasks; add an [eval.env.NAME] section, or set env.NAME.holdout")
        if both := [name for name, env in self.env.items() if env.holdout and name in self.eval.env]:
            raise ValueError(f"env.{both[0]}.holdout and eval.env.{both[0]} would share a name; rename one")
        return self

    @model_validator(mode="after")
    def _replay_has_its_routes(self) -> Self:
        if not self.inference.can_return_routes and (
            self.trainer.replay_routes or self.inference.return_routed_experts
        ):
            raise ValueError(
                "llm-d cannot return routed experts under prefill/decode; use vllm-router, "
                "or set trainer.replay_routes = false and leave inference.return_routed_experts unset"
            )
        if self.trainer.replay_routes and not self.with_routes:
            raise ValueError("trainer.replay_routes needs routes, and inference.return_routed_experts is false")
        return self

    @model_validator(mode="after")
    def _a_step_fits_in_its_manifest(self) -> Self:
        if (rollouts := self.packer.groups_per_step * self.rollouts.group_size) > MAX_ROLLOUTS_PER_STEP:
            raise ValueError(
                f"packer.groups_per_step times rollouts.group_size is {rollouts}, "
                f"and a step holds at most {MAX_ROLLOUTS_PER_STEP} rollouts"
            )
        return self


def demo_config_path() -> Path:
    return Path(str(files("schemas") / "demo.toml"))
