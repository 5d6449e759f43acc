"""Following the files that a recorded config names to where the present config has them."""

from pathlib import Path
from typing import TypeVar, cast

_T = TypeVar("_T")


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
