"""The limits that a config must keep to start a run.

They are no validators, since a recording whose config is past one must still open. A key's own range, and the limits
on what rollbus would have to list or start, are in the key's section.
"""

from collections.abc import Iterator
from typing import Any

from schemas.config.loading import dump_config
from schemas.config.run import RunConfig
from schemas.config.section import Section, takes_numbers
from schemas.errors import ConfigError

MAX_INTEGER = 2**63 - 1
SMALLEST, LARGEST = 1e-30, 1e30
"""Of the size of a real number other than 0. The trainer computes in float32, which ends near 1e38."""
SHORTEST_TIME_S = 0.001
MAX_CONFIG_BYTES = 900_000
"""The config is an event of the log, with every default written out."""

LOWEST = {"rollouts.worker_timeout_s": 0.1, "supervisor.silence_timeout_s": 0.1}
"""Under these, processes would do little but report that they are alive."""
HIGHEST = {"sampling.temperature": 100, "eval.temperature": 100}
_ANY_SIZE = {"seed", "max_grad_norm", "max_mismatch_kl", "easy_reward", "hard_reward", "pass_threshold"}
"""The seed has its own range. The others are thresholds, which a huge value turns off."""


def check_limits(config: RunConfig) -> None:
    """Raise `ConfigError` for the first number that no run could use, or for a config too large to record."""
    for key, number in _numbers(config, ""):
        if expected := _unmet_limit(key, number):
            raise ConfigError(f"{key} = {number} is out of range; set {expected}")
    if (size := len(dump_config(config).encode())) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"the config takes {size} bytes with its defaults, and the limit is {MAX_CONFIG_BYTES}; "
            "keep large values in a file, and give its path in args"
        )


def _unmet_limit(key: str, number: float) -> str | None:
    if key.rpartition(".")[2] in _ANY_SIZE or number == 0:
        return None
    if isinstance(number, int):
        return f"at most {MAX_INTEGER}" if number > MAX_INTEGER else None
    lowest = LOWEST.get(key, SHORTEST_TIME_S if key.endswith("_s") else SMALLEST)
    if abs(number) < lowest:
        return f"at least {lowest:g}"
    highest = HIGHEST.get(key, LARGEST)
    return f"at most {highest:g}" if abs(number) > highest else None


def _numbers(section: Section, prefix: str) -> Iterator[tuple[str, float]]:
    """Every number of a numeric key, with that key. Free tables such as `args` are the user's business."""
    for name, field in type(section).model_fields.items():
        for key, value in _entries(prefix + name, getattr(section, name)):
            if isinstance(value, Section):
                yield from _numbers(value, f"{key}.")
            elif value is not None and takes_numbers(field.annotation):
                yield key, value


def _entries(key: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"{key}.{name}", entry) for name, entry in value.items()]
    return [(key, item) for item in value] if isinstance(value, tuple) else [(key, value)]
