"""The differences between two configs after which recorded rollouts or steps are not what the run would make now."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from schemas.config.run import RunConfig

_SAME_UPDATES = {
    "ranks",
    "replicas",
    "expert_parallel",
    "context_parallel",
    "share_prefixes",
    "skip_zero_advantages",
    "max_mismatch_kl",
    "max_route_disagreement",
    "max_skipped_updates",
    "activation_checkpointing",
    "recompute_attention",
    "offload_optimizer",
    "attention",
    "experts",
    "compile",
}
"""The trainer's settings that change an update by rounding at most. Any other, a new one too, counts as changing it."""
_FINDS_TASKS = {"tasks", "dataset"}
"""Inputs may move, and the run's identity compares the tasks themselves."""
_SAME_REWARDS = {"weight", "difficulty", "split_by", "signal_metric"}
"""An environment's settings that choose or count its groups, and change no reward."""
_NAMES_CODE = {"type", "reward", "name", "loop", "advantage", "reply_format"}
_LONGEST_VALUE = 80


@dataclass(frozen=True)
class Difference:
    key: str
    was: object = None
    now: object = None
    in_code: bool = False
    """Whether the setting is the same, and the code that it names was edited."""
    steered: object = None
    """The value that `rollbus set` had put in the place of `was`, if it had."""

    @property
    def env(self) -> str | None:
        """The environment whose rewards it may change."""
        section, *rest = self.key.split(".")
        return rest[0] if section == "env" and rest[1] not in _SAME_REWARDS else None

    def __str__(self) -> str:
        if self.in_code:
            return f"{self.key}: the code of {self.now} has changed"
        was = _shown(self.was)
        if self.steered is not None:
            was = f"{_shown(self.steered)} (by `rollbus set`, and {was} in the config)"
        return f"{self.key}: {was} -> {_shown(self.now)}"


def find_differences(
    before: RunConfig, now: RunConfig, code_before: Mapping[str, str], code_now: Mapping[str, str]
) -> list[Difference]:
    """Compare the settings, and the code of those keys that have a checksum on both sides."""
    was, new = _settings(before), _settings(now)
    if before.trainer.lr_decay == now.trainer.lr_decay == "constant":
        del was["max_steps"], new["max_steps"]
    differences = []
    for key in was | new:
        if _as_json(was.get(key)) != _as_json(new.get(key)):  # As text, since a NaN in `args` equals nothing.
            differences.append(Difference(key, was.get(key), new.get(key)))
        elif key in code_before and key in code_now and code_before[key] != code_now[key]:
            differences.append(Difference(key, now=new[key], in_code=True))
    return differences


def first_lines(changes: Sequence[object], most: int) -> list[str]:
    """A line for each of the first `most` changes, and one that counts any others."""
    lines = [str(each) for each in changes[:most]]
    more = len(changes) - len(lines)
    return [*lines, f"and {more} more"] if more else lines


def _settings(config: RunConfig) -> dict[str, Any]:
    """By dotted key, the settings that decide rollouts, rewards, advantages and updates."""
    trainer = config.trainer.model_dump(mode="json", exclude=_SAME_UPDATES)
    del trainer["loss"]["score_reference"]
    if trainer["lora"]:
        del trainer["lora"]["serve"]
    table = {
        "max_steps": config.max_steps,
        "env": {name: env.model_dump(mode="json", exclude=_FINDS_TASKS) for name, env in config.env.items()},
        "sampling": config.sampling.model_dump(mode="json"),
        "packer": {"advantage": config.packer.advantage},
        "trainer": trainer,
    }
    return dict(_flatten(table))


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif name in _NAMES_CODE and isinstance(value, str) and ".py" in value:
            yield prefix + name, Path(value).name
        else:
            yield prefix + name, value


def _as_json(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _shown(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
