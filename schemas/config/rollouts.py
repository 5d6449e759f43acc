"""Config of environments, sampling and rollout workers."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from schemas.config.section import CodeName, InputPath, PerNode, Section, anchor_script, locate
from schemas.engine_api import MIN_TEMPERATURE
from schemas.errors import ConfigError

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
DEFAULT_TOP_K = 512
"""With `top_p` alone. vLLM returns kept sets only for a request that bounds their size."""
SHAPING_KEYS = frozenset({"overlong_buffer_tokens", "overlong_penalty", "at_limit", "turn_discount", "signal_metric"})
"""The keys of an environment that act on a group's rewards in training, and not in an evaluation."""


class DifficultyConfig(Section):
    easy_reward: float = 0.95
    """With this section, a task is easy if its latest group's mean reward was at least this."""
    easy_weight: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The chance that an easy task is sampled when its turn comes."""
    hard_reward: float = 0
    """A task is hard if that mean was at most this."""
    hard_weight: Annotated[float, Field(ge=0.01, le=1)] = 0.5
    """The chance that a hard task is sampled when its turn comes."""

    @model_validator(mode="after")
    def _no_task_is_both(self) -> Self:
        if not self.hard_reward < self.easy_reward:
            raise ValueError(f"hard_reward = {self.hard_reward:g} must be below easy_reward = {self.easy_reward:g}")
        return self


class EnvConfig(Section):
    type: CodeName = "prompts"
    """`prompts` (tasks and a reward), `reasoning_gym`, `verifiers`, `reverse_digits`, or your own environment class."""
    weight: PositiveFloat = 1
    """This environment's share of the groups, relative to the others."""
    holdout: NonNegativeInt = 0
    """Tasks, drawn by the seed, to evaluate on and never train on."""
    name: Annotated[str, AfterValidator(anchor_script)] | None = None
    """For `reasoning_gym`: the task. For `verifiers`: an installed environment's id, or its `.py` file."""
    tasks: InputPath | None = None
    """For `prompts`: a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file."""
    dataset: str | None = None
    """For `prompts`, in place of `tasks`: a Hugging Face dataset's name or directory."""
    subset: str | None = None
    """That dataset's configuration."""
    split: str = "train"
    """That dataset's split."""
    prompt_column: str = "prompt"
    """For `prompts`: the column that holds text or a list of messages. It may be a dotted path."""
    answer_column: str = "answer"
    """For `prompts`: the column that a reward gets as `task.answer`. It may be a dotted path, as verl's `reward_model.ground_truth`."""
    split_by: str | None = None
    """A column, or a dotted path, with at most 64 values, such as `data_source`. Metrics are also given for each value."""
    system_prompt: str | None = None
    """For `prompts` and `reasoning_gym`: a system message to put before each prompt."""
    reward: CodeName = "exact_match"
    """For `prompts`: `exact_match`, `pattern`, `math_verify`, `zero`, or your own `reward(completion, task)`."""
    score_groups: bool = False
    """For `prompts`: call your reward once for a whole group, as `reward(completions, task)`, which returns a list."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the reward, the reasoning-gym task or your class, or verifiers' own config of an environment."""
    overlong_buffer_tokens: NonNegativeInt = 0
    """DAPO's overlong penalty grows from 0 over this many last tokens of `sampling.max_tokens`. 0 turns it off."""
    overlong_penalty: PositiveFloat = 1
    """What that penalty takes from the reward of a reply of `sampling.max_tokens`."""
    at_limit: Literal["keep", "mask", "zero"] = "keep"
    """For a rollout with a reply that ran out of tokens: train on it as it is, leave it out of the loss, or make its reward 0."""
    turn_discount: Annotated[float, Field(ge=0, le=1)] = 1
    """A turn's return is its own credit plus this times the next turn's return."""
    signal_metric: str | None = None
    """For `packer.drop_no_signal`: a part of the reward, such as `acc`. A group is also dropped if its rollouts are equal in that."""
    difficulty: DifficultyConfig | None = None

    @model_validator(mode="after")
    def _the_penalty_has_a_buffer(self) -> Self:
        if self.overlong_penalty != 1 and not self.overlong_buffer_tokens:
            raise ValueError("overlong_penalty needs overlong_buffer_tokens")
        return self

    def without_training_settings(self) -> Self:
        """Reset the keys that `[eval.env.NAME]` refuses."""
        keys, defaults = ("weight", "difficulty", *SHAPING_KEYS), EnvConfig()
        return self.model_copy(update={key: getattr(defaults, key) for key in keys})

    @field_validator("dataset")
    @classmethod
    def _directories_become_absolute(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name and str(locate(name, info) or name)


Environments = dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], EnvConfig]


