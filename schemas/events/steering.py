"""The event that changes a live run's settings."""

from msgspec import Struct

from schemas.events.base import BaseEvent
from schemas.payload import Count


class SettingChange(Struct, frozen=True, kw_only=True):
    step: Count
    """The first step that has `value`."""
    key: str
    value: int | float
    configured: int | float | None = None
    """What the run's config said of `key` then, or None if it was unset. A config that says otherwise overrides the change."""


class SettingsChanged(BaseEvent, frozen=True, kw_only=True):
    """From `rollbus set`. It lists the earlier changes too, so the last such event says everything."""

    topic = "control.settings"
    changes: list[SettingChange]
