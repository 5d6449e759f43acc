"""Following the files that a recorded config names to where the present config has them."""

from operator import attrgetter
from pathlib import Path
from typing import TypeVar, cast

from schemas.config.run import RunConfig

_T = TypeVar("_T")
_READ_BY_A_REPLAY = "model.name", "trainer.loss.type", "trainer.loop", "packer.advantage"


def overrides_for_moves(then: RunConfig, now: RunConfig) -> list[str]:
    """Return the `KEY=VALUE` overrides with which a replay of the config `then` finds its files."""
    overrides = []
    for key in _READ_BY_A_REPLAY:
        old, present = attrgetter(key)(then), attrgetter(key)(now)
        if (moved := after_any_move(old, present)) != old:
            overrides.append(f"{key}={moved}")
    return overrides


def after_any_move(then: _T, now: object) -> _T:
    """Return a setting's old value, in the folder of its present value if the two name one file, which has moved.

    The function of `file.py:function` stays the old one.
    """
    if not (isinstance(then, str) and isinstance(now, str) and Path(then).is_absolute()):
        return then
    old_file, new_file = _file_of(then), _file_of(now)
    if old_file.name != new_file.name or old_file.exists():
        return then
    return cast(_T, str(new_file.with_name(Path(then).name)))


def has_moved(then: object, now: object) -> bool:
    """Whether two values of a setting differ only by their folders, of which the first no longer has the file."""
    return isinstance(then, str) and then != now and after_any_move(then, now) == now


def _file_of(value: str) -> Path:
    return Path(value.rpartition(":")[0] if ".py:" in value else value)
