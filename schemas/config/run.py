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
    """The whole config of a run, with an attribute for each key and section, as in `config.trainer.lr`. It is frozen."""

    max_steps: PositiveInt = 100
    """The number of steps to train. Each step trains on `packer.groups_per_step` new groups."""
    seed: Annotated[int, Field(ge=0, le=2**64 - 1)] = 0
    """Seeds the order of tasks, the choice of held-out tasks, and any randomly initialised weights."""
    model: ModelConfig
    """The policy: the model that is trained. [Deployment](deployment.md#models-from-the-hub) explains how it is downloaded."""
    env: Environments = Field(default_factory=dict)
    """One training environment: a set of tasks and the way to score them. Write a section for each, with a `NAME` of letters, digits, `_` and `-`. See [Environments](environments.md) and [Rewards](rewards.md)."""
    eval: EvalConfig = Field(default_factory=EvalConfig)
    """Evaluation during training, on the tasks of `[eval.env.NAME]` and those that `env.NAME.holdout` sets aside. See [Evaluation](evaluation.md)."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How the engines sample replies. See [Training](training.md#sampling) and [Chat models](chat-models.md)."""
    rollouts: RolloutsConfig = Field(default_factory=RolloutsConfig)
    """The workers, which run the environments against the engines and compute rewards. A worker drops a whole group when one of its rollouts fails: see [Environments](environments.md#drops)."""
    packer: PackerConfig = Field(default_factory=PackerConfig)
    """The packer, which collects finished groups into steps, computes advantages, and packs samples into micro-batches. The batch size and the staleness limit are set here. See [Packing](packing.md) and [Training](training.md#slow-groups)."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    """The trainer's parallelism, memory use, safety checks and optimiser, which is AdamW. See [Training](training.md) and [Parallelism](parallelism.md)."""
    teacher: TeacherConfig | None = None
    """With this section, a teacher model scores every sampled token, for on-policy distillation. Set either `name` or `url`, and set `trainer.loss.distill_coef` to train towards the teacher. See [Distillation](distillation.md)."""
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """Checkpoints hold the weights and the optimiser's state, and a run resumes from its latest checkpoint. See [Weights](weights.md)."""
    keep_models: KeepModelsConfig = Field(default_factory=KeepModelsConfig)
    """Which steps' weights to keep as Hugging Face models, besides the final weights. See [Evaluation](evaluation.md#keeping-models)."""
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    """The inference engines, and how they get new weights. See [Engines](engines.md)."""
    bus: BusConfig = Field(default_factory=BusConfig)
    """The connection to the broker: the NATS JetStream server through which rollbus's processes exchange events. A *payload* is a group's arrays, such as its tokens and logprobs. See [Reliability](reliability.md#your-own-nats)."""
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    """Where metrics are sent, besides `metrics.jsonl` in the run directory. See [Monitoring](monitoring.md)."""
    recording: RecordingConfig = Field(default_factory=RecordingConfig)
    """The recording is the copy of every event and rollout in the run directory. [Replay](debugging.md), [forking](forking.md) and [rescoring](rescoring.md) read it."""
    supervisor: SupervisorConfig = Field(default_factory=SupervisorConfig)
    """The supervisor starts the run's processes, and restarts any that crash or hang. See [Reliability](reliability.md)."""
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)
    """The job that `rollbus submit` sends to SLURM. See [Deployment](deployment.md#slurm)."""

    @property
    def with_routes(self) -> bool:
        """Whether rollouts carry their routes (the experts that each token used), if the model is an MoE."""
        inference = self.inference
        if inference.return_routed_experts is not None:
            return inference.return_routed_experts
        # An earlier release had no routes in this shape. Its runs must resume and replay with their own config.
        if isinstance(inference.router, LlmdConfig) and inference.disaggregated:
            return self.trainer.replay_routes
        return True

    @property
    def max_sample_tokens(self) -> int:
        """The length above which a sample is truncated.

        It is `packer.max_tokens * trainer.context_parallel`, or `packer.max_tokens` alone under your own `trainer.loop`.
        """
        return self.packer.max_tokens * (1 if self.trainer.loop else self.trainer.context_parallel)

    @property
    def evaluates(self) -> bool:
        """Whether the run has tasks to evaluate on."""
        return bool(self.eval.env) or any(env.holdout for env in self.env.values())

    @property
    def difficulty(self) -> dict[str, DifficultyConfig]:
        """The `[env.NAME.difficulty]` section of each environment that has such a section, by the environment's name."""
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
        """Whether the weights of `step` are evaluated. Step 0 stands for the starting model."""
        return self.evaluates and (step == self.max_steps or step % (self.eval.every or self.max_steps) == 0)

    def for_evaluation(self) -> Self:
        """Return the config that `rollbus eval` uses, which leaves out the environments that only train.

        If the run has no evaluation tasks, every training environment is evaluated whole.
        """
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
