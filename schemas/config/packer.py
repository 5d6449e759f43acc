"""Config of the packer."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from schemas.config.section import CodeName, PerNode, Section


class PackerConfig(Section):
    processes: PerNode = 1
    """The number of packer processes."""
    groups_per_step: PositiveInt = 32
    """The batch size, counted in prompts. A step trains on `groups_per_step * rollouts.group_size` rollouts."""
    max_policy_lag: NonNegativeInt = 1
    """The staleness limit: how many steps older the weights that sampled a group may be than the weights that train on it. Workers generate this many steps ahead of the trainer. 0 makes training synchronous."""
    late_groups: Literal["wait", "train", "drop"] = "wait"
    """What happens to a slow group whose lag would exceed `max_policy_lag`. `wait` holds the step back until the group finishes, `train` trains on the group in a later step, and `drop` drops it as `stale`."""
    max_late_lag: NonNegativeInt | None = None
    """For `late_groups = "train"`: a group whose lag exceeds this is dropped after all. Unset: `max_policy_lag + 8`."""
    max_tokens: Annotated[int, Field(ge=2)] = 8192
    """The most tokens that one trainer rank computes in a micro-batch. Padding counts, and a prefix that samples share counts once. A sample longer than `max_tokens * trainer.context_parallel` is truncated."""
    pad_multiple: PositiveInt = 8
    """Pad each micro-batch to a multiple of this many tokens, but never beyond `max_tokens`. It does not apply when the trainer shares prefixes, or runs each sample as a separate row of a batch."""
    advantage: CodeName = "mean"
    """How a group's rewards `R` become advantages. `mean` gives `R - mean(R)`. `normalized` gives `(R - mean(R)) / (std(R) + 1e-6)`. `leave_one_out` subtracts the mean of the group's other rewards. You may also name your own `advantage(rewards)`."""
    drop_no_signal: bool = False
    """DAPO's dynamic sampling: drop a group whose rewards are all equal, and sample another task in its place. Rewards are compared before any overlong penalty."""
    memory_bytes: PositiveInt = 256 << 20
    """The size of each packer's cache of groups' arrays, which saves reading a group again to build its micro-batches."""

    @property
    def lag_limit(self) -> int:
        """The largest lag at which a group is trained."""
        if self.late_groups != "train":
            return self.max_policy_lag
        return self.max_policy_lag + 8 if self.max_late_lag is None else self.max_late_lag

    @model_validator(mode="after")
    def _the_late_bound_applies(self) -> Self:
        if self.max_late_lag is not None and self.late_groups != "train":
            raise ValueError('max_late_lag needs late_groups = "train"')
        if self.lag_limit < self.max_policy_lag:
            raise ValueError(f"max_late_lag = {self.max_late_lag} is below max_policy_lag = {self.max_policy_lag}")
        return self