class EvalConfig(Section):
    env: Environments = Field(default_factory=dict)
    """Environments for evaluation alone, with the keys of `[env.NAME]`."""
    every: PositiveInt | None = None
    """Steps between evaluations. There is one before the first step and one after the last in any case."""
    rollouts: Annotated[int, Field(gt=0, le=32768)] = 1
    """Rollouts of each task."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy, and any other is at least 0.01. Unset, `sampling.temperature`."""
    timeout_s: PositiveFloat = 1800
    """An evaluation that takes longer is recorded as far as it got. An operator's pause does not count."""
    pass_threshold: float = 1
    """For pass@K, a rollout passes if its reward is at least this."""
    pass_metric: str | None = None
    """A part of the reward, or another of a rollout's figures, to compare with `pass_threshold` in the reward's place."""

    @property
    def pass_sizes(self) -> list[int]:
        """Each K that pass@K is given for: the powers of two up to `rollouts`, and `rollouts` itself."""
        return sorted({self.rollouts, *(1 << power for power in range(self.rollouts.bit_length()))})

    @model_validator(mode="after")
    def _greedy_rollouts_are_all_alike(self) -> Self:
        if self.temperature == 0 and self.rollouts > 1:
            raise ValueError("at temperature 0 every rollout of a task is the same; set rollouts = 1")
        return self


class SamplingConfig(Section):
    temperature: PositiveFloat = 1
    """Applied by the engines when they sample, and by the trainer when it scores. At least 0.01."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Sample from the fewest likeliest tokens that hold this share of the probability of the `top_k` likeliest."""
    top_k: NonNegativeInt = 0
    """Sample from this many likeliest tokens. 0 means all of them, or 512 if `top_p` is under 1."""
    max_tokens: PositiveInt = 512
    """Tokens to sample in one turn."""
    stop: tuple[str, ...] = ()
    """A string, or up to 16, that end a turn. Every sampled token is trained on, and the reply's text ends before the string."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking`."""
    reply_format: CodeName = "auto"
    """How a reply's reasoning and tool calls are read: `auto`, a format's name, or your own `file.py:parse`."""

    @property
    def truncates(self) -> bool:
        """Whether tokens are drawn from a part of the vocabulary, so that training needs their kept sets."""
        return self.top_p < 1 or self.top_k > 0

    @property
    def effective_top_k(self) -> int:
        """The `top_k` that engines are sent. 0 unless sampling is truncated."""
        return (self.top_k or DEFAULT_TOP_K) if self.truncates else 0

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list_of_one(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _stop_strings_are_usable(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        return check_stop_strings(stop)


def check_stop_strings(stop: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct stop strings, in order. Raises `ValueError` for any that cannot be used."""
    strings = list(stop)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise ValueError(f"a stop string is text of 1 to {MAX_STOP_LENGTH} characters; got {string!r:.80}")
        if string.encode(errors="replace").decode() != string:
            raise ValueError(f"the stop string {string!r:.80} is not valid Unicode")
    distinct = tuple(dict.fromkeys(strings))
    if len(distinct) > MAX_STOP_STRINGS:
        raise ValueError(f"a turn has at most {MAX_STOP_STRINGS} stop strings, with sampling.stop; got {len(distinct)}")
    return distinct


def check_temperatures(sampling: SamplingConfig, evaluation: EvalConfig) -> None:
    """Refuse a temperature that engines would raise. It is no validator, since a recording with one must still open."""
    for section, temperature in ("sampling", sampling.temperature), ("eval", evaluation.temperature):
        if temperature and temperature < MIN_TEMPERATURE:
            greedy = ", or 0 for greedy" if section == "eval" else ""
            raise ConfigError(
                f"{section}.temperature is {temperature:g}, which engines would not sample at; "
                f"set at least {MIN_TEMPERATURE}{greedy}"
            )


class RolloutsConfig(Section):
    processes: PerNode = 1
    """Workers to start."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts of one task."""
    max_groups_in_flight: PositiveInt = 256
    """Groups that one worker runs at once."""
    timeout_s: PositiveFloat = 3600
    """Drop a group that takes longer. An operator's pause does not count."""
    reward_timeout_s: PositiveFloat = 60
    """Drop a group when one call of its reward takes longer."""
    reward_processes: PerNode = 4
    """Processes in which each worker calls an environment's plain reward. An async one needs none."""
    reward_leak_mb: PositiveFloat = 256
    """Replace one of those processes when its memory has grown by this much since the end of its first call."""
    worker_timeout_s: PositiveFloat = 15
    """Issue a group again when its worker has been silent this long."""
    max_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Stop the run when this share of the last `drop_window` groups was dropped."""
    max_routing_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The same, counting only groups dropped for their routes."""
    drop_window: PositiveInt = 200
    """How many of the latest groups those shares are measured over."""
