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
    """A task is easy if the mean reward of its latest group was at least this."""
    easy_weight: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The probability that an easy task is sampled, and not skipped, when its turn comes."""
    hard_reward: float = 0
    """A task is hard if the mean reward of its latest group was at most this."""
    hard_weight: Annotated[float, Field(ge=0.01, le=1)] = 0.5
    """The probability that a hard task is sampled, and not skipped, when its turn comes."""

    @model_validator(mode="after")
    def _no_task_is_both(self) -> Self:
        if not self.hard_reward < self.easy_reward:
            raise ValueError(f"hard_reward = {self.hard_reward:g} must be below easy_reward = {self.easy_reward:g}")
        return self


class EnvConfig(Section):
    type: CodeName = "prompts"
    """The kind of environment: `prompts` (a file of tasks and a reward function), `reasoning_gym`, `verifiers`, `reverse_digits` (the demo's task), or your own environment class."""
    weight: PositiveFloat = 1
    """The mixing weight. This environment's share of the groups is `weight / sum of all environments' weights`."""
    holdout: NonNegativeInt = 0
    """The number of this environment's tasks to set aside for evaluation. They are chosen by `seed`, and never trained on."""
    name: Annotated[str, AfterValidator(anchor_script)] | None = None
    """For `reasoning_gym`: the name of the task generator, such as `chain_sum`. For `verifiers`: an installed environment's id, or its `.py` file."""
    tasks: InputPath | None = None
    """For `prompts`: the file of tasks, a `.jsonl`, `.json`, `.csv`, `.tsv` or `.parquet` file with a row for each task."""
    dataset: str | None = None
    """For `prompts`, in place of `tasks`: a Hugging Face dataset's name or directory."""
    subset: str | None = None
    """The configuration of `dataset` to load, such as `main` for GSM8K."""
    split: str = "train"
    """The split of `dataset` to load."""
    prompt_column: str = "prompt"
    """For `prompts`: the column that holds the prompt, as text or a list of chat messages. A dotted path reaches into a column of objects."""
    answer_column: str = "answer"
    """For `prompts`: the column that the reward gets as `task.answer`. It may be a dotted path, such as verl's `reward_model.ground_truth`."""
    split_by: str | None = None
    """A column or dotted path with at most 64 distinct values, such as `data_source`. The environment's metrics are then also reported for each value."""
    system_prompt: str | None = None
    """For `prompts` and `reasoning_gym`: a system message to put before each prompt."""
    reward: CodeName = "exact_match"
    """For `prompts`: the reward function. It is `exact_match`, `pattern`, `math_verify`, `zero`, or your own `reward(completion, task)`."""
    score_groups: bool = False
    """For `prompts`: call your reward once for a whole group, as `reward(completions, task)`. It must return a list with a reward for each completion."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the reward function (`prompts`), the task generator (`reasoning_gym`), or the constructor of your own class. For `verifiers`: that environment's own config."""
    overlong_buffer_tokens: NonNegativeInt = 0
    """Turns on DAPO's [overlong penalty](rewards.md#long-replies): `reward -= overlong_penalty * max(0, length - (sampling.max_tokens - buffer)) / buffer`, where `buffer` is this key and `length` is that of the rollout's longest reply. 0 turns the penalty off."""
    overlong_penalty: PositiveFloat = 1
    """The largest overlong penalty, which a reply of `sampling.max_tokens` tokens gets."""
    at_limit: Literal["keep", "mask", "zero"] = "keep"
    """What happens to a rollout in which a reply was cut off by a token limit. `keep` trains on it as usual, `mask` leaves its tokens out of the loss, and `zero` sets its reward to 0."""
    turn_discount: Annotated[float, Field(ge=0, le=1)] = 1
    """The discount for [rewards given to single turns](rewards.md#credit-for-turns): `return[t] = credit[t] + turn_discount * return[t + 1]`."""
    signal_metric: str | None = None
    """For `packer.drop_no_signal`: a key of the dict that the reward returns, such as `acc`. A group is also dropped if all its rollouts have the same value for that key."""
    difficulty: DifficultyConfig | None = None
    """With this section, even an empty one, tasks that have proved too easy or too hard are sampled less often. See [Training](training.md#sampling-by-difficulty)."""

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
    """An environment that is only evaluated, and never trained on. It refuses `holdout`, and the keys that affect only training, such as `weight`, `difficulty` and `at_limit`."""
    every: PositiveInt | None = None
    """Evaluate after every this many steps. Whether or not this key is set, the run evaluates before the first step and after the last."""
    rollouts: Annotated[int, Field(gt=0, le=32768)] = 1
    """Rollouts to sample for each evaluation task. pass@K is reported for this number, and for each power of two below it."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature in evaluations: 0 for greedy decoding, or else at least 0.01. Unset: `sampling.temperature`."""
    timeout_s: PositiveFloat = 1800
    """The time limit of one evaluation, after which the results so far are recorded. Time under `rollbus pause` does not count."""
    pass_threshold: float = 1
    """For pass@K, a rollout passes if its reward is at least this."""
    pass_metric: str | None = None
    """Compare this with `pass_threshold` in place of the total reward: a key of the dict that the reward returns, such as `acc`, or another metric of a rollout, such as `turns`."""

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
    """The sampling temperature, which must be at least 0.01. The trainer divides its logits by the same temperature when it computes logprobs."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Nucleus sampling, applied after `top_k`: sample from the smallest set of likeliest tokens whose probabilities add up to `top_p`. The trainer normalises its logprobs over the same set. 1 turns it off."""
    top_k: NonNegativeInt = 0
    """Sample only from this many likeliest tokens. 0 means the whole vocabulary, or 512 tokens if `top_p` is below 1."""
    max_tokens: PositiveInt = 512
    """The most tokens in one reply. In a rollout of several turns, the limit applies to each turn."""
    stop: tuple[str, ...] = ()
    """A string, or a list of up to 16, that ends a reply. The string is cut from the reply's text, but its tokens are trained on."""
    chat_template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking`."""
    reply_format: CodeName = "auto"
    """The parser that splits a reply into reasoning, content and tool calls: `auto`, the name of a [format](chat-models.md#formats), or your own `file.py:parse`."""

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
    """The number of worker processes."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts sampled for each task. They form a group, within which rewards are compared to give advantages."""
    max_groups_in_flight: PositiveInt = 256
    """The most groups that one worker runs at the same time."""
    timeout_s: PositiveFloat = 3600
    """Drop a group whose rollouts have not all finished after this long. Time under `rollbus pause` does not count."""
    reward_timeout_s: PositiveFloat = 60
    """Drop a group when one call of its reward function takes longer than this."""
    reward_processes: PerNode = 4
    """The size of the process pool in which each worker calls an environment's synchronous reward function. An `async` reward runs in the worker itself."""
    reward_leak_mb: PositiveFloat = 256
    """Replace a reward process when its memory has grown by this many megabytes since the end of its first call."""
    worker_timeout_s: PositiveFloat = 15
    """When a worker has shown no sign of life for this long, its unfinished groups are handed out again."""
    max_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.9
    """Stop the run when this fraction of the latest `drop_window` groups was dropped."""
    max_routing_drop_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Stop the run when this fraction of the latest `drop_window` groups was dropped because an engine returned missing or invalid routes."""
    drop_window: PositiveInt = 200
    """The number of latest groups over which the two drop fractions are measured."""
