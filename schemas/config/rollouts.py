"""Config of environments, sampling and rollout workers."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from schemas.config.section import CodeName, InputPath, Section


class EnvConfig(Section):
    type: CodeName = "prompts"
    """`prompts` (a file and a reward), `reverse_digits`, or your own environment class."""
    weight: PositiveFloat = 1
    """This environment's share of the groups, relative to the others."""
    tasks: InputPath | None = None
    """For `prompts`: the file of tasks."""
    prompt_column: str = "prompt"
    """For `prompts`: the column that holds text or a list of messages."""
    answer_column: str = "answer"
    """For `prompts`: the column that a reward gets as `task.answer`."""
    system_prompt: str | None = None
    """For `prompts`: a system message to put before each prompt."""
    reward: CodeName = "exact_match"
    """For `prompts`: a built-in reward, or your own `reward(completion, task)`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the reward, or for an environment class."""


class SamplingConfig(Section):
    temperature: PositiveFloat = 1
    """Applied by the engines when they sample, and by the trainer when it scores."""
    max_tokens: PositiveInt = 512
    """Tokens to sample in one turn."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking`."""


class RolloutsConfig(Section):
    processes: PositiveInt = 1
    """Workers to start."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts of one task."""
    max_groups_in_flight: PositiveInt = 256
    """Groups that one worker runs at once."""
    timeout_s: PositiveFloat = 3600
    """Drop a group that takes longer. An operator's pause does not count."""
    reward_timeout_s: PositiveFloat = 60
    """Drop a group when one call of its reward takes longer."""
    worker_timeout_s: PositiveFloat = 15
    """Issue a group again when its worker has been silent this long."""
    max_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Stop the run when this share of the last `drop_window` groups was dropped."""
    max_routing_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The same, counting only groups dropped for their routes."""
    drop_window: PositiveInt = 200
    """How many of the latest groups those shares are measured over."""
