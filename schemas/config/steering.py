"""The settings that `rollbus set` can change in a live run, and the config that a step has as a result."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from schemas.config.run import RunConfig
from schemas.events import SettingChange, SettingsChanged


def config_at(config: RunConfig, settings: SettingsChanged | None, step: int) -> RunConfig:
    """Return `config` as `rollbus set` has changed it for `step`.

    Never give the result to a service or to a replay. They take the run's own config, and apply the changes themselves.
    """
    return with_values(config, {change.key: change.value for change in changes_at(config, settings, step)})


def config_with(config: RunConfig, changes: Iterable[SettingChange], step: int) -> RunConfig:
    """`config_at`, for the changes that a step's manifest carries."""
    return config_at(config, SettingsChanged(changes=list(changes)), step)


def changes_at(config: RunConfig, settings: SettingsChanged | None, step: int) -> list[SettingChange]:
    """List the changes that `step` has under `config`, one for each key."""
    held = [each for each in _not_overridden(config, settings) if each.holds_at(step)]
    return list({change.key: change for change in sorted(held, key=lambda each: each.step)}.values())


def last_step_of(config: RunConfig, settings: SettingsChanged | None) -> int:
    """Return `max_steps` as `rollbus set` has left it."""
    return steered_max_steps(config.max_steps, settings)


def steered_max_steps(configured: int, settings: SettingsChanged | None) -> int:
    """`last_step_of`, for a config whose `max_steps` is `configured`."""
    for change in reversed(settings.changes if settings else []):
        if change.key == "max_steps" and change.configured == configured and change.last_step is None:
            return int(change.value)
    return configured


def standing_changes(config: RunConfig, settings: SettingsChanged | None) -> list[SettingChange]:
    """List the changes that neither `config` nor an earlier resume overrides, in the order in which they were made."""
    return [change for change in _not_overridden(config, settings) if change.last_step is None]


def _not_overridden(config: RunConfig, settings: SettingsChanged | None) -> list[SettingChange]:
    changes = settings.changes if settings else []
    return [change for change in changes if value_of(config, change.key) == change.configured]


def describe_change(change: SettingChange) -> str:
    until = "" if change.last_step is None else f" through step {change.last_step}"
    return f"{change.key} = {change.value} from step {change.step}{until}"


def is_weight(key: str) -> bool:
    return bool(re.fullmatch(r"env\.[^.]+\.weight", key))


def weights_of(config: RunConfig) -> dict[str, float]:
    return {name: env.weight for name, env in config.env.items()}


def value_of(config: RunConfig, key: str) -> Any:
    """Look up a dotted key. It gives None for one that is unset or missing."""
    found: Any = config
    for part in key.split("."):
        found = found.get(part) if isinstance(found, dict) else getattr(found, part, None)
    return found


def with_values(config: RunConfig, values: Mapping[str, int | float]) -> RunConfig:
    """Copy `config` with other values for some dotted keys. It checks nothing."""
    for key, value in values.items():
        config = _replaced(config, key.split("."), value)
    return config


def _replaced(section: Any, path: list[str], value: int | float) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(section, BaseModel):
        return section.model_copy(update={name: _replaced(getattr(section, name), rest, value)})
    return {**section, name: _replaced(section.get(name), rest, value)}
