"""Config of the packer."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from schemas.config.section import CodeName, PerNode, Section


class PackerConfig(Section):
    processes: PerNode = 1
    """Packers to start."""
    groups_per_step: PositiveInt = 32
    """Groups in one step."""
    max_policy_lag: NonNegativeInt = 1
    """How many steps the weights that sampled a group may be behind those that train on it. It sets how far workers run ahead."""
    late_groups: Literal["wait", "train", "drop"] = "wait"
    """What happens to a slow group that would pass `max_policy_lag`: the step waits for it, it is trained late, or it is dropped as `stale`."""
    max_late_lag: NonNegativeInt | None = None
    """For `late_groups = "train"`: the lag beyond which a group is dropped. Unset, `max_policy_lag` plus 8."""
    max_tokens: Annotated[int, Field(ge=2)] = 8192
    """The tokens that a rank computes in one micro-batch: a shared prefix counts once, and padding counts. A sample longer than this times `trainer.context_parallel` is truncated."""
    pad_multiple: PositiveInt = 8
    """Micro-batches are padded to a multiple of this, within `max_tokens`, unless the trainer shares prefixes or gives each sample a row."""
    advantage: CodeName = "mean"
    """`mean`, `normalized`, `leave_one_out`, or your own function from a group's rewards to its advantages."""
    drop_no_signal: bool = False
    """Drop a group whose rewards are all equal before any overlong penalty, and sample another in its place."""
    memory_bytes: PositiveInt = 256 << 20
    """Payloads that a packer keeps in memory between checking a group and building its micro-batches."""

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
