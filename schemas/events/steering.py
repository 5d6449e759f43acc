"""The event that changes a live run's settings."""

from msgspec import Struct

from schemas.events.base import BaseEvent
from schemas.payload import Count


class SettingChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    step: Count
    """The first step that has `value`."""
    key: str
    value: int | float
    configured: int | float | None = None
    """What the run's config said of `key` then, or None if it was unset. A config that says otherwise overrides the change."""
    last_step: Count | None = None
    """The last step that had `value`, once a resume has overridden the change."""

    def holds_at(self, step: int) -> bool:
        """Whether `step` has `value`, unless a later change of the key has begun."""
        return self.step <= step and (self.last_step is None or step <= self.last_step)


class SettingsRequest(Struct, frozen=True, kw_only=True):
    id: str
    values: dict[str, int | float]
    step: Count | None = None
    """The first step that is to have them. None stands for the earliest that can."""


class SettingsAnswer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    """The request's."""
    refusal: str = ""
    made: list[SettingChange] = []
    cancelled: list[SettingChange] = []
    """Changes of the same keys that had yet to begin."""


class SettingsChanged(BaseEvent, frozen=True, kw_only=True):
    """The changes that `rollbus set` has made. The last such event says everything. Chained by compare-and-set.

    The command only adds a `request`. A packer then answers it, since only packers know which step comes next.
    """

    topic = "control.settings"
    changes: list[SettingChange]
    """In the order in which they were made, which for each key is also that of their steps."""
    request: SettingsRequest | None = None
    """While there is one, no step is committed and no group is opened."""
    answers: list[SettingsAnswer] = []
    """To the latest requests."""
