"""Finding the function or class that a config names."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from schemas.errors import ConfigError
from schemas.runtime.name_clashes import OWN_PACKAGES, find_name_clash


class _NameClash(Exception):
    pass


def load_callable(name: str, *, key: str, builtins: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Import what `name` names: one of `builtins`, `module:name` or `path/to/file.py:name`.

    `key` is its config key, for errors.
    """
    if name in builtins:
        return builtins[name]
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise ConfigError(f"{key} = {name!r}: expected {', '.join([*builtins, 'module:name'])} or path/to/file.py:name")
    if source.endswith(".py") and not Path(source).is_file():
        raise ConfigError(f"{key}: there is no file {source}")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except _NameClash as error:
        raise ConfigError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}: importing {source} raised {type(error).__name__}: {error}") from None
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        hint = f"; {source} is rollbus's own package, so name yours as {source}.py" if source in OWN_PACKAGES else ""
        raise ConfigError(f"{key}: {source} has no function or class {attribute!r}{hint}")
    return found


def require_extra(module: str, extra: str, *, key: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{key} needs {module}, which is not installed; it comes with rollbus's `{extra}` extra")


def _refuse_name_clash(file: Path, directory: Path) -> None:
    if clash := find_name_clash(file, directory):
        raise _NameClash(clash)


def _import_module(name: str) -> ModuleType:
    if name not in sys.modules and (spec := importlib.util.find_spec(name)) and spec.has_location:
        file = Path(str(spec.origin))
        depth = name.count(".") if spec.submodule_search_locations is None else name.count(".") + 1
        _refuse_name_clash(file, file.parents[depth])
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        _refuse_name_clash(path, path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        # The file may import its neighbours. They go last, so that a user's `router.py` does not hide ours.
        sys.path.append(str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
