"""The whole config of a run, and the checks that span several sections."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

from schemas.config.bus import BusConfig, RecordingConfig
from schemas.config.inference import InferenceConfig
from schemas.config.keep_models import KeepModelsConfig, check_best_metric
from schemas.config.model import ModelConfig
from schemas.config.monitor import MonitorConfig
from schemas.config.packer import PackerConfig
from schemas.config.rollouts import (
    SHAPING_KEYS,
    DifficultyConfig,
    Environments,
    EvalConfig,
    RolloutsConfig,
    SamplingConfig,
)
from schemas.config.routers import LlmdConfig
from schemas.config.section import Section
from schemas.config.slurm import SlurmConfig
from schemas.config.supervisor import SupervisorConfig
from schemas.config.teacher import TeacherConfig
from schemas.config.trainer import CheckpointConfig, TrainerConfig

MAX_ROLLOUTS_PER_STEP = 32768
"""A step's manifest lists them all, and must fit in one event."""


class RunConfig(Section):
    max_steps: PositiveInt = 100
    """Steps to train."""
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] = 0
    """Decides the order of tasks, and any random weights."""
    model: ModelConfig
    env: Environments = Field(default_factory=dict)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    rollouts: RolloutsConfig = Field(default_factory=RolloutsConfig)
    packer: PackerConfig = Field(default_factory=PackerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    teacher: TeacherConfig | None = None
    """With this section, workers score every sample with a teacher, for [distillation](distillation.md)."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    keep_models: KeepModelsConfig = Field(default_factory=KeepModelsConfig)
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    bus: BusConfig = Field(default_factory=BusConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    recording: RecordingConfig = Field(default_factory=RecordingConfig)
    supervisor: SupervisorConfig = Field(default_factory=SupervisorConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)

    @property
    def with_routes(self) -> bool:
        """Whether rollouts are to carry their routed experts, if the model has any."""
        inference = self.inference
        if inference.return_routed_experts is not None:
            return inference.return_routed_experts
        # An earlier release had no routes in this shape. Its runs must resume and replay with their own config.
        if isinstance(inference.router, LlmdConfig) and inference.disaggregated:
            return self.trainer.replay_routes
        return True

    @property
    def max_sample_tokens(self) -> int:
        """The longest sample that is trained whole. rollbus's own loop gives each context rank `packer.max_tokens` of it."""
        return self.packer.max_tokens * (1 if self.trainer.loop else self.trainer.context_parallel)

    @property
    def evaluates(self) -> bool:
        return bool(self.eval.env) or any(env.holdout for env in self.env.values())

    @property
    def difficulty(self) -> dict[str, DifficultyConfig]:
        """The settings of the environments that sample by difficulty, by name."""
        return {name: env.difficulty for name, env in self.env.items() if env.difficulty}

    @property
    def teacher_replicas(self) -> int:
        """How many engines rollbus starts for the teacher."""
        return self.teacher.replicas if self.teacher and self.teacher.name else 0

    @property
    def teacher_engine(self) -> Literal["embedded", "vllm"]:
        """The kind of engine that serves `teacher.name`."""
        return (self.teacher and self.teacher.engine) or self.inference.engine

    def evaluates_at(self, step: int) -> bool:
        return self.evaluates and (step == self.max_steps or step % (self.eval.every or self.max_steps) == 0)

    def for_evaluation(self) -> Self:
        """Leave out the environments that only train. If no task is held out, every environment is evaluated whole."""
        whole = {name: env.without_training_settings() for name, env in self.env.items()}
        return self.model_copy(
            update={
                "env": {name: env for name, env in self.env.items() if env.holdout},
                "eval": self.eval if self.evaluates else self.eval.model_copy(update={"env": whole}),
                "keep_models": KeepModelsConfig(),
            }
        )

    @model_validator(mode="after")
    def _evaluation_has_its_tasks(self, info: ValidationInfo) -> Self:
        if not self.evaluates and self.eval != EvalConfig() and not _is_for_evaluation(info):
            raise ValueError("eval has no tasks; add an [eval.env.NAME] section, or set env.NAME.holdout")
        if both := [name for name, env in self.env.items() if env.holdout and name in self.eval.env]:
            raise ValueError(f"env.{both[0]}.holdout and eval.env.{both[0]} would share a name; rename one")
        return self

    @model_validator(mode="after")
    def _engines_can_serve_the_adapter(self) -> Self:
        if self.trainer.lora and self.trainer.lora.serve == "adapter":
            if self.model.random_init:
                raise ValueError('trainer.lora.serve = "adapter" needs a model with stored weights to add it to')
            if self.inference.weight_transfer != "filesystem":
                raise ValueError('trainer.lora.serve = "adapter" needs inference.weight_transfer = "filesystem"')
        return self

    @model_validator(mode="after")
    def _the_best_model_has_its_metric(self, info: ValidationInfo) -> Self:
        if self.keep_models.best is not None and not _is_for_evaluation(info):
            evaluated = [*(name for name, env in self.env.items() if env.holdout), *self.eval.env]
            check_best_metric(self.keep_models.best, evaluated, self.eval.pass_sizes)
        return self

    @model_validator(mode="after")
    def _reward_shaping_applies(self) -> Self:
        for name, env in self.env.items():
            if env.overlong_buffer_tokens > self.sampling.max_tokens:
                raise ValueError(
                    f"env.{name}.overlong_buffer_tokens is {env.overlong_buffer_tokens}, "
                    f"which is more than sampling.max_tokens = {self.sampling.max_tokens}"
                )
        for name, env in self.eval.env.items():
            if asked := SHAPING_KEYS.intersection(env.model_dump(exclude_defaults=True)):
                raise ValueError(f"eval.env.{name}.{min(asked)} applies to training alone")
        return self

    @model_validator(mode="after")
    def _a_signal_metric_has_its_filter(self) -> Self:
        for name, env in self.env.items():
            if env.signal_metric and not self.packer.drop_no_signal:
                raise ValueError(f"env.{name}.signal_metric needs packer.drop_no_signal = true")
        return self

    @model_validator(mode="after")
    def _replay_has_its_routes(self) -> Self:
        if self.trainer.replay_routes and not self.with_routes:
            raise ValueError("trainer.replay_routes needs routes, and inference.return_routed_experts is false")
        return self

    @model_validator(mode="after")
    def _every_update_has_a_group(self) -> Self:
        if self.trainer.updates_per_step > self.packer.groups_per_step:
            raise ValueError(
                f"trainer.updates_per_step = {self.trainer.updates_per_step} is more than packer.groups_per_step = "
                f"{self.packer.groups_per_step}, and each update needs a whole group"
            )
        return self

    @model_validator(mode="after")
    def _the_teacher_suits_the_run(self) -> Self:
        if not (teacher := self.teacher):
            return self
        if self.packer.drop_no_signal:
            raise ValueError(
                "packer.drop_no_signal would drop groups whose rewards are equal, and the teacher still gives those a "
                "signal; leave it off"
            )
        asked = teacher.model_dump(include={"tensor_parallel", "vllm"}, exclude_defaults=True)
        if asked and self.teacher_engine != "vllm":
            raise ValueError(f'teacher.{min(asked)} needs teacher.engine = "vllm"')
        return self

    @model_validator(mode="after")
    def _a_step_fits_in_its_manifest(self) -> Self:
        if (rollouts := self.packer.groups_per_step * self.rollouts.group_size) > MAX_ROLLOUTS_PER_STEP:
            raise ValueError(
                f"packer.groups_per_step times rollouts.group_size is {rollouts}, "
                f"and a step holds at most {MAX_ROLLOUTS_PER_STEP} rollouts"
            )
        return self


def _is_for_evaluation(info: ValidationInfo) -> bool:
    return bool(info.context and info.context.get("evaluating"))


def demo_config_path() -> Path:
    return Path(str(files("schemas") / "demo" / "demo.toml"))
