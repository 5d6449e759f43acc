"""The settings of several runs side by side."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bus.recording.history import History
from schemas.config.loading import dump_shareable_config
from schemas.config.run import RunConfig
from schemas.config.steering import config_at, last_step_of, with_values
from schemas.config.toml_text import parse_toml


class ConfigRow(NamedTuple):
    key: str
    values: list[str | None]
    """Each run's value as JSON, or None where it is unset."""

    @property
    def differs(self) -> bool:
        return len(set(self.values)) > 1


def present_config(history: History) -> RunConfig:
    """The config of the run's last step, with the changes of `rollbus set`."""
    config, settings = history.config, history.recording.control().settings
    steered = config_at(config, settings, max(history.steps, default=1))
    return with_values(steered, {"max_steps": last_step_of(config, settings)})


def config_table(configs: Sequence[RunConfig]) -> list[ConfigRow]:
    """Make a row for each key that any of `configs` sets, but for the keys in which passwords are usually kept."""
    settings = [dict(_flattened(parse_toml(dump_shareable_config(config)), "")) for config in configs]
    keys = sorted({key for each in settings for key in each}, key=lambda key: ("." in key, key))
    return [ConfigRow(key, [each.get(key) for each in settings]) for key in keys]


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False, default=str)
