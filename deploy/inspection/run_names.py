"""Short names for runs that are shown together."""

from collections.abc import Sequence
from pathlib import Path


def short_names(paths: Sequence[Path]) -> list[str]:
    """Name each of some distinct directories by its last part, with as many of its parents as tell it from the others."""
    return [_short_name(path, [other for other in paths if other != path]) for path in paths]


def _short_name(path: Path, others: list[Path]) -> str:
    length = 1
    while any(other.parts[-length:] == path.parts[-length:] for other in others):
        length += 1
    return str(Path(*path.parts[-length:])).encode(errors="replace").decode()
